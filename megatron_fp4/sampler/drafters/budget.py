"""How many tokens are worth guessing in a step.

The choice comes from counts and not from a clock, so that all ranks of a replica make the same.
"""

from megatron_fp4.config.model import PrecisionConfig
from megatron_fp4.config.recipes import RECIPES
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.sampler.active import Integers

# A layer's time, in the bytes that an H100 would read meanwhile: its launches and their latency,
# and the arithmetic of a token, at so many multiplications for a byte.
_LATENCY_BYTES = 120e6
_MULTIPLICATIONS_PER_BYTE = 50
# A predicted gain below this is within the error of the prediction.
_LEAST_GAIN = 1.05
# The weight of a burst's counts after each later burst.
_MEMORY = 0.8


class DraftBudget:
    """Follows how often guesses are right, and weighs that against a wider step's cost."""

    def __init__(self, architecture: Architecture, precision: PrecisionConfig, most: int) -> None:
        self.architecture = architecture
        self.most = most
        self._weight_bytes = 4.5 / 8 if RECIPES[precision.recipe].fp4_weights else 2
        self._kv_bytes = 1 if precision.kv_cache == "fp8" else 2
        self.forget()

    def forget(self) -> None:
        self._steps = self._guessed = self._hit = 0.0

    def note(self, steps: int, guessed: int, hit: int) -> None:
        """Count a burst's `steps` over all rows, those with a guess, and those with a right one."""
        self._steps = self._steps * _MEMORY + steps
        self._guessed = self._guessed * _MEMORY + guessed
        self._hit = self._hit * _MEMORY + hit

    def choose(self, lengths: Integers) -> int:
        """The drafts for each of the sequences whose `lengths` these are."""
        if not self._hit:
            return 0
        offered, accuracy = min(self._guessed / self._steps, 1), self._hit / self._guessed

        def speed(drafts: int) -> float:
            tokens = 1 + offered * sum(accuracy**ahead for ahead in range(1, drafts + 1))
            return tokens / self._cost(lengths, 1 + drafts, 1 + offered * drafts)

        best = max(range(self.most + 1), key=speed)
        return best if speed(best) > _LEAST_GAIN * speed(0) else 0

    def _cost(self, lengths: Integers, computed: int, routed: float) -> float:
        """A layer's time with `computed` tokens a sequence, of which `routed` go to experts."""
        model = self.architecture
        layer = next(layer for layer in model.stack if layer.mlp.sizes.experts)
        dense = layer.bf16_elements(model.hidden_size)
        expert = 3 * model.hidden_size * model.expert_width
        touched = model.mlp_sizes.touched_experts(len(lengths) * routed)
        cached = int(lengths.sum()) * 2 * model.kv_heads * model.head_dim
        reading = 2 * dense + touched * expert * self._weight_bytes + cached * self._kv_bytes
        multiplications = len(lengths) * (computed * dense + routed * model.top_k * expert)
        return _LATENCY_BYTES + reading + multiplications / _MULTIPLICATIONS_PER_BYTE
