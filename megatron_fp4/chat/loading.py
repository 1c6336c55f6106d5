"""Finds a tokenizer's files, and loads them as transformers does."""

import json
from pathlib import Path
from typing import Any

from megatron_fp4.chat.builtin_tokenizers import BUILTIN_TOKENIZERS
from megatron_fp4.chat.tokenizer import GENERATION_CONFIG, Tokenizer
from megatron_fp4.errors import UserError
from megatron_fp4.parallel.downloads import SMALL_FILES, download_model

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_FIX = "Set model.tokenizer to bytes, digits, a hub name or a folder that holds a tokenizer."


def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer by its built-in name, its folder or its model's name on the hub."""
    tokenizer = read_tokenizer(name)
    if tokenizer.loses_spaces:
        raise UserError(
            f"The tokenizer {name} loses the spaces between words. Its tokenizer_class probably "
            "does not fit its tokenizer.json. Set model.tokenizer to the hub name of the original "
            "model, which transformers corrects. In the original's own folder, you may instead set "
            "tokenizer_class in tokenizer_config.json to TokenizersBackend."
        )
    return tokenizer


def read_tokenizer(name: str) -> Tokenizer:
    """Do what `load_tokenizer` does, but accept a tokenizer that loses spaces."""
    if name in BUILTIN_TOKENIZERS:
        return Tokenizer(BUILTIN_TOKENIZERS[name]())
    folder = Path(name).expanduser()
    hub_name = _cached_model_name(folder) if folder.is_dir() else name
    if not folder.is_dir():
        folder = download_model("model.tokenizer", name, SMALL_FILES)
    elif not any((folder / file).is_file() for file in _VOCABULARY_FILES):
        raise UserError(f"{folder} has no tokenizer files. {_FIX}")
    try:
        backend = _load_backend(folder, hub_name)
        generation_config = _read_json(folder / GENERATION_CONFIG)
    except Exception as error:  # A damaged file can raise any type, even a bare Exception.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load the tokenizer {name} ({cause}). {_FIX}") from error
    # Given only a config.json, AutoTokenizer builds a tokenizer of nothing but special tokens.
    if set(backend.get_vocab()) <= set(backend.all_special_tokens):
        raise UserError(f"{name} has no tokenizer files. {_FIX}")
    return Tokenizer(backend, generation_config)


def _load_backend(folder: Path, hub_name: str | None) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

    # A checkpoint or an export names this class when its tokenizer.json is to be used as it is.
    # AutoTokenizer would overrule that for some architectures, such as Qwen2.
    saved_class = _read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    if hub_name is None and saved_class == TokenizersBackend.__name__:
        return TokenizersBackend.from_pretrained(folder)
    config = None
    if hub_name and (folder / "config.json").exists():
        # AutoTokenizer corrects the tokenizers of some hub models, which it knows by this name.
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except ValueError:  # Only the model's own code knows its architecture.
            config = PreTrainedConfig.from_pretrained(folder)
        config.name_or_path = hub_name
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _cached_model_name(folder: Path) -> str | None:
    """Return `owner/name` for a folder of the hub's cache, `models--owner--name/snapshots/ID`."""
    kind, *name = folder.parent.parent.name.split("--")
    return "/".join(name) if kind == "models" and folder.parent.name == "snapshots" else None


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
