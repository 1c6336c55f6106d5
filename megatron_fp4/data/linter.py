"""Warns about columns, fields and settings that look as if they are used, but are not."""

import re
from collections.abc import Iterator

from megatron_fp4.chat import Message, Tokenizer
from megatron_fp4.config.data import DataConfig
from megatron_fp4.data.cells import MASK_FIELDS, is_empty
from megatron_fp4.data.columns import (
    ANSWER_KEYS,
    PROMPT_KEYS,
    ColumnMap,
    EpisodeDataConfig,
    ParsedRow,
    normalize_name,
)
from megatron_fp4.data.formats import Row
from megatron_fp4.data.sources import Table
from megatron_fp4.errors import UserError
from megatron_fp4.terminal import say, warn

# A column with one of these names was probably meant to reach the prompt.
_PROMPT_LIKE_COLUMNS = (
    *PROMPT_KEYS,
    *("options", "choices", "body", "context", "passage", "documents", "history", "starter_code"),
    *("system", "system_prompt", "enable_thinking", "tools"),
)
_ALWAYS_READ_FIELDS = ("role", "content", *MASK_FIELDS)
_USUAL_ROLES = ["system", "user", "assistant", "tool"]
_MAX_LISTED_NAMES = 20
# Scanning the text of millions of rows is slow, and a sample shows how a file was written.
_SCAN_FIRST_ROWS = 1_000
_SCAN_STRIDE = 101
# With a single backslash, JSON reads the start of \boxed, \frac or \times as a control character.
_MANGLED_LATEX = re.compile(r"\x08oxed|\x08egin|\frac|\times\b|\text\{|\theta\b")


class DatasetLinter:
    """Observes every row of a data set, and then reports each finding once."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._unused: dict[str, ColumnMap] = {}
        self._template_inputs: set[str] = set()
        self._roles: set[str] = set()
        self._has_gold = False
        self._has_possible_prefill = False
        self._has_ids_beside_text = False
        self._bypasses_template = False
        self._looks_templated = False
        self._mangled_latex: str | None = None

    def observe(
        self, row: Row, column_map: ColumnMap, parsed: ParsedRow, table: Table, number: int
    ) -> None:
        """Record what one row shows. `number` is its line or row number in `table`."""
        for column in column_map.unused:
            if column in self._unused or is_empty(row[column]):
                continue
            if not (normalize_name(column) == "tools" and "tools" in parsed.template_args):
                self._unused[column] = column_map
        if parsed.template_args:
            self._template_inputs.update(parsed.template_args)
        if parsed.ground_truth is not None or not table.config.answer_key:
            self._has_gold = True
        if isinstance(parsed.prompt, list):
            self._observe_conversation(parsed.prompt, parsed.reply, column_map)
        elif isinstance(parsed.prompt, tuple):
            self._bypasses_template = True
            self._has_ids_beside_text |= column_map.has_text_prompt(row)
        elif self._config.raw_prompts:
            self._bypasses_template = True
        if number <= _SCAN_FIRST_ROWS or number % _SCAN_STRIDE == 0:
            self._scan_text(parsed, table.where(number))

    def report(self, name: str) -> None:
        """Print the findings about the data set `name`, or refuse it if messages would be lost."""
        has_system_prompt = self._config.system_prompt and not self._bypasses_template
        roles = sorted(self._roles | ({"system"} if has_system_prompt else set()))
        if dropped := list(filter(self._tokenizer.template_drops, roles)):
            raise UserError(
                f"{name}: the chat template leaves out messages with the role {_quoted(dropped)}. "
                "Give their text a role that the template renders."
            )
        if self._unused:
            self._report_unused_columns(name)
        for warning in self._warnings():
            warn(f"{name}: {warning}")
        if self._has_possible_prefill:
            say(
                f"{name}: an assistant message at a prompt's end is removed from it. "
                "If it is a prefill, set data.continue_final_message=true."
            )

    def _observe_conversation(
        self, messages: list[Message], reply: Message | None, column_map: ColumnMap
    ) -> None:
        for message in messages:
            self._roles.add(message["role"])
            if len(message) > 2:
                self._template_inputs.update(message)
        if reply:
            self._template_inputs.update(reply)
            self._has_possible_prefill |= bool(column_map.answer_key)

    def _scan_text(self, parsed: ParsedRow, where: str) -> None:
        text = parsed.prompt[-1]["content"] if isinstance(parsed.prompt, list) else parsed.prompt
        is_raw = self._config.raw_prompts and isinstance(parsed.prompt, str)
        if isinstance(text, str) and not is_raw:
            if isinstance(parsed.prompt, str) and self._tokenizer.is_templated(text):
                raise UserError(
                    f"{where}: the prompt is templated already, and would be templated again. "
                    "Set data.raw_prompts=true to use text prompts as they are."
                )
            self._looks_templated |= self._tokenizer.looks_templated(text)
        for value in (text, parsed.ground_truth):
            if isinstance(value, str) and (found := _MANGLED_LATEX.search(value)):
                self._mangled_latex = self._mangled_latex or f"{where} holds {found[0]!r}"

    def _warnings(self) -> Iterator[str]:
        config, tokenizer = self._config, self._tokenizer
        if not self._has_gold:
            yield f"no row has a gold answer under data.answer_key={config.answer_key}."
        if self._has_ids_beside_text:
            yield "prompt_ids are used, and not the text beside them. Set data.prompt_key for text."
        inputs = sorted(map(str, self._template_inputs.difference(_ALWAYS_READ_FIELDS)))
        if unread := [field for field in inputs if not tokenizer.template_reads(field)]:
            yield f"the chat template never reads the rows' {_quoted(unread)}."
        arguments = list(config.chat_template_args)
        if isinstance(config, EpisodeDataConfig):  # Episodes have their own warning about tools.
            arguments = [key for key in arguments if key != "tools"]
        if unread := [key for key in arguments if not tokenizer.template_reads(key)]:
            yield f"the chat template never reads data.chat_template_args: {_quoted(unread)}."
        unusual = sorted(self._roles.difference(_USUAL_ROLES))
        if odd := [role for role in unusual if not tokenizer.template_reads(role)]:
            yield f"the role {_quoted(odd)} is used as typed. Usual roles: {_quoted(_USUAL_ROLES)}."
        if self._bypasses_template and config.system_prompt:
            yield "data.system_prompt is unused for raw prompts and for prompt_ids."
        if self._looks_templated:
            yield (
                "some prompts look templated already, and will be templated again. "
                "Set data.raw_prompts=true to use text prompts as they are."
            )
        if self._mangled_latex:
            yield f"{self._mangled_latex}, which was LaTeX. In JSON, double each backslash."

    def _report_unused_columns(self, name: str) -> None:
        """List the unused columns, as a warning if one looks like a prompt's or an answer's."""
        suspicious: tuple[str, ...] = () if self._config.prompt_key else _PROMPT_LIKE_COLUMNS
        suspicious += () if self._config.answer_key else ANSWER_KEYS
        columns = sorted(self._unused, key=lambda column: normalize_name(column) not in suspicious)
        column_map = self._unused[columns[0]]
        keys = {"prompt": column_map.prompt_key, "gold answer": column_map.answer_key}
        used = [f"the {field} is {'.'.join(key)!r}" for field, key in keys.items() if key]
        unused = f"not in the prompt or the answer: {_quoted(columns)}"
        message = f"{name}: {'; '.join([*used, unused])}."
        if normalize_name(columns[0]) in suspicious:
            warn(f"{message} Merge the columns, or set data.prompt_key or data.answer_key.")
        else:
            say(message)


def _quoted(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + more
