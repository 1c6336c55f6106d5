"""The `bytes` and `digits` tokenizers, for randomly initialised models.

Both are ordinary transformers tokenizers, so a checkpoint or an export saves them like any other.
"""

from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_DIGITS = "0123456789+="
_EOS = "<|endoftext|>"


def _byte_tokenizer() -> Any:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _with_eos(backend)


def _digit_tokenizer() -> Any:
    # "<unk>" is not in the vocabulary, so WordLevel raises on an unknown character. BPE would
    # drop the character silently.
    backend = Tokenizer(models.WordLevel({char: id_ for id_, char in enumerate(_DIGITS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    return _with_eos(backend)


def _with_eos(backend: Tokenizer) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_EOS, pad_token=_EOS)


BUILTIN_TOKENIZERS: dict[str, Callable[[], Any]] = {
    "bytes": _byte_tokenizer,
    "digits": _digit_tokenizer,
}
