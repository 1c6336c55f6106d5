"""Find what `model.path` names, and read its shape and tokenizer. This needs no torch."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megatron_fp4.config import ModelConfig
from megatron_fp4.data import Tokenizer, load_tokenizer
from megatron_fp4.errors import UserError
from megatron_fp4.layers.architecture import Architecture
from megatron_fp4.models.families import HFConfig, architecture_of, random_model_config

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model")


@dataclass(frozen=True)
class ModelSource:
    """`folder` holds config.json, and is None for a random model."""

    config: ModelConfig
    folder: Path | None

    @cached_property
    def hf_config(self) -> HFConfig:
        if self.folder is None:
            vocab_size = self.config.vocab_size or self.tokenizer.vocab_size
            return random_model_config(self.config, vocab_size)
        return _read_json(self.folder / "config.json")

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.hf_config)

    @cached_property
    def has_tokenizer(self) -> bool:
        """A folder with weights alone still serves prompts that are given as ids."""
        if self.config.tokenizer or self.folder is None:
            return True
        return any((self.folder / name).exists() for name in _TOKENIZER_FILES)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        own = str(self.folder) if self.folder and self.has_tokenizer else "bytes"
        return load_tokenizer(self.config.tokenizer or own)

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """The ids that end a response. No other generation setting of the model is inherited."""
        ids = list(self.tokenizer.eos_ids) if self.has_tokenizer else []
        if self.folder is not None:
            generation = self.folder / "generation_config.json"
            for settings in (self.hf_config, _read_json(generation) if generation.exists() else {}):
                listed = settings.get("eos_token_id")
                ids += listed if isinstance(listed, list) else [listed]
        size = self.architecture.vocab_size
        return tuple(dict.fromkeys(id_ for id_ in ids if id_ is not None and 0 <= id_ < size))

    def weights_folder(self) -> Path:
        """Where the safetensors are. For a hub name this downloads them."""
        assert self.config.path is not None
        assert self.folder is not None
        if Path(self.config.path).expanduser().is_dir():
            return self.folder
        return _download(self.config.path, ["model*.safetensors"])


def find_model(config: ModelConfig) -> ModelSource:
    if config.path is None:
        return ModelSource(config, None)
    folder = Path(config.path).expanduser()
    if not folder.is_dir():
        if config.path.startswith((".", "/", "~")) or config.path.count("/") != 1:
            raise UserError(
                f"model.path={config.path} is not a folder. "
                "Give a Hugging Face folder, a run.dir or a hub name such as owner/model."
            )
        folder = _download(config.path, ["*.json", "*.txt", "*.jinja", "tokenizer.model"])
    return ModelSource(config, folder)


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub client raises its own, httpx's and the system's errors.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"model.path={name} is not a folder, and the hub did not serve it ({cause}). "
            "Check the name, or download the model and give its folder."
        ) from error


def _read_json(path: Path) -> HFConfig:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path} ({error}). Set model.path to a Hugging Face model or a run.dir."
        ) from error
