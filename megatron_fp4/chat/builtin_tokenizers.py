"""Tokenizers for random models. They are ordinary transformers ones, so they save and load."""

from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_fp4.data.tasks import ALPHABET

_EOS = "<|endoftext|>"


def _bytes() -> Any:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return _with_eos(backend)


def _digits() -> Any:
    # With no unknown token in its vocabulary WordLevel raises, where BPE would drop the character.
    backend = Tokenizer(models.WordLevel({char: id_ for id_, char in enumerate(ALPHABET)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    return _with_eos(backend)


def _with_eos(backend: Tokenizer) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_EOS, pad_token=_EOS)


BUILTIN_TOKENIZERS: dict[str, Callable[[], Any]] = {"bytes": _bytes, "digits": _digits}
