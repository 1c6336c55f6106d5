"""Identify a model by its files, and find the base that a LoRA checkpoint was trained on."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.parallel import world
from megatron_fp4.parallel.agreement import failing_together
from megatron_fp4.weights.checkpoint.folder import MANIFEST, REFERENCE
from megatron_fp4.weights.hf.configs import MODEL_CONFIG
from megatron_fp4.weights.random import RandomWeights
from megatron_fp4.weights.source import ModelSource, find_model


def model_digest(model: ModelSource) -> str | None:
    """Hash a model's config and weights, or return None if they are random.

    The ranks divide the files between them, so all must call this. A checkpoint's manifest stands
    for its files.
    """
    if model.folder is None:
        return None
    with failing_together():
        if model.is_checkpoint:
            files = [model.folder / MANIFEST]
        else:
            folder = model.weights_folder()
            shards = list(folder.glob("model*.safetensors")) or folder.glob("*.safetensors")
            files = [model.folder / MODEL_CONFIG, *sorted(shards)]
        indices = range(world.rank(), len(files), world.size())
        with ThreadPoolExecutor() as threads:
            own = dict(zip(indices, threads.map(_sha256, (files[i] for i in indices)), strict=True))
    return hashlib.sha256(b"".join(world.merge(own))).hexdigest()


def random_digest(model: ModelSource, seed: int) -> str:
    """Hash the embedding of a random model. Another kind of device draws other weights."""
    values = RandomWeights(model.config, seed).read(model.architecture.embedding, slice(None))
    return hashlib.sha256(values.cpu().view(torch.uint8).numpy()).hexdigest()


def find_base(checkpoint: ModelSource, config: Config, origin: str | None = None) -> ModelSource:
    """Return the base of a LoRA `checkpoint`, once its digest matches. All ranks must call this.

    `origin` is one more place to look: where a resumed run has found its starting model.
    """
    record = checkpoint.lora
    assert record is not None
    assert checkpoint.folder is not None
    if record.base.path is None:
        base = find_model(record.base)
        if set(world.gather(random_digest(base, record.seed))) != {record.base_digest}:
            raise UserError(
                f"{checkpoint.folder} holds LoRA adapters for a random base model, whose weights "
                "this device draws differently. Use the kind of device that trained it."
            )
        return base
    # A run that keeps a copy of its base takes it along when it is moved.
    beside = checkpoint.folder.resolve().parent.parent / REFERENCE
    places = [config.lora.base, str(beside) if beside.is_dir() else None, record.base.path, origin]
    problems = []
    for path in dict.fromkeys(filter(None, places)):
        try:
            base = find_model(record.base.model_copy(update={"path": path}))
            if model_digest(base) == record.base_digest:
                return base
            problems.append(f"{path} holds other weights or another {MODEL_CONFIG}")
        except UserError as error:
            cause = str(error).replace("model.path=", "").partition(". ")[0].removesuffix(".")
            problems.append(f"{path} cannot be read ({cause})")
    raise UserError(
        f"{checkpoint.folder} holds LoRA adapters for the base model {record.base.path}, but "
        f"{', and '.join(problems)}. Put the original back, or set lora.base to where it now is."
    )


def _sha256(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise UserError(f"Cannot read {path}, a file of the model: {error.strerror}.") from error
