"""Sample the model's own responses, which an NVFP4 export is calibrated on."""

from collections.abc import Sequence

from megatron_fp4.config.loading import RUN_CONFIG
from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.config.tasks import TaskConfig
from megatron_fp4.data import Prompt, PromptStream
from megatron_fp4.errors import UserError
from megatron_fp4.model.policy import Policy
from megatron_fp4.rewards import UNGRADED, Response
from megatron_fp4.sampler import Sampler
from megatron_fp4.tasks.groups import all_responses, sampled_rollouts
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.tasks.task import Task
from megatron_fp4.terminal import say, warn
from megatron_fp4.weights.source import ModelSource

_SAMPLING_KEYS = {*SamplingConfig.model_fields, "stop"}


def with_run_settings(config: Config, run: Config | None) -> Config:
    """Return `config`, with the `run`'s tasks, data and sampling settings where it sets none.

    Other data may have other columns, so with `data.train` only the template's arguments carry
    over. Tools and episodes never do, since a checkpoint alone must not cause code to run.
    """
    if run is None:
        return config
    has_own_data = _has_own_data(config)
    data_keys = {"chat_template_args"} if has_own_data else set(type(run.data).model_fields)
    sections = {}
    tasks = {} if has_own_data else {name: task.model_dump() for name, task in run.tasks.items()}
    for name, keys in (("data", data_keys), ("rollout", _SAMPLING_KEYS)):
        given = getattr(config, name)
        unset = keys - given.model_fields_set
        sections[name] = given.model_copy(update=getattr(run, name).model_dump(include=unset))
        for task in tasks.values():
            task[name] = {key: value for key, value in task[name].items() if key in unset}
    inherited = {name: TaskConfig.model_validate(t | {"reward": {}}) for name, t in tasks.items()}
    return config.model_copy(update={**sections, "tasks": config.tasks or inherited})


def _has_own_data(config: Config) -> bool:
    return "train" in config.data.model_fields_set or bool(config.tasks)


def check_task_is_known(config: Config, source: ModelSource, run: Config | None) -> None:
    """Refuse to calibrate on text unlike what the model will serve. `config` is the user's own."""
    if _has_own_data(config) or source.folder is None:
        return
    if run is None:
        raise UserError(
            "An NVFP4 export is calibrated on the model's responses, but it has no prompts. "
            "Set data.train to prompts like those that the model will serve."
        )
    has_episodes = any(task.rollout.has_episodes for task in run.task_configs.values())
    if has_episodes and not config.rollout.has_episodes:
        raise UserError(
            "The run trained on episodes, and calibrating on them runs their code. To allow that, "
            f"give {source.folder / RUN_CONFIG} as the config. To calibrate on single turns, set "
            "data.train."
        )


def read_prompts(task: Task, count: int) -> list[Prompt]:
    """Return training's first `count` prompts. As in training, a short data set repeats."""
    config, vocab_size = task.config, task.model.architecture.vocab_size
    rows = task.read(config.data.train, graded=False)
    prompts = PromptStream(rows, config.data, config.run.seed).take(count)
    if (highest := max(max(prompt.ids, default=0) for prompt in prompts)) >= vocab_size:
        raise UserError(
            f"The tokenizer gave token {highest}, but the model has only {vocab_size}. "
            "Set model.tokenizer to the model's own."
        )
    say(f"Calibrating on {count:,} responses to {rows.name}")
    return prompts


def sample_texts(
    task: Task, policy: Policy, prompts: Sequence[Prompt], max_tokens: int | None
) -> list[list[int]]:
    """Return the token ids of each prompt and a response to it, of at most `max_tokens` tokens."""
    rollout = task.config.rollout
    limit = min(rollout.max_new_tokens, max_tokens or rollout.max_new_tokens)
    settings = rollout.model_copy(update={"max_new_tokens": limit})
    sampler = Sampler(policy, settings, task.model.eos_ids, tokenizer=task.model.tokenizer)
    seed_key = ("calibration", task.config.run.seed)
    groups = task.sample_groups(sampler, prompts, 1, settings, seed_key, Stopwatch())
    responses = all_responses(groups)
    _report_failures(responses)
    rollouts = sampled_rollouts(groups)
    say(f"Sampled {sum(rollout.sampled_tokens for rollout in rollouts):,} tokens")
    return [rollout.prompt_ids.tolist() + rollout.response_ids.tolist() for rollout in rollouts]


def _report_failures(responses: Sequence[Response]) -> None:
    errors = [r.grade.error for r in responses if r.grade != UNGRADED and r.grade.error]
    if len(errors) == len(responses):
        raise UserError(f"Every episode failed: {errors[0]}. Fix it, or the data that it is given.")
    if errors:
        warn(f"{len(errors)} of {len(responses)} episodes failed. The first error: {errors[0]}")
