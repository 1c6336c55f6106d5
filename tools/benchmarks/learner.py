"""A complete update, optimizer and requantisation included, against tuned PyTorch in BF16.

A recipe may name its `precision.backward` after a plus sign. With `@ep8` it is one rank of EP 8 on
a free network: its tokens mean nothing, so it has no mismatch to check. Each run builds every
recipe afresh and in turn, and no profiler starts before the last has ended.
"""

import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from megatron_fp4.families.architecture import Architecture
from megatron_fp4.parallel import world
from megatron_fp4.weights.source import find_model
from tools.benchmarks import measure, stock_megatron, yardstick
from tools.benchmarks.measure import Row, span
from tools.benchmarks.names import precision_keys
from tools.benchmarks.updates import Updates, gradient_errors, learner_config

PRODUCT = ("nvfp4", "nvfp4+fp8", "bf16")
_BASELINES = ("pytorch", *stock_megatron.BASELINES)
_UPDATES = 3
_RAGGED_LENGTH, _SHORTEST, _LONGEST = 4096, 200, 8000


def run(arguments: Namespace) -> Iterator[Row]:
    recipes = arguments.recipes or (("pytorch", *PRODUCT) if world.size() == 1 else PRODUCT)
    for name in stock_megatron.BASELINES.keys() & recipes:
        stock_megatron.require_transformer_engine(name)
    cases = [
        [_Case(name, int(length), arguments) for name in recipes]
        for length in arguments.sizes or [_RAGGED_LENGTH]
    ]
    for same_length in cases:
        for number in range(arguments.runs):
            for case in same_length:
                case.time(checks=number == 0)
    for same_length in cases:
        for case in same_length:
            if arguments.profile and case.name not in _BASELINES:
                case.profile()
            yield from case.rows(same_length)


class _Case:
    """One recipe at one sequence length. Its figures are by whether lengths are fixed or ragged."""

    def __init__(self, name: str, length: int, arguments: Namespace) -> None:
        self.name, self.length, self.tokens = name, length, arguments.tokens
        recipe, _, self.network = name.partition("@")
        self.config = learner_config(
            f"learner.micro_batch_tokens={max(length, 8192)}",
            *([] if name in _BASELINES else precision_keys(recipe)),
            *arguments.overrides,
        )
        self.architecture = find_model(self.config.model).architecture
        self.batches = {"fixed": [[length] * (self.tokens // length)] * _UPDATES}
        self.warm_ups = {"fixed": self.batches["fixed"][0]}
        if length == _RAGGED_LENGTH and name not in _BASELINES and not self.network:
            generator = np.random.default_rng(0)
            self.batches["ragged"] = [_ragged(generator, self.tokens) for _ in range(_UPDATES)]
            self.warm_ups["ragged"] = _ragged(generator, self.tokens)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.notes: dict[str, Row] = defaultdict(dict)

    def time(self, checks: bool) -> None:
        """One run: for each kind an update to warm up, and then the mean of a few others."""
        measure.release_memory()
        if self.name in _BASELINES:
            update = self._baseline()
            self._time_batches(lambda lengths: measure.seconds(lambda: update(sum(lengths))))
            if isinstance(update, yardstick.Yardstick):
                self.notes["fixed"]["experts touched"] = update.experts_touched()
            return
        updates = Updates(self.config, bool(self.network))
        self._time_batches(lambda lengths: updates.seconds(updates.examples(lengths)))
        if checks:
            self.notes["fixed"] |= _check(updates, self.batches["fixed"][0], not self.network)

    def profile(self) -> None:
        """The time in kernels is set against the same updates' time without the profiler."""
        measure.release_memory()
        updates = Updates(self.config, bool(self.network))
        updates.seconds(updates.examples(self.batches["fixed"][0]))
        for kind, batches in self.batches.items():
            title = f"{len(batches)} {kind} updates of {self.name} at {self.length}"
            with measure.profiled(title) as profile:
                for lengths in batches:
                    updates.seconds(updates.examples(lengths))
            in_kernels = profile.seconds / len(batches)
            self.notes[kind]["in kernels"] = span(in_kernels / s for s in self.seconds[kind])

    def rows(self, cases: Sequence["_Case"]) -> Iterator[Row]:
        """A fixed row is set against the first case, and a ragged one against its fixed one."""
        first = cases[0]
        for kind, seconds in self.seconds.items():
            row: Row = {"recipe": self.name, "lengths": self.length if kind == "fixed" else kind}
            row["tokens/s"] = span(self.tokens / each for each in seconds)
            if kind == "fixed":
                row[f"against {first.name}"] = self._against(first, kind)
            else:
                row["against fixed, by FLOPs"] = self._against(self, kind)
            for case in cases:
                if self.name == f"{case.name}@{self.network}":
                    row["against no EP"] = self._against(case, kind)
            yield row | self.notes[kind]

    def _against(self, other: "_Case", kind: str) -> str:
        """The FLOPs a second of our `kind` of updates over those of its fixed ones, run by run."""
        more_work = self._flops(self.batches[kind]) / self._flops(self.batches["fixed"])
        pairs = zip(other.seconds["fixed"], self.seconds[kind], strict=True)
        return span(more_work * theirs / ours for theirs, ours in pairs)

    def _baseline(self) -> Callable[[int], None]:
        if self.name == "pytorch":
            return yardstick.Yardstick(self.architecture, self.config, self.length)
        options = stock_megatron.BASELINES[self.name]
        return stock_megatron.updater(self.architecture, self.config, self.length, options)

    def _time_batches(self, seconds_for: Callable[[list[int]], float]) -> None:
        for kind, batches in self.batches.items():
            seconds_for(self.warm_ups[kind])
            self.seconds[kind].append(statistics.fmean(map(seconds_for, batches)))
            self.notes[kind]["peak GiB"] = measure.peak_gib()

    def _flops(self, batches: list[list[int]]) -> float:
        return sum(_flops(self.architecture, lengths) for lengths in batches)


def _check(updates: Updates, lengths: Sequence[int], can_sample: bool) -> Row:
    examples = updates.examples(lengths)
    row = updates.routing(examples) | ({"mismatch": updates.mismatch()} if can_sample else {})
    if updates.config.precision.backward == "fp8":
        examples = examples[:2]
        rounded = [gradient.clone() for gradient in updates.gradients(examples)]
        for block in updates.policy.moe_blocks.values():
            block.backward = "dequantized"
        row |= gradient_errors(rounded, updates.gradients(examples))
    return row


def _ragged(generator: np.random.Generator, tokens: int) -> list[int]:
    while True:
        lengths = generator.integers(_SHORTEST, _LONGEST + 1, size=tokens // _SHORTEST)
        lengths = lengths[lengths.cumsum() < tokens]
        if (rest := tokens - int(lengths.sum())) >= _SHORTEST:
            return [*lengths.tolist(), rest]


def _flops(architecture: Architecture, lengths: list[int]) -> float:
    """Of a forward. The backward is twice that, for attention as for the rest."""
    width = architecture.heads * architecture.head_dim
    mlps = [layer.mlp.sizes for layer in architecture.stack]
    routed = sum(3 * mlp.top_k * mlp.expert_width for mlp in mlps)
    others = architecture.bf16_elements
    dense = 2 * (others + architecture.hidden_size * (routed + architecture.vocab_size))
    return sum(dense * n + 2 * architecture.attention_layers * width * n * n for n in lengths)
