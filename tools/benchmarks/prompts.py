"""An update with shared prompt prefixes, against one that repeats the prompt for each response.

Groups have 16 responses of 1,000 tokens. Both sides get micro-batches that can hold a whole group.
"""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from megatron_fp4.errors import MismatchError
from megatron_fp4.learner import batching
from megatron_fp4.model.hooks import wrapped
from tools.benchmarks import measure
from tools.benchmarks.measure import Row, format_range
from tools.benchmarks.updates import Updates, gradient_errors, learner_config

_RESPONSES = [1000] * 16


def run(arguments: Namespace) -> Iterator[Row]:
    measure.release_memory()
    updates = Updates(learner_config("learner.micro_batch_tokens=24576", *arguments.overrides))
    for length in map(int, arguments.sizes or (8000, 200)):
        groups = max(arguments.tokens // sum(length + response for response in _RESPONSES), 1)
        prompts = [updates.random_ids(length) for _ in range(groups)]
        examples = [
            example for prompt in prompts for example in updates.examples(_RESPONSES, prompt)
        ]
        with _unshared():
            expected = updates.backward(examples).logprobs
            gradients = [gradient.clone() for gradient in updates.gradients(examples)]
        if not all(map(np.array_equal, updates.backward(examples).logprobs, expected)):
            raise MismatchError("Sharing a prompt changed a log-prob, so the timing is invalid.")
        errors = gradient_errors(updates.gradients(examples), gradients)
        del gradients
        updates.seconds(examples)
        shared, separate = [], []
        for _ in range(arguments.runs):
            shared.append(updates.seconds(examples))
            with _unshared():
                separate.append(updates.seconds(examples))
        yield {
            "prompt": length,
            "groups": groups,
            "shared s": format_range(shared),
            "separate s": format_range(separate),
            "speed-up": format_range(np.divide(separate, shared)),
            **errors,
            "mismatch": updates.mismatch(),
        }


def _unshared() -> AbstractContextManager[None]:
    return wrapped(batching, "shareable_tokens", lambda *_: 0)
