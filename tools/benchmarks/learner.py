"""A complete update, with the optimizer and requantisation, against tuned PyTorch in BF16.

A recipe may name its `precision.backward` after a plus sign. With `@ep8` it runs as one rank of EP
8 on a free network, and with `@ep8-nvlink` or `@ep8-nodes` on a modelled one (see `networks.py`).
Its outputs are then meaningless, so no mismatch is checked.

Each run rebuilds every recipe in turn, and profiling starts only after all timing is done.
"""

import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from megatron_fp4.config.recipes import RECIPES
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.model.operators import operators_for
from megatron_fp4.parallel import world
from megatron_fp4.weights.source import find_model
from tools.benchmarks import measure, pytorch_baseline, stock_megatron
from tools.benchmarks.measure import Row, format_range
from tools.benchmarks.recipe_names import precision_keys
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
    """One recipe at one sequence length. Its results are keyed by `kind`: "fixed" or "ragged"."""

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
        """Time one run: for each kind of batch, a warm-up and then the mean of a few updates."""
        measure.release_memory()
        if self.name in _BASELINES:
            update = self._baseline()
            self._time_batches(lambda lengths: measure.seconds(lambda: update(sum(lengths))))
            if isinstance(update, pytorch_baseline.PyTorchBaseline):
                self.notes["fixed"]["experts touched"] = update.experts_touched()
            return
        updates = Updates(self.config, self.network)
        self._time_batches(lambda lengths: updates.seconds(updates.examples(lengths)))
        if checks:
            self.notes["fixed"] |= _check(updates, self.batches["fixed"][0], not self.network)

    def profile(self) -> None:
        """Record the share of the unprofiled update time during which a kernel runs."""
        measure.release_memory()
        updates = Updates(self.config, self.network)
        updates.seconds(updates.examples(self.batches["fixed"][0]))
        for kind, batches in self.batches.items():
            title = f"{len(batches)} {kind} updates of {self.name} at {self.length}"
            with measure.profiled(title) as profile:
                for lengths in batches:
                    updates.seconds(updates.examples(lengths))
            in_kernels = profile.seconds / len(batches)
            self.notes[kind]["in kernels"] = format_range(
                in_kernels / s for s in self.seconds[kind]
            )

    def rows(self, cases: Sequence["_Case"]) -> Iterator[Row]:
        """Yield the results, comparing fixed lengths with the first case and ragged with fixed."""
        first = cases[0]
        for kind, seconds in self.seconds.items():
            row: Row = {"recipe": self.name, "lengths": self.length if kind == "fixed" else kind}
            row["tokens/s"] = format_range(self.tokens / time for time in seconds)
            if kind == "fixed":
                row[f"against {first.name}"] = self._speed_ratio(first, kind)
            else:
                row["against fixed, by FLOPs"] = self._speed_ratio(self, kind)
            for case in cases:
                if self.name == f"{case.name}@{self.network}":
                    row["against no EP"] = self._speed_ratio(case, kind)
            yield row | self.notes[kind]

    def _speed_ratio(self, other: "_Case", kind: str) -> str:
        """Return our FLOP/s on `kind` batches over those of `other` on fixed ones, run by run."""
        flops_ratio = self._flops(self.batches[kind]) / self._flops(self.batches["fixed"])
        pairs = zip(other.seconds["fixed"], self.seconds[kind], strict=True)
        return format_range(flops_ratio * theirs / ours for theirs, ours in pairs)

    def _baseline(self) -> Callable[[int], None]:
        if self.name == "pytorch":
            return pytorch_baseline.PyTorchBaseline(self.architecture, self.config, self.length)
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
    """Return routing statistics, the mismatch, and for an FP8 backward its gradient error."""
    examples = updates.examples(lengths)
    row = updates.routing(examples) | ({"mismatch": updates.mismatch()} if can_sample else {})
    if updates.config.precision.backward == "fp8":
        examples = examples[:2]
        rounded = [gradient.clone() for gradient in updates.gradients(examples)]
        for block in updates.policy.moe_blocks.values():
            block.backward = "dequantized"
            plain = operators_for(RECIPES[updates.config.precision.recipe])
            block.operators.qkv = block.operators.attention_output = plain.qkv
        row |= gradient_errors(rounded, updates.gradients(examples))
    return row


def _ragged(generator: np.random.Generator, tokens: int) -> list[int]:
    """Draw random sequence lengths that add up to `tokens`."""
    while True:
        lengths = generator.integers(_SHORTEST, _LONGEST + 1, size=tokens // _SHORTEST)
        lengths = lengths[lengths.cumsum() < tokens]
        if (rest := tokens - int(lengths.sum())) >= _SHORTEST:
            return [*lengths.tolist(), rest]


def _flops(architecture: Architecture, lengths: list[int]) -> float:
    """Return the forward's FLOPs. The backward has twice as many in every part, so ratios hold."""
    mlps = [layer.mlp.sizes for layer in architecture.stack]
    routed = sum(3 * mlp.top_k * mlp.expert_width for mlp in mlps)
    others = architecture.bf16_elements
    dense = 2 * (others + architecture.hidden_size * (routed + architecture.vocab_size))
    mixing = sum(n * mixer.multiplications(n / 2) for mixer in architecture.mixers for n in lengths)
    return dense * sum(lengths) + 2 * mixing
