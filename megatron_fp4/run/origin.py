"""Identifies a run's starting model and its reference, so that a resume never takes others."""

from dataclasses import replace
from pathlib import Path

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.plan.reference import about_reference
from megatron_fp4.run.folder import has_reference
from megatron_fp4.run.resume import Start, another_run_error, pinned
from megatron_fp4.weights.checkpoint.folder import REFERENCE
from megatron_fp4.weights.checkpoint.lora import LoraRecord
from megatron_fp4.weights.hf.configs import MODEL_CONFIG
from megatron_fp4.weights.identity import find_base, model_digest, random_digest
from megatron_fp4.weights.reference import find_reference
from megatron_fp4.weights.source import ModelSource, find_model, open_checkpoint


def find_origin(
    config: Config, start: Start, *, needs_reference: bool
) -> tuple[Start, ModelSource]:
    """Return `start` with its origin on record, and that origin. Every rank must call this.

    A resumed run that needs no reference gets its checkpoint instead, so the original may be gone.
    The origin of a LoRA run is the base of its adapters, which it always needs.
    """
    if start.checkpoint is None:
        return _with_progress(start, origin_digest=model_digest(start.model)), start.model
    if "model.path" in start.changes:
        start = _follow_moved_origin(config, start)
    if start.model.lora is not None:
        return start, find_base(start.model, config, start.progress.origin.path)
    if not needs_reference:
        return start, start.model
    if has_reference(config.run.dir):
        return start, open_checkpoint(start.model.config, config.run.dir / REFERENCE)
    try:
        origin = find_model(start.progress.origin)
        digest = model_digest(origin)
    except UserError as error:
        raise _lost_reference(start, "cannot be read any more") from error
    if start.progress.origin_digest not in (None, digest):  # Earlier releases recorded none.
        raise _lost_reference(start, f"now holds other weights or another {MODEL_CONFIG}")
    return _with_progress(start, origin_digest=digest), origin


def lora_record(config: Config, start: Start, origin: ModelSource) -> LoraRecord | None:
    """Return what the run's checkpoints say of its adapters, given the result of `find_origin`."""
    record = start.model.lora if start.checkpoint else LoraRecord.new(origin.architecture, config)
    if record is None:
        return None
    digest = (
        record.base_digest or start.progress.origin_digest or random_digest(origin, record.seed)
    )
    return record.model_copy(update={"base": pinned(origin), "base_digest": digest})


def find_other_reference(config: Config, start: Start) -> ModelSource | None:
    """Find the model of `reference.path`, if that is set, without reading a weight of it.

    A resumed run stays with the checkpoint or the folder that the same path first stood for.
    """
    is_same = "reference.path" not in start.changes
    return find_reference(config, start.model, start.progress.reference if is_same else None)


def with_reference(config: Config, start: Start, reference: ModelSource | None) -> Start:
    """Return `start` with the result of `find_other_reference` on record. All ranks call this."""
    if reference is None:
        return _with_progress(start, reference=None, reference_digest=None)
    with about_reference(config):
        digest = model_digest(reference)
    is_same = "reference.path" not in start.changes
    if is_same and start.progress.reference_digest not in (None, digest):
        raise UserError(
            f"reference.path={config.reference.path} now holds other weights or another "
            f"{MODEL_CONFIG} than when this run began to follow it. Put the original back. To "
            "follow another model from here on, give it under another path."
        )
    return _with_progress(start, reference=pinned(reference), reference_digest=digest)


def _follow_moved_origin(config: Config, start: Start) -> Start:
    """Accept a changed `model.path` only if it still names this run's model."""
    old, new = start.changes["model.path"]
    origin, given = start.progress.origin, find_model(config.model)
    if _location(new) in (_location(old), _location(origin.path)):
        return start
    if given.folder and _location(given.folder) == _location(start.checkpoint):
        return start
    if given.folder and start.progress.origin_digest == model_digest(given):
        return _with_progress(start, origin=origin.model_copy(update={"path": pinned(given).path}))
    raise another_run_error(config, [f"model.path={old or 'null'}, not {new or 'null'}"])


def _location(path: str | Path | None) -> Path | None:
    return Path(path).expanduser().resolve() if path else None


def _with_progress(start: Start, **changes: object) -> Start:
    return replace(start, progress=start.progress.model_copy(update=changes))


def _lost_reference(start: Start, problem: str) -> UserError:
    is_distill = start.progress.command == "distill"
    without = "" if is_distill else ", or set algorithm.kl_coef=0 and algorithm.distill_coef=0"
    return UserError(
        f"{'Distillation' if is_distill else 'The KL penalty'} needs the model that this run "
        f"started from, {start.progress.origin.path}, which {problem}. Put the original back, or "
        f"set model.path to a copy of it{without}."
    )
