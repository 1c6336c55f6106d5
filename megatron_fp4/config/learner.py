"""The `learner` and `optim` sections: the forward and backward passes, and AdamW."""

from typing import Any, Literal, Self

from pydantic import ValidationError, field_validator, model_validator

from megatron_fp4.config.section import (
    Beta,
    Count,
    CountOrZero,
    NonNegative,
    Positive,
    Section,
    Strings,
)

# Under optim.offload, the optimizer moves this many elements of its state to the GPU at a time.
OFFLOAD_CHUNK = 1 << 24


class LearnerConfig(Section):
    micro_batch_tokens: Count = 8192
    """Tokens packed into one micro-batch. A longer sequence gets a micro-batch of its own."""
    recompute: bool | Literal["auto"] = "auto"
    """[Recompute](clusters.md#recomputation) what does not fit (`auto`), everything, or nothing."""
    freeze: Strings = []
    """Glob patterns of the [parameters](#freezing) that are not trained."""

    @field_validator("recompute", mode="wrap")
    @classmethod
    def _explain_recompute(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("write auto, true or false") from None


class OptimConfig(Section):
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay. It applies to matrices only."""
    beta1: Beta = 0.9
    """AdamW's first-moment decay."""
    beta2: Beta = 0.99
    """AdamW's second-moment decay."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    clip_grad: NonNegative = 1.0
    """The gradient is clipped to this global norm; 0 turns clipping off."""
    warmup_steps: CountOrZero = 0
    """Steps of linear warm-up."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, the rate is `constant`, or has a `linear` or `cosine` [decay](#length)."""
    min_lr: NonNegative = 0.0
    """The learning rate towards which a decay goes."""
    offload: bool = False
    """Keep the master weights and Adam's state in host memory. Results do not change."""

    @model_validator(mode="after")
    def _check_min_lr(self) -> Self:
        if self.schedule != "constant" and self.min_lr > self.lr:
            raise ValueError("optim.min_lr must not exceed optim.lr")
        return self
