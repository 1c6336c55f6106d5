"""Choose how many draft tokens a decode step should verify.

The choice follows from counts and a cost model, never from a clock, so all ranks of a replica make
the same one. It changes only the speed: the sampled tokens are the same with any drafts.
"""

from collections import Counter

from megatron_fp4.config.model import PrecisionConfig
from megatron_fp4.config.recipes import RECIPES
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.families.dtypes import BF16, NVFP4
from megatron_fp4.sampler.sequence import Integers

# The cost model measures time in the bytes that an H100 could read meanwhile. These convert a
# layer's launch latency and its arithmetic to that unit.
_LATENCY_BYTES = 120e6
_MULTIPLICATIONS_PER_BYTE = 50
# One guess of the learned drafter launches about twice as many kernels as a layer.
_DRAFTER_LATENCY_BYTES = 2 * _LATENCY_BYTES
# A predicted speedup below this is within the cost model's error.
_MIN_SPEEDUP = 1.05
# The counts are multiplied by this after each multi-step decode, so recent ones weigh most.
_DECAY = 0.8


class DraftBudget:
    """Tracks the drafter's acceptance rate, and weighs it against the cost of a wider step.

    drafter_share: how much one of the `learned` drafter's bytes adds to the time of an average
        layer. Each of the `tp` ranks runs the whole drafter, but only a shard of a layer.
    """

    def __init__(
        self,
        architecture: Architecture,
        precision: PrecisionConfig,
        max_drafts: int,
        learned: DrafterShape | None = None,
        tp: int = 1,
    ) -> None:
        self.drafter_share = tp / architecture.layers
        self._learned = learned
        self.architecture = architecture
        self.max_drafts = max_drafts
        self._weight_bytes = NVFP4 if RECIPES[precision.recipe].fp4_weights else BF16
        self._kv_cache = precision.kv_cache
        self._mixers = Counter(architecture.mixers)
        self.reset()

    def reset(self) -> None:
        self._steps = self._guessed = self._hit = 0.0

    def record(self, steps: int, guessed: int, hit: int) -> None:
        """Add a multi-step decode's counts, each summed over its sequences.

        Of its `steps`, the drafter made a guess in `guessed`, and its first guess was right in
        `hit`.
        """
        self._steps = self._steps * _DECAY + steps
        self._guessed = self._guessed * _DECAY + guessed
        self._hit = self._hit * _DECAY + hit

    def choose(self, lengths: Integers) -> int:
        """Return the drafts per sequence that decode fastest. `lengths` is [sequences]."""
        if not self._hit:
            return 0
        coverage, accuracy = min(self._guessed / self._steps, 1), self._hit / self._guessed

        def speed(drafts: int) -> float:
            tokens = 1 + coverage * sum(accuracy**ahead for ahead in range(1, drafts + 1))
            layer = self._layer_time(lengths, 1 + drafts, 1 + coverage * drafts)
            return tokens / (layer + self.drafter_share * self._drafter_time(lengths, drafts))

        best = max(range(self.max_drafts + 1), key=speed)
        return best if speed(best) > _MIN_SPEEDUP * speed(0) else 0

    def _drafter_time(self, lengths: Integers, drafts: int) -> float:
        """Estimate the learned drafter's time in a step, in bytes. It always guesses once."""
        if (shape := self._learned) is None:
            return 0
        weights = shape.trained_elements + shape.head_elements
        cache = shape.attention.decode_bytes(1, self._kv_cache, len(lengths), int(lengths.sum()))
        arithmetic = len(lengths) * weights / _MULTIPLICATIONS_PER_BYTE
        return max(drafts, 1) * (_DRAFTER_LATENCY_BYTES + BF16 * weights + cache + arithmetic)

    def _layer_time(self, lengths: Integers, computed: int, routed: float) -> float:
        """Estimate the time of an average layer, in bytes.

        Each sequence has `computed` rows, padding included, and `routed` of them go to experts.
        """
        model = self.architecture
        layer = next(layer for layer in model.stack if layer.mlp.sizes.experts)
        dense = layer.bf16_elements(model.hidden_size)
        expert = 3 * model.hidden_size * model.expert_width
        touched = model.mlp_sizes.touched_experts(len(lengths) * routed)
        cache_bytes = sum(
            count * mixer.decode_bytes(1, self._kv_cache, len(lengths), int(lengths.sum()))
            for mixer, count in self._mixers.items()
        )
        bytes_read = (
            BF16 * dense + touched * expert * self._weight_bytes + cache_bytes / model.layers
        )
        multiplications = len(lengths) * (computed * dense + routed * model.top_k * expert)
        return _LATENCY_BYTES + bytes_read + multiplications / _MULTIPLICATIONS_PER_BYTE
