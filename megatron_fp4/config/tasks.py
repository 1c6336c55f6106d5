"""The `tasks` section: a mix of tasks, each with its own data, reward and limits."""

import re
from typing import Any

from pydantic import SerializerFunctionWrapHandler, field_serializer

from megatron_fp4.config.data import DataConfig
from megatron_fp4.config.sampling import EvalConfig, RolloutConfig, SamplingConfig
from megatron_fp4.config.section import Positive, Section
from megatron_fp4.config.training import RewardConfig

# The keys that may differ between tasks. The others belong to the one rollout that all tasks share,
# or to the run's schedule.
TASK_KEYS = {
    "data": {*DataConfig.model_fields},
    "reward": {*RewardConfig.model_fields},
    "rollout": {
        *("group_size", "max_new_tokens", "stop", "episode", "tools", "environment"),
        *("max_turns", "max_tool_tokens", "tool_timeout_s", "episode_timeout_s"),
    },
    "eval": {*SamplingConfig.model_fields, "samples", "max_prompts"},
}
# A task's name becomes a part of config keys and of metric names.
_NAME = re.compile(r"[\w-]+")


class TaskConfig(Section):
    """One task. Of its sections only the keys that are set count, so use `Config.task_configs`."""

    weight: Positive = 1.0
    """The task's share of each step's prompts, relative to the other [tasks](tasks.md)."""
    data: DataConfig = DataConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()

    @field_serializer(*TASK_KEYS, mode="wrap")
    def _dump_own_keys(self, section: Section, dump: SerializerFunctionWrapHandler) -> Any:
        return {key: x for key, x in dump(section).items() if key in section.model_fields_set}

    def check(self, name: str) -> None:
        """Refuse a bad `name`, and any key that cannot differ between tasks."""
        if not _NAME.fullmatch(name):
            raise ValueError(f"A task is named {name!r}. Use only letters, digits, - and _")
        for section, allowed in TASK_KEYS.items():
            for key in sorted(getattr(self, section).model_fields_set - allowed):
                raise ValueError(
                    f"tasks.{name}.{section}.{key} cannot differ between tasks. "
                    f"Set {section}.{key} for all of them"
                )

    def laid_over(self, config: Section) -> dict[str, Section]:
        """Return each of `config`'s sections that a task has, with this task's keys in it."""
        sections = {}
        for name in TASK_KEYS:
            shared, own = getattr(config, name), getattr(self, name)
            values = shared.model_dump(exclude_unset=True) | own.model_dump(exclude_unset=True)
            sections[name] = type(own).model_validate(values)
        return sections


def split_task_key(key: str) -> tuple[str, str]:
    """Split `tasks.NAME.data.train` into `NAME` and `data.train`. Other keys get the name ""."""
    found = re.fullmatch(r"tasks\.([^.]+)\.(.+)", key)
    return (found[1], found[2]) if found else ("", key)


def task_prefix(name: str) -> str:
    """Return the words that start a message about the task `name`."""
    return f"tasks.{name}: " if name else ""
