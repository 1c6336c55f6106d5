"""The `lora` section."""

from typing import Annotated

from pydantic import Field

from megatron_fp4.config.section import CountOrZero, Positive, Section, Strings


class LoraConfig(Section):
    rank: CountOrZero = 0
    """The rank of the [LoRA adapters](lora.md). At 0, whole weights are trained."""
    alpha: Positive = 32.0
    """A weight is its base plus `alpha / rank` times the product of its adapter's factors."""
    targets: Annotated[Strings, Field(min_length=1)] = ["*"]
    """Glob patterns of the [projections](lora.md#targets) that get an adapter."""
    base: str | None = None
    """Where the base model of a LoRA run now is, if it has moved."""
