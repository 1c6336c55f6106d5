"""The `reference` and `distill` sections."""

from typing import Annotated, Literal

from pydantic import Field

from megatron_fp4.config.model import PrecisionConfig
from megatron_fp4.config.recipes import RecipeName
from megatron_fp4.config.section import Section


class ReferenceConfig(Section):
    path: str | None = None
    """The [reference](distillation.md#the-reference), given as `model.path` is. Default: that."""
    recipe: RecipeName = "bf16"
    """The reference's precision. A 4-bit recipe takes the other keys of `precision` too."""

    def precision(self, policy: PrecisionConfig) -> PrecisionConfig:
        """Return the reference's whole precision, given the `policy`'s."""
        if self.recipe == "bf16":
            return PrecisionConfig(recipe="bf16")
        return policy.model_copy(update={"recipe": self.recipe})


class DistillConfig(Section):
    source: Literal["student", "data"] = "student"
    """What `distill` trains on: the `student`'s samples, or the `data`'s replies."""
    reverse_weight: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of KL(student ‖ reference) in the loss. The rest is KL(reference ‖ student)."""
