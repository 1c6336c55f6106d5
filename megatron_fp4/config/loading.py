"""Builds a `Config` from a YAML file and `section.key=value` overrides, and writes it back."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from megatron_fp4.config.foreign_keys import foreign_key_advice
from megatron_fp4.config.saved import EXPORT_PRECISION, RUN_CONFIG, newest_config, owning_run
from megatron_fp4.config.schema import Config
from megatron_fp4.config.tasks import TASK_KEYS, split_task_key
from megatron_fp4.config.yaml_io import (
    MAX_DEPTH,
    InvalidYAML,
    Setting,
    dump_yaml,
    is_untyped,
    parse_yaml,
    read_settings,
)
from megatron_fp4.errors import UserError
from megatron_fp4.redaction import redact, remember_secrets
from megatron_fp4.terminal import say

__all__ = ["EXPORT_PRECISION", "RUN_CONFIG", "config_keys", "dump_config", "load_config"]

_MAX_ERRORS_SHOWN = 10
# A name that is at least this similar to a real one, by difflib's measure, is taken for a typo.
_TYPO_RATIO = 0.75


def load_config(path: str | Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """Return the defaults, updated by the YAML file at `path` and then by each override in turn.

    An override is written `section.key=value`. An unknown key or a bad value raises `UserError`,
    which names the file and line that set it.
    """
    settings = _read_file(Path(path).expanduser()) if path else []
    settings += map(_read_override, overrides, ["", *overrides])
    values = _nest(settings)
    remember_secrets(values)
    _inherit_precision(values)
    try:
        return Config.model_validate(values).with_eval_limit()
    except ValidationError as error:
        places = {setting.key: setting.where for setting in settings}
        problems = error.errors()[:_MAX_ERRORS_SHOWN]
        raise UserError(" ".join(_explain(problem, places) for problem in problems)) from None


def dump_config(config: Config, *sections: str) -> str:
    """Return the named sections as YAML, or all of them if none is named, with secrets redacted.

    `eval.max_new_tokens` is left out unless the user set it, so that it keeps following
    `rollout.max_new_tokens` when the file is loaded again. So is a `run.steps` that sets no limit.
    """
    inherited = {"eval": {"max_new_tokens"} - config.eval.model_fields_set}
    inherited["run"] = set() if config.run.has_step_limit else {"steps"}
    values = config.model_dump(mode="json", include=set(sections) or None, exclude=inherited)
    return dump_yaml(redact(values))


def config_keys() -> Iterator[str]:
    """Yield the name of every key, as `section.key`. A task repeats some of them."""
    for section, field in Config.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from (f"{section}.{key}" for key in type(field.default).model_fields)


def _read_file(path: Path) -> list[Setting]:
    """Read a config file. One that a run saved gets that run's present folder as its `run.dir`.

    That way a run that was copied or moved resumes where it now is, and not at its old path.
    """
    run_dir = owning_run(path)
    if run_dir is None:
        return read_settings(path)
    settings = read_settings(path, check_escapes=False)
    written = {setting.key: setting.value for setting in settings}
    if Path(str(written.get("run.dir"))).resolve() != run_dir.resolve():
        settings.append(Setting("run.dir", run_dir))
        say(f"{path} belongs to the run in {run_dir}, so the run.dir written in it is not used.")
    # Version 0.1 wrote eval.max_new_tokens even where it only followed the rollout's limit.
    # Its configs are recognised by their lack of data.restart.
    limits = {written.get(f"{section}.max_new_tokens") for section in ("eval", "rollout")}
    if "data.restart" not in written and len(limits) == 1:
        return [setting for setting in settings if setting.key != "eval.max_new_tokens"]
    return settings


def _read_override(override: str, previous: str) -> Setting:
    """Parse `key=value`. Only lists, maps, null and free-form values are read as YAML.

    Any other value stays text for the key's type to read, so a prompt may hold `:` or `#`.
    """
    key, equals, text = override.partition("=")
    if key.startswith("--"):
        raise UserError(f"There is no option {key}. {_suggest(key)}")
    if not equals:
        # The shell may have split this off a free-form value, so it could be a secret.
        last_key = previous.partition("=")[0]
        is_tail = is_untyped(last_key) or "{" in previous
        shown = f"the argument after {last_key}" if is_tail else repr(redact(override))
        raise UserError(
            f"Cannot read {shown}. Write an override as section.key=value, in quotes if it has "
            "a space."
        )
    if not (is_untyped(key) or text == "null" or text.startswith(("[", "{"))):
        return Setting(key, text)
    try:
        return Setting(key, parse_yaml(text, key))
    except InvalidYAML:
        # A list of patterns such as [*.router.*] is not YAML, but its meaning is clear.
        is_list = text.startswith("[") and text.endswith("]")
        return Setting(key, [item.strip() for item in text[1:-1].split(",")] if is_list else text)


def _nest(settings: list[Setting]) -> dict[str, Any]:
    """Turn dotted keys into nested dicts. A later setting replaces an earlier one."""
    values: dict[str, Any] = {}
    for setting in settings:
        *parents, last = setting.key.split(".")
        if len(parents) > MAX_DEPTH:
            raise UserError(f"The key {setting.key[:80]}... has more than {MAX_DEPTH} parts.")
        inner = values
        for parent in parents:
            if not isinstance(inner.get(parent), dict):
                inner[parent] = {}
            inner = inner[parent]
        inner[last] = setting.value
    return values


def _inherit_precision(values: dict[str, Any]) -> None:
    """If `model.path` is a run or an export, default `precision.*` to what it was trained with."""
    model = values.get("model")
    precision = values.get("precision", {})
    if isinstance(model, dict) and model.get("path") and isinstance(precision, dict):
        folder = Path(str(model["path"])).expanduser()
        for saved in (newest_config(folder), folder / EXPORT_PRECISION):
            if saved.is_file():
                inherited = _nest(read_settings(saved, check_escapes=False)).get("precision", {})
                if precision.get("recipe") == "bf16":
                    inherited.pop("backward", None)  # This key only applies to 4-bit experts.
                values["precision"] = precision = inherited | precision


def _explain(error: Mapping[str, Any], places: Mapping[str, str]) -> str:
    """Describe a validation error, prefixed by the file and line that set its key, if any."""
    location = error["loc"][: 4 if error["loc"][:1] == ("tasks",) else 2]
    where = places.get(".".join(map(str, location)))
    return f"{where}: {_describe(error)}" if where else _describe(error)


def _describe(error: Mapping[str, Any]) -> str:
    """Reword one of pydantic's errors."""
    key, value = ".".join(map(str, error["loc"])), error["input"]
    if error["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            inner, value = next(iter(value.items()))
            key += f".{inner}"
        return f"There is no key {redact(key)}. {_suggest(key)}"
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "dict_type":  # What was meant as a free-form map could hold a secret.
        return f"{key} must be a map, such as {{name: value}}."
    return f"{key}={redact(value)!r}: {message}." if key else f"{message}."


def _suggest(key: str) -> str:
    """Advise on an unknown key: one of verl's or slime's, one in the wrong section, or a typo."""
    task, key = split_task_key(key)
    if task and key in config_keys():
        return f"{key} cannot differ between tasks. Set it for all of them."
    if task and key.partition(".")[0] not in TASK_KEYS:
        return f"A task has a weight, and the sections {', '.join(TASK_KEYS)}."
    if advice := foreign_key_advice(key):
        return advice
    section, _, name = key.lstrip("-").replace("-", "_").rpartition(".")
    known = {full: full.partition(".") for full in config_keys()}
    close = [full for full, (_, _, own) in known.items() if own == name]
    # Between whole keys, the section alone would make any two of its keys look alike.
    siblings = {own: full for full, (home, _, own) in known.items() if section in (home, "")}
    close = close or [siblings[own] for own in get_close_matches(name, siblings, 1, _TYPO_RATIO)]
    if close:
        return f"Did you mean {' or '.join(close)}?"
    return "It is not supported. docs/configuration.md lists the keys."
