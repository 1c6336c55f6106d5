"""The whole configuration, and the checks that span its sections."""

from typing import Self

from pydantic import ValidationError, model_validator

from megatron_fp4.config.data import DataConfig
from megatron_fp4.config.learner import LearnerConfig, OptimConfig
from megatron_fp4.config.lora import LoraConfig
from megatron_fp4.config.model import ModelConfig, ParallelConfig, PrecisionConfig
from megatron_fp4.config.recipes import RECIPES
from megatron_fp4.config.reference import DistillConfig, ReferenceConfig
from megatron_fp4.config.sampling import EvalConfig, RolloutConfig, SamplingConfig
from megatron_fp4.config.section import Section
from megatron_fp4.config.tasks import TaskConfig, split_task_key, task_prefix
from megatron_fp4.config.training import AlgorithmConfig, RewardConfig, RunConfig
from megatron_fp4.errors import UserError
from megatron_fp4.redaction import REDACTED, redacted_keys
from megatron_fp4.terminal import warn


class Config(Section):
    """All settings of a command. `load_config` builds one; docs/configuration.md lists the keys."""

    model: ModelConfig = ModelConfig()
    precision: PrecisionConfig = PrecisionConfig()
    parallel: ParallelConfig = ParallelConfig()
    data: DataConfig = DataConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    reference: ReferenceConfig = ReferenceConfig()
    distill: DistillConfig = DistillConfig()
    lora: LoraConfig = LoraConfig()
    learner: LearnerConfig = LearnerConfig()
    optim: OptimConfig = OptimConfig()
    eval: EvalConfig = EvalConfig()
    run: RunConfig = RunConfig()
    tasks: dict[str, TaskConfig] = {}

    @model_validator(mode="after")
    def _check_each_task(self) -> Self:
        for name in sorted(self.tasks) or [""]:
            try:
                config = self._for_task(name)
            except ValidationError as error:  # A task's key clashes with one that it inherits.
                problem = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(task_prefix(name) + problem) from None
            if config.reward.overlong_tokens > config.rollout.max_new_tokens:
                problem = "reward.overlong_tokens must not exceed rollout.max_new_tokens"
                raise ValueError(task_prefix(name) + problem)
        for name, task in self.tasks.items():
            task.check(name)
        return self

    @property
    def task_configs(self) -> dict[str, Self]:
        """Each task's whole config, by name. Without `tasks` there is one, with an empty name."""
        return {name: self._for_task(name) for name in self.task_weights}

    @property
    def task_weights(self) -> dict[str, float]:
        """Each task's weight, in the order of their names."""
        return {name: self.tasks[name].weight for name in sorted(self.tasks)} or {"": 1.0}

    @property
    def upper_bound(self) -> Self:
        """A config of one task that needs as much memory as any step of this one's tasks may."""
        if not self.tasks:
            return self
        tasks = self.task_configs.values()
        changes = {
            "data": {"max_prompt_tokens": max(task.data.max_prompt_tokens for task in tasks)},
            "reward": {
                "workers": sum(t.reward.workers * (1 + t.rollout.has_episodes) for t in tasks)
            },
            "rollout": {
                "max_new_tokens": max(task.rollout.max_new_tokens for task in tasks),
                "group_size": max(task.rollout.group_size for task in tasks),
                **{"episode": None, "environment": None, "tools": []},
            },
        }
        sections = {name: getattr(self, name).model_copy(update=x) for name, x in changes.items()}
        return self.model_copy(update={**sections, "tasks": {}})

    def with_eval_limit(self) -> Self:
        """Default `eval.max_new_tokens` to the rollout's limit, so evaluation cuts nothing off."""
        if "max_new_tokens" in self.eval.model_fields_set:
            return self
        values = dict(self.eval) | {"max_new_tokens": self.rollout.max_new_tokens}
        evaluation = self.eval.model_construct(self.eval.model_fields_set, **values)
        return self.model_copy(update={"eval": evaluation})

    def _for_task(self, name: str) -> Self:
        if not self.tasks:
            return self
        sections = self.tasks[name].laid_over(self)
        return self.model_copy(update={**sections, "tasks": {}}).with_eval_limit()

    @property
    def trains_drafter(self) -> bool:
        """Whether training on rollouts also trains a drafter. `naive-nvfp4` makes no drafts."""
        rollout = self.rollout
        return rollout.drafter != "ngram" and rollout.draft_tokens > 0 and self.precision.aligned

    @property
    def uses_reference(self) -> bool:
        """Whether `train` loads a reference model. `distill` always does."""
        return bool(self.algorithm.kl_coef or self.algorithm.distill_coef or self.reference.path)

    @property
    def needs_answers(self) -> bool:
        """Whether every row needs a gold answer, since a built-in reward grades every response."""
        return self.reward.has_builtin and not (self.rollout.episode or self.rollout.environment)

    def check_secrets_given(self, *, grades: bool) -> None:
        """Refuse a saved config's placeholder for a secret that the command would use.

        Only a command that `grades` responses uses the `reward` section.
        """
        keys = redacted_keys(self.model_dump())
        if keys := [k for k in keys if grades or not split_task_key(k)[1].startswith("reward.")]:
            raise UserError(
                f"A run stores no secret, so this config has {REDACTED} in {', '.join(keys)}. "
                f"Give {' '.join(f'{key}=...' for key in keys)} again."
            )

    def check_trainable(self) -> None:
        """Refuse settings that are valid for sampling, but would bias or zero GRPO's gradient."""
        rollout, algorithm = self.rollout, self.algorithm
        if rollout.temperature == 0:
            raise UserError(
                "At rollout.temperature=0 a group's responses are all the same, so there is "
                "nothing to learn from. Use a positive temperature; eval.temperature may be 0."
            )
        if rollout.top_k or rollout.top_p < 1:
            raise UserError(
                "rollout.top_p and rollout.top_k would sample from another distribution than the "
                "one that is trained, which biases the gradient. Set them under `eval` instead."
            )
        sizes = {name: task.rollout.group_size for name, task in self.task_configs.items()}
        for name in (name for name, size in sizes.items() if size < 2):
            raise UserError(
                "A group of 1 is its own baseline, so every advantage is zero. "
                f"Set {f'tasks.{name}.' if name else ''}rollout.group_size to 2 or more."
            )
        if algorithm.minibatches > (responses := rollout.prompts_per_step * min(sizes.values())):
            raise UserError(f"Set algorithm.minibatches to at most a step's {responses} responses.")
        if algorithm.dual_clip is not None and algorithm.loss == "cispo":
            raise UserError("CISPO bounds every ratio already. Remove algorithm.dual_clip.")
        if algorithm.resample_on is not None and not algorithm.resample_rounds:
            raise UserError("algorithm.resample_on needs algorithm.resample_rounds of 1 or more.")
        if algorithm.tis_cap is not None and self.precision.aligned:
            raise UserError(
                f"Under {self.precision.recipe} the sampler's and the learner's log-probs are "
                "equal, so importance sampling would only cost time. Remove algorithm.tis_cap."
            )


def warn_if_off_policy(config: Config) -> None:
    """Warn that several minibatches bring back log-prob noise under 4-bit activations."""
    minibatches = config.algorithm.minibatches
    if minibatches > 1 and RECIPES[config.precision.recipe].fp4_activations:
        warn(
            f"With algorithm.minibatches={minibatches}, later minibatches are scored "
            "by weights that have moved. Under 4-bit activations even a tiny step shifts "
            "log-probs as much as a mismatched engine does, and many tokens are clipped. "
            "Use 1, or precision.recipe=nvfp4-w4a16."
        )


def warn_if_past_positions(
    section: str, settings: SamplingConfig, prompt_tokens: int, positions: int
) -> None:
    """Warn if the model's context length would cut a response before `max_new_tokens` does."""
    if prompt_tokens + settings.max_new_tokens > positions:
        prompt_tokens = min(prompt_tokens, positions - 1)
        warn(
            f"{section}.max_new_tokens={settings.max_new_tokens} goes past the model's {positions} "
            f"positions. After a prompt of {prompt_tokens} tokens, a response is cut at "
            f"{positions - prompt_tokens}."
        )
