"""A multimodal model's vision tower and processor files, which training never loads or saves."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from megatron_fp4.config.loading import RUN_CONFIG, load_config
from megatron_fp4.errors import UserError
from megatron_fp4.terminal import say, warn
from megatron_fp4.weights.checkpoint.folder import is_checkpoint
from megatron_fp4.weights.hf.files import SafetensorsFolder
from megatron_fp4.weights.source import ModelSource, find_model

# The settings of the image processor, of the video processor, and of both together.
_PROCESSOR_FILES = "*processor_config.json"


@dataclass(frozen=True)
class VisionTower:
    """The tensors and the processor files that an export copies from the original model."""

    weights: SafetensorsFolder
    names: list[str]
    processor_files: list[Path]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.weights.read(name)) for name in self.names)

    def copy_processor_to(self, folder: Path) -> None:
        for file in self.processor_files:
            shutil.copyfile(file, folder / file.name)


def find_vision_tower(source: ModelSource, moved_base: str | None) -> VisionTower | None:
    """Return the original model's vision tower, or None if the export can only be a text model.

    `moved_base` is the value of `lora.base`.
    """
    if "vision_config" not in source.hf_config:
        return None
    try:
        original = _original(source, moved_base)
        weights = SafetensorsFolder(original.weights_folder())
        names = [n for n in weights.files if n.startswith(source.architecture.vision_prefixes)]
        if not names:
            raise UserError(f"{original.config.path} has no vision tensors.")
    except UserError as error:
        warn(f"The vision tower was not found, so the export is the text model alone. {error}")
        return None
    say(f"Copying the vision tower from {original.config.path}")
    assert original.folder is not None
    if not (processor_files := sorted(original.folder.glob(_PROCESSOR_FILES))):
        warn(
            f"{original.config.path} has no preprocessor_config.json, which a server needs. "
            f"Copy the published model's {_PROCESSOR_FILES} into the export."
        )
    return VisionTower(weights, names, processor_files)


def _original(source: ModelSource, moved_base: str | None) -> ModelSource:
    """Return the Hugging Face model that a run, or a chain of runs, started from."""
    seen = set()
    while source.folder is not None and source.is_checkpoint and source.folder not in seen:
        seen.add(source.folder)
        start = load_config(source.folder / RUN_CONFIG).model
        base = source.lora and (moved_base or source.lora.base.path)
        if base and not is_checkpoint(Path(base)):  # A run's copy of its base has no tower.
            start = start.model_copy(update={"path": base})
        source = find_model(start)
    if source.folder is None or source.is_checkpoint:
        raise UserError("The model that the run started from is not known.")
    return source
