"""Compute the experts' share of a model's work. NVFP4 makes only that share cheaper."""

import math
from dataclasses import dataclass

from megatron_fp4.config.model import PrecisionConfig
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.dtypes import BF16, NVFP4


@dataclass(frozen=True)
class ExpertShare:
    """The experts' share of the work, as fractions.

    compute: of a token's multiplications.
    bf16_bytes: of the bytes that a decode step reads, if the experts are in BF16.
    recipe_bytes: of the bytes that a decode step reads under the configured recipe.
    """

    compute: float
    bf16_bytes: float
    recipe_bytes: float

    @property
    def bytes_saved(self) -> float:
        """The fraction of a decode step's bytes that the recipe saves against BF16 experts."""
        return 1 - (1 - self.bf16_bytes) / (1 - self.recipe_bytes)


def expert_share(
    model: Architecture, precision: PrecisionConfig, batch: int, context: int
) -> ExpertShare:
    """Return the shares for `batch` sequences of `context` tokens each, assuming even routing."""
    hidden = model.hidden_size
    expert = 3 * hidden * model.expert_width
    mlps = [layer.mlp.sizes for layer in model.stack]
    dense = model.bf16_elements + hidden * model.vocab_size
    routed = sum(mlp.top_k for mlp in mlps) * expert
    mixing = sum(mixer.multiplications(context) for mixer in model.mixers)

    touched = [mlp.touched_experts(batch) * expert for mlp in mlps]
    other_bytes = dense * BF16 + sum(
        mixer.decode_bytes(1, precision.kv_cache, batch, batch * context) for mixer in model.mixers
    )
    bf16_bytes = sum(touched) * BF16
    recipes = [model.recipe(layer, precision) for layer in range(model.layers)]
    widths = [NVFP4 if recipe.fp4_weights else BF16 for recipe in recipes]
    recipe_bytes = math.sumprod(touched, widths)
    return ExpertShare(
        routed / (routed + dense + mixing),
        bf16_bytes / (bf16_bytes + other_bytes),
        recipe_bytes / (recipe_bytes + other_bytes),
    )
