"""The tokenizer's part in all episodes: which chats it can take, and how to read a sampled turn."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from megatron_fp4.chat import ParsedReply, ReplyParser, Tokenizer, TurnTemplate
from megatron_fp4.episodes.chat import assistant_message, tool_fields
from megatron_fp4.episodes.messages import Message, Reply, SampledTurn, TurnRequest
from megatron_fp4.episodes.transcript import Transcript
from megatron_fp4.errors import UserError
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.terminal import warn


class TurnFormat:
    """A tokenizer with its incremental chat template and its parser of replies."""

    def __init__(
        self, tokenizer: Tokenizer, eos_ids: Sequence[int], template_args: Mapping[str, Any]
    ) -> None:
        self.tokenizer = tokenizer
        self.template = TurnTemplate(tokenizer, eos_ids)
        self.parser = ReplyParser(tokenizer, template_args)
        self._template_args = template_args
        self._takes_tools = False
        self._drops = cache(tokenizer.template_drops)
        self._token_bytes = cache(
            lambda id_: tokenizer.token_bytes(id_) or tokenizer.token_text(id_).encode()
        )

    def check_tools(self) -> None:
        """Refuse a template whose calls cannot be parsed, or that cannot append their outputs."""
        if self._takes_tools:
            return
        self.parser.check_format()
        self.template.check_appendable(tool_fields("f", 1), self._template_args)
        self._takes_tools = True
        if not self.tokenizer.template_reads("tools"):
            warn(
                "The chat template does not show the model its tools. Describe them in "
                "data.system_prompt."
            )
        if not self.parser.explains_format:
            warn(
                "The chat template does not say how to call a tool. Ask in data.system_prompt for "
                '<tool_call>{"name": ..., "arguments": {...}}</tool_call>.'
            )

    def check_call(self, request: TurnRequest) -> None:
        """Refuse a call of the endpoint whose tools or prompt the chat template cannot take."""
        assert request.api is not None
        if request.api.template_args.get("tools"):
            self.check_tools()
        roles = {message["role"] for message in request.new_messages}
        if request.parent is None and (lost := sorted(filter(self._drops, roles - {"assistant"}))):
            raise UserError(f"the chat template leaves out a message with the role {lost[0]!r}")

    def read(self, transcript: Transcript, sampled: Rollout) -> None:
        """Complete the transcript's last turn with what the sampler has `sampled` for it."""
        turn = transcript.turns[-1]
        turn.sampled_ids, turn.logprobs = sampled.response_ids.tolist(), sampled.logprobs
        text = self.tokenizer.decode(turn.sampled_ids)
        tools = transcript.prompt.template_args.get("tools") or ()
        parsed = self.parser.parse(turn.sampled_ids, sampled.prompt_ids.tolist(), tools)
        turn.reply = Reply(
            text, parsed.tool_calls, sampled.finish_reason, parsed.content, parsed.reasoning
        )

    def answer(self, transcript: Transcript) -> SampledTurn:
        """Return the transcript's last turn, with the details that its request wanted."""
        turn = transcript.turns[-1]
        prompt_tokens = len(transcript.prompt.ids) + transcript.length - len(turn.sampled_ids)
        api, prompt_ids, logprobs = turn.request.api, None, None
        if api and api.wants_prompt_ids:
            prompt_ids = (transcript.prompt.ids + transcript.response_ids)[:prompt_tokens]
        if api and api.wants_logprobs:
            tokens = map(self._token_bytes, turn.sampled_ids)
            logprobs = list(zip(tokens, turn.logprobs.tolist(), strict=True))
        return SampledTurn(
            turn.id, turn.reply, turn.sampled_ids, prompt_tokens, prompt_ids, logprobs
        )

    def trl_messages(self, transcript: Transcript) -> list[Message]:
        """TRL parses a reply only if there are tools, or the tokenizer has a response template."""
        if transcript.prompt.template_args.get("tools") or self.tokenizer.response_template:
            return transcript.messages(
                lambda r: ParsedReply(r.content, r.reasoning, r.tool_calls).message()
            )
        return transcript.messages(assistant_message)
