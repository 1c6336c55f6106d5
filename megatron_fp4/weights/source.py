"""Resolve `model.path`, and read the model's config and tokenizer. This imports no torch."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megatron_fp4.chat import Tokenizer, load_tokenizer
from megatron_fp4.config.loading import EXPORT_PRECISION, RUN_CONFIG, load_config
from megatron_fp4.config.model import ModelConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.hf_config import HFConfig, text_model, with_text_keys
from megatron_fp4.families.registry import architecture_of, random_model_config
from megatron_fp4.parallel.downloads import SMALL_FILES, WEIGHT_FILES, download_model, is_hub_name
from megatron_fp4.weights.checkpoint.folder import is_checkpoint, list_checkpoints, verify
from megatron_fp4.weights.checkpoint.lora import LoraRecord
from megatron_fp4.weights.hf.configs import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    QUANTIZATION_CONFIG,
    read_json,
    write_json,
)
from megatron_fp4.weights.hf.quantization import check_quantization

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model")


@dataclass(frozen=True)
class ModelSource:
    """The origin of a model. `folder` holds its config.json, and is None for a random model."""

    config: ModelConfig
    folder: Path | None

    @cached_property
    def is_checkpoint(self) -> bool:
        return self.folder is not None and is_checkpoint(self.folder)

    @cached_property
    def lora(self) -> LoraRecord | None:
        """What a LoRA run's checkpoint says of its adapters. Any other model has None."""
        return LoraRecord.read(self.folder) if self.folder and self.is_checkpoint else None

    @cached_property
    def hf_config(self) -> HFConfig:
        if self.folder is None:
            vocab_size = self.config.vocab_size or self.tokenizer.vocab_size
            hf = random_model_config(self.config, vocab_size)
        else:
            hf = read_json(self.folder / MODEL_CONFIG)
        return with_text_keys(hf, self.config.hf_overrides)

    @cached_property
    def architecture(self) -> Architecture:
        architecture = architecture_of(self.hf_config)
        if not self.is_checkpoint:  # A checkpoint keeps the config.json of its run's first model.
            check_quantization(architecture, self.hf_config, self._read(QUANTIZATION_CONFIG))
        return architecture

    @cached_property
    def has_tokenizer(self) -> bool:
        """Whether there is a tokenizer. Without one, prompts must be given as token ids."""
        if self.config.tokenizer or self.folder is None:
            return True
        return any((self.folder / name).exists() for name in _TOKENIZER_FILES)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        own = str(self.folder) if self.folder and self.has_tokenizer else "bytes"
        return load_tokenizer(self.config.tokenizer or own)

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """The token ids that end a response. No other generation setting is inherited."""
        ids: list[int | None] = list(self.tokenizer.eos_ids) if self.has_tokenizer else []
        if self.folder is not None:
            for settings in (self.hf_config, text_model(self.hf_config), self._generation_config):
                listed = settings.get("eos_token_id")
                ids += listed if isinstance(listed, list) else [listed]
        size = self.architecture.vocab_size
        return tuple(dict.fromkeys(id_ for id_ in ids if id_ is not None and 0 <= id_ < size))

    @cached_property
    def _generation_config(self) -> HFConfig:
        return self._read(GENERATION_CONFIG)

    def _read(self, name: str) -> HFConfig:
        """Return the contents of an optional JSON file of the model."""
        if self.folder is None or not (self.folder / name).exists():
            return {}
        return read_json(self.folder / name)

    def describe_in(self, folder: Path) -> None:
        """Write the model's config, generation config and tokenizer into `folder`."""
        generation = self._generation_config
        if self.config.tokenizer and self.eos_ids:
            generation = generation | {"eos_token_id": list(self.eos_ids)}
        for name, settings in ((MODEL_CONFIG, self.hf_config), (GENERATION_CONFIG, generation)):
            if settings:
                write_json(folder / name, settings)
        if self.has_tokenizer:
            self.tokenizer.save(folder)

    def weights_folder(self) -> Path:
        """Return the folder with the safetensors files, and download them for a hub model."""
        assert self.config.path is not None
        assert self.folder is not None
        if Path(self.config.path).expanduser().is_dir():
            return self.folder
        return download_model("model.path", self.config.path, [WEIGHT_FILES])


def find_model(config: ModelConfig) -> ModelSource:
    """Resolve `model.path`. For a hub model, this downloads everything but the weights."""
    if config.path is None:
        return ModelSource(config, None)
    folder = Path(config.path).expanduser()
    if not folder.is_dir():
        if not is_hub_name(config.path):
            raise UserError(
                f"model.path={config.path} is not a folder. "
                "Give a Hugging Face folder, a run.dir or a hub name such as owner/model."
            )
        folder = download_model("model.path", config.path, [*SMALL_FILES, EXPORT_PRECISION])
    elif checkpoints := list_checkpoints(folder):
        return open_checkpoint(config, checkpoints[-1])
    elif is_checkpoint(folder):
        return open_checkpoint(config, folder)
    elif (folder / RUN_CONFIG).exists() and not (folder / MODEL_CONFIG).exists():
        raise UserError(
            f"model.path={config.path} is a run with no checkpoint. "
            "Wait for its first save, or give the model that it started from."
        )
    return ModelSource(config, folder)


def open_checkpoint(config: ModelConfig, folder: Path) -> ModelSource:
    """Check the checkpoint in `folder` against its manifest, and return it as a model source."""
    verify(folder)
    return ModelSource(config, folder)


def with_hub_precision(config: Config, *, resumes: bool = False) -> Config:
    """If `model.path` names an export on the hub, default `precision.*` to its precision.yaml.

    `load_config` does this for a folder, but downloads nothing. If the command `resumes` the run in
    `run.dir`, the defaults come from that run's checkpoint, so that the hub is not needed.
    """
    if config.model.path is None or not is_hub_name(config.model.path):
        return config
    is_resumed = resumes and list_checkpoints(config.run.dir)
    folder = config.run.dir if is_resumed else find_model(config.model).folder
    given = config.precision.model_dump(exclude_unset=True)
    overrides = [f"precision.{key}={value}" for key, value in given.items()]
    precision = load_config(None, [f"model.path={folder}", *overrides]).precision
    return config.model_copy(update={"precision": precision})
