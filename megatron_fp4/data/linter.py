"""Names what a data set holds, or its settings ask for, that looks used and is not."""

import re
from collections.abc import Iterator

from megatron_fp4.config.data import DataConfig
from megatron_fp4.data.formats.text import Row
from megatron_fp4.data.layout import ANSWER_KEYS, PROMPT_KEYS, AgentData, Example, Layout, fold
from megatron_fp4.data.sources import Table
from megatron_fp4.data.tokenizer import Tokenizer
from megatron_fp4.data.values import MASK_FIELDS, Message, is_empty
from megatron_fp4.terminal import say, warn

# Columns that are usually part of the question, or of how it is asked.
_PROMPT_PARTS = (
    *PROMPT_KEYS,
    *("options", "choices", "body", "context", "passage", "documents", "history", "starter_code"),
    *("system", "system_prompt", "enable_thinking", "tools"),
)
_ALWAYS_READ = ("role", "content", *MASK_FIELDS)
_ROLES = ["system", "user", "assistant", "tool"]
_SHOWN_NAMES = 20
# How a file was written shows in a sample, and searching the text of millions of rows is slow.
_SEARCHED_FIRST_ROWS = 1_000
_SEARCHED_EVERY = 101
# What JSON makes of \boxed, \frac, \times and \text with a single backslash.
_MANGLED_LATEX = re.compile(r"\x08oxed|\x08egin|\frac|\times\b|\text\{|\theta\b")


class Remarks:
    """Gathers its remarks over the rows of a set, and makes each once."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._unused: dict[str, Layout] = {}
        self._template_inputs: set[str] = set()
        self._roles: set[str] = set()
        self._has_gold = False
        self._has_other_gold = False
        self._has_ids_beside_text = False
        self._bypasses_template = False
        self._is_templated = False
        self._mangled: str | None = None

    def note(self, row: Row, layout: Layout, example: Example, table: Table, number: int) -> None:
        """Take one row into account, which has `number` in `table`."""
        for column in layout.unused:
            if column in self._unused or is_empty(row[column]):
                continue
            if not (fold(column) == "tools" and "tools" in example.template_args):
                self._unused[column] = layout
        if example.template_args:
            self._template_inputs.update(example.template_args)
        if example.ground_truth is not None or not table.config.answer_key:
            self._has_gold = True
        if isinstance(example.prompt, list):
            self._note_conversation(example.prompt, example.reply, layout)
        elif isinstance(example.prompt, tuple):
            self._bypasses_template = True
            self._has_ids_beside_text |= layout.has_text_prompt(row)
        elif self._config.raw_prompts:
            self._bypasses_template = True
        if number <= _SEARCHED_FIRST_ROWS or number % _SEARCHED_EVERY == 0:
            self._search_text(example, table.where(number))

    def make(self, name: str) -> None:
        """Print the remarks on the set called `name`."""
        if self._unused:
            self._name_unused_columns(name)
        for warning in self._warnings():
            warn(f"{name}: {warning}")
        if self._has_other_gold:
            say(
                f"{name}: an assistant message at a prompt's end is taken off it. "
                "If it is a prefill, set data.continue_final_message=true."
            )

    def _note_conversation(
        self, messages: list[Message], reply: Message | None, layout: Layout
    ) -> None:
        for message in messages:
            self._roles.add(message["role"])
            if len(message) > 2:
                self._template_inputs.update(message)
        if reply:
            self._template_inputs.update(reply)
            self._has_other_gold |= bool(layout.answer_key)

    def _search_text(self, example: Example, where: str) -> None:
        text = example.prompt[-1]["content"] if isinstance(example.prompt, list) else example.prompt
        is_raw = self._config.raw_prompts and isinstance(example.prompt, str)
        if isinstance(text, str) and not is_raw:
            self._is_templated |= self._tokenizer.looks_templated(text)
        for value in (text, example.ground_truth):
            if isinstance(value, str) and (found := _MANGLED_LATEX.search(value)):
                self._mangled = self._mangled or f"{where} holds {found[0]!r}"

    def _warnings(self) -> Iterator[str]:
        config, tokenizer = self._config, self._tokenizer
        if not self._has_gold:
            yield f"no row has a gold answer under data.answer_key={config.answer_key}."
        if self._has_ids_beside_text:
            yield "prompt_ids are used, and not the text beside them. data.prompt_key chooses that."
        inputs = sorted(map(str, self._template_inputs.difference(_ALWAYS_READ)))
        if unread := [field for field in inputs if not tokenizer.template_reads(field)]:
            yield f"no chat template of this tokenizer reads the rows' {_listed(unread)}."
        own = ("tools",) if isinstance(config, AgentData) else ()  # The agent speaks of those.
        arguments = [key for key in config.chat_template_args if key not in own]
        if unread := [key for key in arguments if not tokenizer.template_reads(key)]:
            yield f"no chat template reads these data.chat_template_args: {_listed(unread)}."
        roles = sorted(self._roles | ({"system"} if config.system_prompt else set()))
        if dropped := [role for role in roles if tokenizer.template_drops(role)]:
            yield f"the chat template leaves out messages with the role {_listed(dropped)}."
        elif odd := [r for r in roles if r not in _ROLES and not tokenizer.template_reads(r)]:
            yield f"the role {_listed(odd)} is used as typed. The usual are {_listed(_ROLES)}."
        if self._bypasses_template and config.system_prompt:
            yield "data.system_prompt is unused for raw prompts and for prompt_ids."
        if self._is_templated:
            yield (
                "some prompts look templated already, and will be templated again. "
                "Set data.raw_prompts=true to use text prompts as they are."
            )
        if self._mangled:
            yield f"{self._mangled}, which was LaTeX. In JSON, double each backslash."

    def _name_unused_columns(self, name: str) -> None:
        doubtful: tuple[str, ...] = () if self._config.prompt_key else _PROMPT_PARTS
        doubtful += () if self._config.answer_key else ANSWER_KEYS
        columns = sorted(self._unused, key=lambda column: fold(column) not in doubtful)
        layout = self._unused[columns[0]]
        keys = {"prompt": layout.prompt_key, "gold answer": layout.answer_key}
        used = [f"the {field} is {'.'.join(key)!r}" for field, key in keys.items() if key]
        remark = (
            f"{name}: {'; '.join([*used, f'not in the prompt or the gold: {_listed(columns)}'])}."
        )
        if fold(columns[0]) in doubtful:
            warn(f"{remark} Join columns in the file, or set data.prompt_key or data.answer_key.")
        else:
            say(remark)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES:,} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(map(repr, names[:_SHOWN_NAMES])) + more
