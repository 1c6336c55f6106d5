"""Turns a row's prompt into the text and the token ids that the model is given."""

from dataclasses import dataclass
from typing import Any

from megatron_fp4.chat import Message, Tokenizer
from megatron_fp4.config.data import DataConfig
from megatron_fp4.data.columns import EMPTY_PROMPT, ParsedRow
from megatron_fp4.errors import UserError


@dataclass(frozen=True)
class PromptRenderer:
    """Applies the system prompt, the chat template and its arguments, as `config` asks."""

    tokenizer: Tokenizer
    config: DataConfig

    def conversation(self, parsed: ParsedRow) -> list[Message] | None:
        """Return the messages to render, or None if the prompt is token ids or raw text."""
        prompt = parsed.prompt
        if isinstance(prompt, tuple) or (isinstance(prompt, str) and self.config.raw_prompts):
            return None
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages

    def template_args(self, parsed: ParsedRow) -> dict[str, Any]:
        """Return the chat template's arguments. A row's own override the config's."""
        return self.config.chat_template_args | parsed.template_args

    def is_prefilled(self, messages: list[Message]) -> bool:
        """Return whether the response continues the last message instead of starting a turn."""
        return self.config.continue_final_message and messages[-1]["role"] == "assistant"

    def prompt(self, parsed: ParsedRow) -> tuple[str, list[int]]:
        """Return the text and the token ids of a row's prompt."""
        if isinstance(parsed.prompt, tuple):
            return self.tokenizer.decode(parsed.prompt), list(parsed.prompt)
        if messages := self.conversation(parsed):
            text, ids = self.render_messages(messages, self.template_args(parsed))
        else:
            text = str(parsed.prompt)
            ids = self.tokenizer.encode_untemplated(text)
        if not ids and parsed.prompt == [EMPTY_PROMPT]:
            # A request needs at least one token. The episode replaces this prompt with its own.
            return text, [0]
        if not ids:
            raise UserError("the prompt has no tokens. Fill it in, or remove the row.")
        return text, ids

    def render_messages(
        self, messages: list[Message], arguments: dict[str, Any]
    ) -> tuple[str, list[int]]:
        """Return the text and the token ids that prompt the model to reply to `messages`."""
        if self.is_prefilled(messages):
            arguments = arguments | {"add_generation_prompt": False, "continue_final_message": True}
        text = self.tokenizer.render(messages, arguments)
        if self.tokenizer.has_template:
            return text, self.tokenizer.encode(text)
        return text, self.tokenizer.encode_untemplated(text)
