"""The `reward`, `algorithm` and `run` sections."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidationInfo, field_validator

from megatron_fp4.config.section import (
    Count,
    CountOrZero,
    Folder,
    NonNegative,
    Positive,
    Section,
)


class RewardConfig(Section):
    function: str | list[str] = "math"
    """A built-in reward, `file.py:name` or `package.module:name`, or a list of them to sum."""
    weights: list[float] = []
    """The weight of each function in `reward.function`. Default: 1 for each."""
    kwargs: dict[str, Any] = {}
    """Extra keyword arguments for the reward function."""
    timeout_s: Positive = 10.0
    """Seconds allowed for grading one response."""
    on_error: Literal["lowest", "skip"] | Annotated[float, Field(ge=-1e15, le=1e15)] = "lowest"
    """What a [failure](rewards.md#errors) earns: the step's `lowest` reward, a number or `skip`."""
    workers: Count = 2
    """Worker processes on each rank that run rewards and episodes."""
    concurrency: Count = 128
    """Episodes, or calls of an async reward, that one worker runs concurrently."""
    accuracy_part: str | None = None
    """The reward part that avg@k and pass@k count. Default: `acc`, `correct`, or the reward."""
    overlong_tokens: CountOrZero = 0
    """DAPO's soft length penalty grows over this many tokens before `rollout.max_new_tokens`."""
    overlong_penalty: NonNegative = 1.0
    """The size of the length penalty at `rollout.max_new_tokens`."""

    @property
    def specs(self) -> list[str]:
        return [self.function] if isinstance(self.function, str) else self.function

    @property
    def has_builtin(self) -> bool:
        return any(":" not in spec for spec in self.specs)

    @property
    def is_builtin(self) -> bool:
        """Whether no function is the user's own."""
        return all(":" not in spec for spec in self.specs)

    @field_validator("on_error", mode="wrap")
    @classmethod
    def _explain_on_error(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("write lowest, skip or a number") from None


class AlgorithmConfig(Section):
    advantage: str = "grpo"
    """The advantage estimator: `grpo`, or [your own](algorithms.md#the-advantage)."""
    loss: str = "grpo"
    """The policy loss: `grpo`, `gspo`, `cispo`, or [your own](algorithms.md#the-loss)."""
    kwargs: dict[str, Any] = {}
    """Extra keyword arguments for your advantage and loss functions."""
    clip_low: NonNegative = 0.2
    """The importance ratio is clipped below at 1 minus this."""
    clip_high: NonNegative = 0.28
    """The importance ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Under a negative advantage, a ratio above this gives no gradient. verl's default is 3."""
    scale_by_std: bool = True
    """Divide advantages by their group's standard deviation. Dr. GRPO does not."""
    average: Literal["token", "sequence", "constant"] = "token"
    """Average the loss by `token`, by `sequence`, or by Dr. GRPO's `constant` length."""
    minibatches: Count = 1
    """How many optimizer updates a step's responses are split into."""
    kl_coef: NonNegative = 0.0
    """Weight of the [penalty](distillation.md#during-rl) KL(policy ‖ reference)."""
    kl_max: Positive | None = None
    """A token whose KL is above this gives no KL gradient."""
    distill_coef: NonNegative = 0.0
    """Adds this times the reference's log-prob less the policy's to each token's advantage."""
    mask_truncated: bool = False
    """Leave responses that reached `rollout.max_new_tokens` out of the loss."""
    resample_rounds: CountOrZero = 0
    """[Dynamic sampling](rollouts.md#dynamic-sampling) may take N times a step's prompts more."""
    resample_on: str | None = None
    """Dynamic sampling compares this part of the reward, such as `acc`, and not the total."""
    tis_cap: Positive | None = None
    """Cap of truncated importance sampling, for `naive-nvfp4`. It costs one more forward pass."""

    @field_validator("advantage", "loss")
    @classmethod
    def _check_function(cls, spec: str, info: ValidationInfo) -> str:
        builtins = ("grpo", "gspo", "cispo") if info.field_name == "loss" else ("grpo",)
        if spec not in builtins and ":" not in spec:
            raise ValueError(f"write {', '.join(builtins)}, file.py:name or package.module:name")
        return spec


class RunConfig(Section):
    dir: Folder = Path("runs/default")
    """The folder for the run's config, metrics, samples and checkpoints."""
    steps: Count = 100
    """The step at which training ends. Raise it to continue a finished run."""
    epochs: Positive | None = None
    """End after [this many passes](#length) over the data, or at `run.steps` if that is set too."""
    seed: CountOrZero = 0
    """The seed of the data order, of sampling, and of a random model's weights."""
    save_every: CountOrZero = 50
    """Save every N steps and at the end; 0 means at the end only."""
    keep_checkpoints: Count = 2
    """Keep this many of the newest checkpoints, and the best evaluated one. Delete the others."""
    rollouts_every: CountOrZero = 0
    """Write every graded rollout of each Nth step to `rollouts/`; 0 writes none."""
    rollback: bool | None = None
    """[Undo](checkpoints.md#failures) a failed step before saving. Default: on with minibatches."""
    on_mismatch: Literal["stop", "warn"] = "stop"
    """`stop` or `warn` if the sampler's and learner's log-probs differ, except in `naive-nvfp4`."""
    wandb_project: str | None = None
    """Also send the metrics and samples to this project of [Weights & Biases](#weights--biases)."""

    @property
    def has_step_limit(self) -> bool:
        """Whether `steps` applies. Its default does not, once `epochs` is set."""
        return self.epochs is None or "steps" in self.model_fields_set
