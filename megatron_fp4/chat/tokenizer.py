"""Text to token ids and back, chat templates, and the ids that end a response."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_fp4.data.builtin_tokenizers import BUILTIN_TOKENIZERS
from megatron_fp4.data.values import Message
from megatron_fp4.errors import UserError
from megatron_fp4.parallel.downloads import SMALL_FILES, download_model

# Some templates print today's date, which would change the prompts of a resumed run.
TEMPLATE_DATE = datetime(2025, 1, 1)

# Arguments that transformers acts on itself.
_RENDERING_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template")
_GENERATION_CONFIG = "generation_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


class Tokenizer:
    """A transformers tokenizer, and its model's generation config, which may add EOS ids."""

    def __init__(self, backend: Any, generation_config: dict[str, Any] | None = None) -> None:
        self._backend = backend
        self._generation_config = generation_config
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        listed = (generation_config or {}).get("eos_token_id")
        ids = [backend.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self.eos_ids: tuple[int, ...] = tuple(dict.fromkeys(i for i in ids if i is not None))
        # Not all special tokens: some models count <think> among them, and rewards read it.
        self._silent_ids = {*self.eos_ids, backend.pad_token_id, backend.bos_token_id}

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone, with no special token added."""
        try:
            return self._backend.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise UserError(
                f"the tokenizer has no tokens for some of {text[:80]!r}. "
                "Set model.tokenizer to one that covers the data, such as bytes."
            ) from error

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without EOS, BOS, padding and ids beyond the vocabulary."""
        kept = [
            int(id_) for id_ in ids if 0 <= id_ < self.vocab_size and id_ not in self._silent_ids
        ]
        return self._backend.decode(kept, clean_up_tokenization_spaces=False)

    def encode_untemplated(self, text: str) -> list[int]:
        """The ids of a prompt that no template rendered, after a BOS if the tokenizer adds one."""
        ids = self.encode(text)
        bos = self._backend.bos_token_id
        if bos is None or not ids or ids[0] == bos:
            return ids
        return [bos, *ids] if self._backend.encode(text, verbose=False)[0] == bos else ids

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of `text` in mid-sequence, where SentencePiece puts no space before it."""
        anchor = self._backend.eos_token or ""
        return self.encode(anchor + text)[len(self.encode(anchor)) :]

    def covers(self, text: str) -> bool:
        try:
            return bool(self.encode(text))
        except UserError:
            return False

    @cached_property
    def control_tokens(self) -> list[str]:
        """The special tokens, and the other added ones that the chat template writes."""
        added = self._backend.added_tokens_decoder.values()
        source = self.template_source
        return [
            t.content for t in added if t.special or (t.content.strip() and t.content in source)
        ]

    @property
    def template_source(self) -> str:
        return str(self._backend.chat_template or "")

    @property
    def has_template(self) -> bool:
        return bool(self._backend.chat_template)

    def render(self, messages: list[Message], template_args: Mapping[str, Any]) -> str:
        """The text that asks for the next reply. With no template, blank lines join the turns."""
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        defaults = {"add_generation_prompt": True, "strftime_now": TEMPLATE_DATE.strftime}
        try:
            return self._backend.apply_chat_template(
                messages, tokenize=False, **{**defaults, **template_args}
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(
                f"the chat template failed ({error}). "
                "Check the row's roles, data.system_prompt and data.chat_template_args."
            ) from error

    def template_reads(self, name: str) -> bool:
        """Whether the chat template mentions a variable or a message's field."""
        template = self.template_source
        return name in _RENDERING_OPTIONS or bool(re.search(rf"\b{re.escape(name)}\b", template))

    def template_drops(self, role: str) -> bool:
        """Whether the chat template passes over a message of `role` without complaint."""
        mark = "a message that must show"
        messages = [{"role": role, "content": mark}, {"role": "user", "content": "?"}]
        try:
            return mark not in self.render(messages, {})
        except UserError:  # It will say so of the rows too, if it minds them.
            return False

    def looks_templated(self, text: str) -> bool:
        """Whether `text` has the template's special tokens, or ends as its prompts do."""
        tokens, ending = self._template_marks
        return any(token in text for token in tokens) or text.rstrip().endswith(ending)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary and the chat template, which saving and loading keep."""
        content = [self._backend.get_vocab(), self._backend.chat_template or None]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _template_marks(self) -> tuple[list[str], tuple[str, ...]]:
        """The special tokens of a rendered prompt, and the text with which it asks for a reply."""
        question = [{"role": "user", "content": "?"}]
        try:
            asking = self.render(question, {})
            closed = self.render(question, {"add_generation_prompt": False})
        except UserError:  # A template that needs more fails on the rows too, by file and line.
            return [], ()
        added = self._backend.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special and token.content in asking]
        ending = asking.removeprefix(closed).strip()
        return tokens, (ending,) if ending else ()

    def save(self, folder: Path) -> None:
        """Write the tokenizer, its template and, if `folder` has none, the generation config."""
        self._backend.save_pretrained(folder)
        target = folder / _GENERATION_CONFIG
        if self._generation_config and not target.exists():
            target.write_text(json.dumps(self._generation_config, indent=2) + "\n")


def load_tokenizer(name: str) -> Tokenizer:
    """A built-in tokenizer, or that of a hub model or a folder."""
    if name in BUILTIN_TOKENIZERS:
        return Tokenizer(BUILTIN_TOKENIZERS[name]())
    fix = "Set model.tokenizer to bytes, digits, a hub name or a folder that holds a tokenizer."
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = download_model("model.tokenizer", name, SMALL_FILES)
    elif not any((folder / file).is_file() for file in _VOCABULARY_FILES):
        raise UserError(f"{folder} has no tokenizer files. {fix}")

    from transformers import AutoTokenizer

    try:
        backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        generation = folder / _GENERATION_CONFIG
        generation_config = json.loads(generation.read_bytes()) if generation.exists() else None
    except Exception as error:  # A damaged file surfaces as anything from KeyError to Exception.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load the tokenizer {name} ({cause}). {fix}") from error
    # From a config.json alone, AutoTokenizer builds one that has only special tokens.
    if set(backend.get_vocab()) <= set(backend.all_special_tokens):
        raise UserError(f"{name} has no tokenizer files. {fix}")
    return Tokenizer(backend, generation_config)
