"""Builds the training sequences for `sft`.

The targets are a row's unmasked assistant messages: the tokens that a sampler would have to produce
after the same prompt. In a row that `generate` wrote, they are the tokens that it did produce.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

from megatron_fp4.chat import Message
from megatron_fp4.chat.tokenizer import STUB_CHAT, STUB_REPLY, THINK, THINK_END
from megatron_fp4.data.cells import MASK_FIELDS, as_token_ids
from megatron_fp4.data.columns import RESPONSE_KEYS, normalize_name
from megatron_fp4.data.prompts import SKIP_HINT, Prompt, PromptSet, RowRecord, locating_errors
from megatron_fp4.errors import UserError
from megatron_fp4.terminal import say, warn

_EMPTY_THINKING = re.compile(rf"{THINK}\s*({THINK_END}\s*)?\Z")


@dataclass
class Demonstration:
    """One training sequence. `loss_mask` says which of the `response_ids` are targets."""

    prompt_ids: list[int]
    response_ids: list[int]
    loss_mask: list[bool]


class DemonstrationBuilder:
    """Turns a data set's rows into demonstrations. Each reply ends with an EOS, as if sampled."""

    def __init__(self, rows: PromptSet, eos_ids: Sequence[int], max_positions: int) -> None:
        self._rows = rows
        self._renderer = rows.renderer
        self._tokenizer = rows.renderer.tokenizer
        self._eos_ids = eos_ids
        self._eos_texts = list(filter(None, map(self._tokenizer.token_text, eos_ids)))
        self._closing_ids = {
            role: eos_ids[:1] if (id_ := self._tokenizer.closing_id(role)) is None else [id_]
            for role in ("user", "tool")
        }
        self._max_positions = max_positions

    def check(self) -> None:
        """Print which column is trained on, and refuse any row that has no target."""
        self._report_target_column(self._rows.record(0))
        if self._renderer.config.skip_bad_rows:
            return
        for index, record in enumerate(self._rows.records()):
            try:
                if self._sampled(index, record) is None:
                    _find_targets(index, record)
            except UserError as error:
                raise UserError(f"{error} {SKIP_HINT}") from error

    def __call__(self, prompt: Prompt) -> list[Demonstration]:
        """Return a row's training sequences.

        There is usually one. A template may rewrite the history, as Qwen3's does when it drops
        earlier thinking. The row is then split, so that every reply follows exactly the tokens
        that the sampler would be given for it.
        """
        record = self._rows.record(prompt.index)
        sampled = self._sampled(prompt.index, record)
        sequences = [sampled] if sampled else self._rendered(prompt.index, record)
        with locating_errors(record.where):
            longest = max(len(s.prompt_ids) + len(s.response_ids) for s in sequences)
            if longest > self._max_positions:
                raise UserError(
                    f"with {longest} tokens, the row is longer than the model's "
                    f"{self._max_positions} positions. Shorten or remove it."
                )
        return sequences

    def _sampled(self, index: int, record: RowRecord) -> Demonstration | None:
        """Return the tokens of a row of a rollout file, or None for any other row."""
        if not _is_rollout(record):
            return None
        row, vocab_size = record.row, self._rows.vocab_size
        mask = row.get("response_mask")
        if row["response_ids"] == [] or (isinstance(mask, list) and not any(mask)):
            raise _no_target(index, record)
        with locating_errors(record.where):
            prompt_ids = as_token_ids(row["prompt_ids"], vocab_size)
            ids = as_token_ids(row["response_ids"], vocab_size, "response_ids")
            mask = [1] * len(ids) if mask is None else mask
            if not isinstance(mask, list) or [m in (0, 1) for m in mask] != [True] * len(ids):
                raise UserError("response_mask needs a 0 or 1 for each of the response_ids.")
            if row.get("text") is not None and row["text"] != self._tokenizer.decode(ids):
                raise UserError(
                    "response_ids do not spell the row's text, so the text was edited or another "
                    "tokenizer made them. To train on the text, set data.response_key=text. With "
                    "another tokenizer, also replace prompt_ids by a prompt column."
                )
        return Demonstration(list(prompt_ids), list(ids), list(map(bool, mask)))

    def _rendered(self, index: int, record: RowRecord) -> list[Demonstration]:
        response, turns = _find_targets(index, record)
        with locating_errors(record.where):
            return _merge_replies(self._encode_replies(record, response, turns))

    def _report_target_column(self, record: RowRecord) -> None:
        if _is_rollout(record):
            say(f"{self._rows.name}: sft trains on the sampled 'response_ids'.")
            return
        key = record.column_map.response_key
        if key is None or self._renderer.config.response_key:
            return
        target = "the conversation" if record.parsed.reply else repr(".".join(key))
        others = [
            column
            for column in record.row
            if normalize_name(column) in RESPONSE_KEYS and (record.parsed.reply or column != key[0])
        ]
        if others:
            warn(
                f"{self._rows.name}: sft trains on {target}, not {' or '.join(map(repr, others))}. "
                "Set data.response_key to choose."
            )
        else:
            say(f"{self._rows.name}: sft trains on {target}.")

    def _encode_replies(
        self, record: RowRecord, response: list[Message], turns: list[int]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Yield `(context ids, reply ids)` for each target reply in `turns`."""
        parsed = record.parsed
        prompt = self._renderer.conversation(parsed)
        if prompt is None:
            text = "".join(response[turn]["content"] for turn in turns)
            ids = self._tokenizer.encode(text)
            yield self._renderer.prompt(parsed)[1], self._closed(ids, text, self._eos_ids[:1])
            return
        arguments = self._renderer.template_args(parsed)
        messages, tokenizer = prompt + response, self._tokenizer
        encode = tokenizer.encode_continuation if tokenizer.has_template else tokenizer.encode
        for turn in turns:
            history, reply = messages[:turn], messages[turn]
            context_text, context = self._renderer.render_messages(history, arguments)
            text = reply["content"]
            if tokenizer.has_template and not self._renderer.is_prefilled(history):
                text = self._reply_text(history, reply, context_text, arguments)
                self._warn_if_dropped(reply, context_text + text, record.where)
            ids = encode(text)  # Alone, since no sampled token can span the context's end.
            if turn < -1:
                answered_by_tool = messages[turn + 1]["role"] == "tool"
            else:
                answered_by_tool = bool(reply.get("tool_calls"))
            closing = self._closing_ids["tool" if answered_by_tool else "user"]
            yield context, self._closed(ids, reply["content"], closing)

    def _reply_text(
        self, history: list[Message], reply: Message, context: str, arguments: dict[str, Any]
    ) -> str:
        """Return the text that must follow `context`, the sampler's prompt, to make `reply`."""
        if reply.get("tool_calls") and self._tokenizer.rendered_call is None:
            raise UserError(
                "the chat template leaves out a reply's tool_calls. Write the calls in its content."
            )
        finished = arguments | {"add_generation_prompt": False}
        full_text = self._tokenizer.render([*history, reply], finished)
        text, opened = full_text.removeprefix(context), _EMPTY_THINKING.search(context)
        thinking, answer = _split_thinking(reply["content"])
        if not full_text.startswith(context):
            # The finished chat may have lost its system message, or the thinking that the
            # generation prompt opens. A stub shows where its last reply starts.
            stub = self._tokenizer.render([*history, STUB_CHAT[1]], finished)
            head = _EMPTY_THINKING.sub("", stub.partition(STUB_REPLY)[0])
            text = full_text[sum(takewhile(bool, map(eq, head, full_text))) :]
            if opened:
                return _after_thinking_tags(text, reply, opened[0])
        if thinking and not opened and THINK_END not in text:
            # A template drops thinking to shorten the history. A sampler still has to write it.
            return reply["content"].removesuffix(answer) + text.lstrip("\n")
        return text

    def _closed(self, ids: list[int], content: str, closing: Sequence[int]) -> list[int]:
        """Cut a reply's `ids` after their first EOS, where a sampler stops, or append `closing`."""
        if inside := [eos for eos in self._eos_texts if eos in content.rstrip().removesuffix(eos)]:
            raise UserError(f"a reply holds {inside[0]}, where a sampler would stop. Remove it.")
        ends = (end for end, id_ in enumerate(ids, 1) if id_ in self._eos_ids)
        return ids[:end] if (end := next(ends, None)) else [*ids, *closing]

    def _warn_if_dropped(self, reply: Message, full_text: str, where: str) -> None:
        # Whitespace is ignored, because templates often strip it around tags.
        rendered = "".join(full_text.split())
        for field in ("content", "reasoning_content"):
            if "".join(str(reply.get(field, "")).split()) not in rendered:
                self._rows.warn_once(
                    field,
                    f"{where}: the chat template leaves out some of a reply's {field!r}, "
                    "so sft does not train on that part, in this row or in others like it.",
                )


def _find_targets(index: int, record: RowRecord) -> tuple[list[Message], list[int]]:
    """Return the messages that follow a row's prompt, and the indices of the target replies.

    The indices are negative, and count from the end of the prompt plus those messages. If the row
    has a separate response column, replies inside the prompt are few-shot examples, not targets.
    """
    parsed = record.parsed
    with locating_errors(record.where):
        response = record.column_map.response(record.row, parsed)
    is_one_conversation = not record.table.config.response_key and (parsed.reply or not response)
    messages = response
    if is_one_conversation and isinstance(parsed.prompt, list):
        # An assistant message that opens a conversation has no context, so it is no target.
        messages = parsed.prompt[1:] + response
    turns = [turn for turn, message in enumerate(messages, -len(messages)) if _is_target(message)]
    if not turns:
        raise _no_target(index, record)
    return response, turns


def _no_target(index: int, record: RowRecord) -> UserError:
    return UserError(
        f"Row {index + 1} has no text to train on. Set data.response_key, or fix {record.where}."
    )


def _is_rollout(record: RowRecord) -> bool:
    """Return whether the row's target is the response that `generate` or a run has written."""
    has_ids = all(record.row.get(key) is not None for key in ("prompt_ids", "response_ids"))
    return has_ids and not record.table.config.response_key


def _after_thinking_tags(rendered: str, reply: Message, tags: str) -> str:
    """Rewrite a `rendered` reply to follow a prompt that ends in the thinking `tags`."""
    thinking = str(reply.get("reasoning_content") or _split_thinking(reply["content"])[0]).strip()
    before, after = _split_thinking(rendered)
    answer = after if before.strip() in ("", thinking) else rendered
    if THINK_END in tags:  # The prompt has turned thinking off.
        return answer
    newline = "\n" if tags.endswith("\n") else ""
    return f"{thinking}{newline}{THINK_END}{newline * 2}{answer}"


def _split_thinking(text: str) -> tuple[str, str]:
    """Return the thinking with which a reply opens, if any, and the text that follows it."""
    thinking, end, answer = text.partition(THINK_END)
    return (thinking.lstrip().removeprefix(THINK), answer.lstrip("\n")) if end else ("", text)


def _is_target(message: Message) -> bool:
    is_masked = any(message.get(field) in (0, "0") for field in MASK_FIELDS)
    has_content = message["content"] or message.keys() - {"role", "content", *MASK_FIELDS}
    return message["role"] == "assistant" and bool(has_content) and not is_masked


def _merge_replies(replies: Iterator[tuple[list[int], list[int]]]) -> list[Demonstration]:
    """Append a reply to the previous sequence if its context extends that, or start a new one."""
    sequences: list[Demonstration] = []
    previous: list[int] = []
    for context, reply in replies:
        if sequences and context[: len(previous)] == previous:
            between = context[len(previous) :]
            sequences[-1].response_ids += between + reply
            sequences[-1].loss_mask += [False] * len(between) + [True] * len(reply)
        else:
            sequences.append(Demonstration(context, reply, [True] * len(reply)))
        previous = context + reply
    return sequences
