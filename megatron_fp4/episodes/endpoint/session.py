"""Serves one episode's calls of the endpoint, on the server's thread."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from megatron_fp4.episodes.channel import TurnChannel
from megatron_fp4.episodes.endpoint.completion import Choice, reply_message
from megatron_fp4.episodes.endpoint.errors import ApiError, invalid_key
from megatron_fp4.episodes.endpoint.history import History, Link
from megatron_fp4.episodes.endpoint.request import ChatRequest
from megatron_fp4.episodes.messages import MAX_REFUSALS, ApiOptions, Refusal, TurnRequest
from megatron_fp4.seeds import derive_seed


class Session:
    """Turns calls into turn requests. `on_endless_loop` is called if the agent ignores refusals.

    A turn's seed comes from the episode's seed, from what its call asks, and from how often that
    was asked before. So no token depends on the order in which different calls arrive. Nor do two
    turns share their noise, which would correlate them and bias the gradient.
    """

    def __init__(
        self,
        channel: TurnChannel,
        history: History,
        seed: int,
        max_tool_chars: int,
        on_endless_loop: Callable[[], None],
    ) -> None:
        self._channel = channel
        self._history = history
        self._seed = seed
        self._max_tool_chars = max_tool_chars
        self._on_endless_loop = on_endless_loop
        # The turns of calls that ask the same, in the order of their arrival.
        self._repeats: dict[int, list[asyncio.Task[Choice | Refusal]]] = defaultdict(list)
        self._refusals = 0
        self._is_closed = False

    async def complete(self, request: ChatRequest) -> list[Choice]:
        """Return the request's `n` choices, or raise `ApiError`."""
        if self._is_closed:
            raise invalid_key()
        options = request.options()
        messages = request.template_messages(self._max_tool_chars)
        link = self._history.link(options.template_args, messages)
        asked = ascii((link.conversation.digest, request.token_limit, request.stop, request.seed))
        key = derive_seed(self._seed, asked)
        repeats = self._repeats[key]
        for _ in range(request.n):
            turn = self._sample(request, options, link, key, len(repeats))
            repeats.append(asyncio.create_task(turn))
        await asyncio.wait(tasks := repeats[-request.n :])
        if self._is_closed:
            raise invalid_key()
        choices = []
        for result in (task.result() for task in tasks):
            if isinstance(result, Refusal):
                raise self._error(result)
            choices.append(result)
        return choices

    def close(self) -> None:
        """End the calls that still wait. The trainer sends a finished episode no answers."""
        self._is_closed = True
        for repeats in self._repeats.values():
            for task in repeats:
                task.cancel()

    async def _sample(
        self, request: ChatRequest, options: ApiOptions, link: Link, key: int, repeat: int
    ) -> Choice | Refusal:
        seed, limits = derive_seed(key, repeat), (request.token_limit, tuple(request.stop))
        turn = await self._channel.ask(
            TurnRequest(link.parent, link.new_messages, seed, *limits, api=options)
        )
        # Repeats may read alike and differ in their tokens. They are answered in order, so that
        # the first of them is always there to be continued.
        if repeat:
            await asyncio.wait([self._repeats[key][repeat - 1]])
        if isinstance(turn, Refusal):
            return turn
        message = reply_message(request, turn)
        if request.parses_calls and any("error" in call for call in turn.reply.tool_calls):
            self._channel.count_tool_error()
        self._history.add(link.conversation, turn, message, request.stop, rank=(repeat, key))
        return Choice(turn, message)

    def _error(self, refusal: Refusal) -> ApiError:
        self._refusals += 1
        if self._refusals > MAX_REFUSALS:
            # Each refusal restarts the episode's timeout, which must end an agent that blocks.
            self.close()
            self._on_endless_loop()
        if not refusal.is_overlong:
            return ApiError(f"The call cannot be served: {refusal.reason}", param="messages")
        # Agents recognise an overlong chat by this code, or by the words "context length".
        message = f"The call exceeds this model's maximum context length: {refusal.reason}."
        return ApiError(message, code="context_length_exceeded", param="messages")
