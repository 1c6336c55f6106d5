"""Decides where a job starts: from `model.path`, or from the newest checkpoint in `run.dir`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from megatron_fp4.chat.loading import load_tokenizer, read_tokenizer
from megatron_fp4.config.loading import RUN_CONFIG
from megatron_fp4.config.model import ModelConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.config.tasks import TASK_KEYS, split_task_key, task_prefix
from megatron_fp4.config.yaml_io import parse_yaml
from megatron_fp4.data import PromptSet
from megatron_fp4.errors import UserError
from megatron_fp4.redaction import REDACTED, redact, redacted_keys
from megatron_fp4.run.folder import check_can_start
from megatron_fp4.run.progress import Command, DataProgress, Progress
from megatron_fp4.terminal import say, warn
from megatron_fp4.weights.checkpoint.folder import list_checkpoints, verify
from megatron_fp4.weights.checkpoint.lora import LoraRecord
from megatron_fp4.weights.source import ModelSource, find_model, open_checkpoint

Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Start:
    """The weights and the progress that a job starts from. A new run has no `checkpoint`.

    `changes` has the old and the new value of each key that differs from the checkpoint's config.
    """

    model: ModelSource
    progress: Progress
    checkpoint: Path | None = None
    changes: Changes = field(default_factory=dict)


def find_start(config: Config, command: Command) -> Start:
    """Find where this job starts, without changing anything in the folder."""
    if checkpoints := list_checkpoints(config.run.dir):
        return _resume(config, command, checkpoints[-1])
    check_can_start(config, command)
    model = find_model(config.model)
    return Start(model, Progress(command=command, origin=pinned(model), seed=config.run.seed))


def pinned(model: ModelSource) -> ModelConfig:
    """Return the model's config, with a folder named absolutely and a run by one checkpoint."""
    if model.folder and Path(str(model.config.path)).expanduser().is_dir():
        return model.config.model_copy(update={"path": str(model.folder.resolve())})
    return model.config


def another_run_error(config: Config, differences: list[str]) -> UserError:
    return UserError(
        f"run.dir={config.run.dir} holds a run with {'; '.join(differences)}. Resume it as it "
        f"was, or choose another run.dir; model.path={config.run.dir} starts from its weights."
    )


def announce(start: Start, *, is_finished: bool) -> None:
    """Say where a resumed run goes on, and which settings differ from its checkpoint's."""
    if start.checkpoint is None:
        return
    if is_finished:
        if unused := [key for key in start.changes if not key.startswith("run.")]:
            warn(f"The run is finished, and was trained with other values of {', '.join(unused)}.")
        return
    say(f"Resuming from {start.checkpoint} at step {start.progress.step + 1}.")
    for key, (old, new) in start.changes.items():
        is_used = key == "model.path" or (key == "model.tokenizer" and start.model.config.tokenizer)
        if key.startswith("model.") and not is_used:
            warn(f"{key}={new!r} is unused: a resumed run takes its model from the checkpoint.")
        else:
            say(f"  {key} was {old!r} and is now {new!r}.")


def check_secrets_repeated(config: Config, *, grades: bool) -> None:
    """Refuse a resume that leaves out a secret which the run was given, and which it would use.

    The run's own config.yaml lists them, so deleting a line there lets the run go on without one.
    """
    path = config.run.dir / RUN_CONFIG
    saved = _read_saved(path) if path.is_file() else {}
    given = redact(config.model_dump(mode="json"))

    def is_used(key: str) -> bool:
        task, key = split_task_key(key)
        if key.startswith("model.") or (task and task not in config.tasks):
            return False
        has_same_reward = _reward_function(saved, task) == _reward_function(given, task)
        return not key.startswith("reward.") or (grades and has_same_reward)

    if missing := [k for k in redacted_keys(saved) if is_used(k) and not _has_key(given, k)]:
        raise UserError(
            f"The run in {config.run.dir} was given {', '.join(missing)}, and stores no secret. "
            f"Give {' '.join(f'{key}=...' for key in missing)} again. If the run no longer needs "
            f"it, delete it from {path}."
        )


def progress_in(rows: Mapping[str, PromptSet], config: Config, start: Start) -> Progress:
    """Return the start's progress for each task's `rows`, and report any that have changed."""
    saved, data = start.progress.data, {}
    # A task that was renamed, or that became one of several, is recognised by its rows.
    gone = {place.fingerprint: place for name, place in saved.items() if name not in rows}
    for name, task in config.task_configs.items():
        own = rows[name]
        if (place := saved.get(name, DataProgress())) == DataProgress():
            place = gone.get(own.fingerprint, place)
        position = _position_in(own, place, name, task.data.restart, start.changes)
        data[name] = DataProgress(
            position=position, fingerprint=own.fingerprint, revisions=own.revisions
        )
    return start.progress.with_data(data)


def _position_in(
    rows: PromptSet, saved: DataProgress, task: str, restarts: bool, changes: Changes
) -> int:
    about = task_prefix(task)
    if saved.fingerprint is None:  # A new task, or one that an earlier release saved.
        has_changed = not task and "data.train" in changes
    else:
        has_changed = saved.fingerprint != rows.fingerprint
    changed = f"{about}The training data has changed since the checkpoint"
    if has_changed and restarts:
        say(f"{changed}, and begins at its first row.")
        return 0
    if has_changed:
        warn(
            f"{changed}. The run goes on {saved.position:,} rows into it; set data.restart=true "
            "to begin at its first row."
        )
    elif restarts and changes.keys() & {"data.restart", f"tasks.{task}.data.restart"}:
        say(f"{about}The training data has not changed, so data.restart is unused.")
    return saved.position


def _resume(config: Config, command: Command, checkpoint: Path) -> Start:
    """Open `checkpoint`, and refuse it if it belongs to another command, seed or model."""
    tokenizer = _corrected_tokenizer(config.model, checkpoint)
    as_saved = config.model.model_copy(update={"tokenizer": tokenizer, "hf_overrides": {}})
    model = open_checkpoint(as_saved, checkpoint)
    progress = Progress.read(checkpoint)
    changes = _changes(_read_saved(checkpoint / RUN_CONFIG), config)
    # An earlier release wrote a secret in model.hf_overrides to config.json. Do not pass it on.
    overrides = changes.get("model.hf_overrides", ({}, {}))[0]
    if hidden := {key: value for key, value in overrides.items() if REDACTED in str(value)}:
        model = replace(model, config=as_saved.model_copy(update={"hf_overrides": hidden}))

    differences = []
    if progress.command != command:
        differences.append(f"the command `{progress.command}`, not `{command}`")
    if progress.seed != config.run.seed:
        differences.append(f"run.seed={progress.seed}, not {config.run.seed}")
    if any(key.startswith("model.") for key in changes):
        differences += _differences(model, find_model(config.model))
    differences += _lora_differences(model.lora, LoraRecord.new(model.architecture, config))
    if differences:
        raise another_run_error(config, differences)
    return Start(model, progress, checkpoint, changes)


def _corrected_tokenizer(model: ModelConfig, checkpoint: Path) -> str | None:
    """Return `model.tokenizer` if it is a sound copy of a saved tokenizer that loses spaces.

    Earlier releases saved such a tokenizer for the models that transformers corrects by name.
    """
    if model.tokenizer is None:
        return None
    verify(checkpoint)
    saved = read_tokenizer(str(checkpoint))
    if not saved.loses_spaces or saved.fingerprint != load_tokenizer(model.tokenizer).fingerprint:
        return None
    say(f"The checkpoint's tokenizer loses spaces, so the run goes on with {model.tokenizer}'s.")
    return model.tokenizer


def _differences(saved: ModelSource, given: ModelSource) -> list[str]:
    """List how the checkpoint's architecture and tokenizer differ from the configured model's."""
    differences = saved.architecture.differences(given.architecture)
    if given.has_tokenizer and saved.tokenizer.fingerprint != given.tokenizer.fingerprint:
        name = given.config.tokenizer or given.config.path or "bytes"
        differences.append(f"another tokenizer or chat template than that of {name}")
    return differences


def _lora_differences(saved: LoraRecord | None, given: LoraRecord | None) -> list[str]:
    """Describe how the saved run's adapters differ from those that the config asks for."""
    old, new = (record.rank if record else 0 for record in (saved, given))
    if old != new:
        return [f"lora.rank={old}, not {new}"]
    if saved is None or given is None:
        return []
    differences = []
    if saved.alpha != given.alpha:
        differences.append(f"lora.alpha={saved.alpha:g}, not {given.alpha:g}")
    if changed := sorted(set(saved.targets) ^ set(given.targets)):
        has = "an" if changed[0] in saved.targets else "no"
        differences.append(
            f"other lora.targets or learner.freeze: it has {has} adapter on {changed[0]}"
        )
    return differences


def _read_saved(path: Path) -> dict[str, dict[str, Any]]:
    """Read a config that a run saved. One from an earlier release may hold secrets."""
    return redact(parse_yaml(path.read_bytes(), str(path), check_escapes=False)) or {}


def _reward_function(values: dict[str, Any], task: str) -> Any:
    """Return the `reward.function` of `task` in a dumped config, or the top-level one."""
    own = values.get("tasks", {}).get(task, {})
    return (values.get("reward", {}) | own.get("reward", {})).get("function")


def _has_key(values: Any, key: str) -> bool:
    """Tell whether nested dicts have the dotted `key`. Their own keys may hold dots too."""
    return isinstance(values, dict) and any(
        key == name or (key.startswith(f"{name}.") and _has_key(inner, key[len(name) + 1 :]))
        for name, inner in values.items()
    )


def _changes(saved: dict[str, dict[str, Any]], config: Config) -> Changes:
    """Return (saved, current) for each changed key. A key that was not saved is no change."""
    if "reference" not in saved and saved.get("algorithm", {}).get("kl_coef"):
        # In earlier releases the reference had the policy's precision.
        saved = saved | {"reference": {"recipe": saved["precision"]["recipe"]}}
    given = redact(config.model_dump(mode="json"))
    # A task has only the keys that it sets, so one that comes or goes is a change there.
    before, now = _task_keys(saved.get("tasks", {})), _task_keys(given.pop("tasks"))
    pairs = {key: (before.get(key), now.get(key)) for key in before | now}
    for section, values in given.items():
        old = saved.get(section, {})
        pairs |= {f"{section}.{key}": (old.get(key, new), new) for key, new in values.items()}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def _task_keys(tasks: dict[str, dict[str, Any]]) -> dict[str, Any]:
    keys = {f"tasks.{name}.weight": task["weight"] for name, task in tasks.items()}
    for (name, task), section in product(tasks.items(), TASK_KEYS):
        keys |= {f"tasks.{name}.{section}.{key}": value for key, value in task[section].items()}
    return keys
