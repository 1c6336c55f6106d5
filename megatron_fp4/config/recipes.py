"""The values of `precision.recipe`, and what each means for the experts."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    """Which operands of the experts' GEMMs are NVFP4.

    Under an `aligned` recipe, the sampler's and the learner's log-probs are equal bit for bit.
    """

    fp4_weights: bool
    fp4_activations: bool
    aligned: bool = True


RecipeName = Literal["nvfp4", "nvfp4-w4a16", "bf16", "naive-nvfp4"]
RECIPES: dict[RecipeName, Recipe] = {
    "nvfp4": Recipe(fp4_weights=True, fp4_activations=True),
    "nvfp4-w4a16": Recipe(fp4_weights=True, fp4_activations=False),
    "bf16": Recipe(fp4_weights=False, fp4_activations=False),
    "naive-nvfp4": Recipe(fp4_weights=True, fp4_activations=True, aligned=False),
}
