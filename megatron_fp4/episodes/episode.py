"""The trainer's side of one episode: the state machine between its worker and the sampler."""

import time
from collections.abc import Callable
from itertools import count

from megatron_fp4.data import Prompt
from megatron_fp4.episodes.messages import (
    EPISODE_ENDED,
    EpisodeResult,
    Message,
    Refusal,
    TurnAnswer,
    TurnRequest,
)
from megatron_fp4.episodes.transcript import LimitError, Limits, OverlongPromptError, Transcript
from megatron_fp4.episodes.turn_format import TurnFormat
from megatron_fp4.errors import UserError
from megatron_fp4.rewards import UNGRADED, EpisodeLog, Grade, Response, SequenceLog
from megatron_fp4.rollouts.record import FinishReason, Request, Rollout
from megatron_fp4.workers.protocol import Failure

# Answers a `TurnRequest` in the episode's worker.
SendAnswer = Callable[[TurnAnswer], None]
# Requests for the sampler, or the finished episode's main rollout.
Events = list[Request | Rollout]


class Episode:
    """Turns the worker's turn requests into sampler requests, and sampled turns into answers.

    The turns form a tree, and each path from a first turn to a leaf is one sequence. `response` is
    set when the episode ends. Every turn that was asked for is sampled to its end and kept, even if
    nobody waits for it any more, so that the response does not depend on timing.

    If the worker is lost, the pool restarts the user's code from the beginning. A request that was
    made before then gets the recorded turn, and the turns that are not asked for again are dropped.
    """

    def __init__(self, prompt: Prompt, turn_format: TurnFormat, limits: Limits) -> None:
        self.response: Response | None = None
        self._format = turn_format
        self._empty = Transcript(prompt, turn_format.template, limits)
        # These two map a turn's id to the transcript that ends with that turn.
        self._asked: dict[bytes, Transcript] = {}
        self._asked_before_restart: dict[bytes, Transcript] = {}
        self._sampling: dict[int, Transcript] = {}  # By the request's slot.
        self._waiting: dict[bytes, SendAnswer] = {}  # By the turn's id.
        self._result: EpisodeResult | Failure | None = None
        self._failure: Grade | None = None
        self._limit: str | None = None
        self._tool_errors = 0
        self._waiting_since = time.monotonic()
        self._wait_seconds = 0.0

    def receive(
        self, message: TurnRequest | EpisodeResult | Failure, send_answer: SendAnswer, at: float
    ) -> Events:
        """Handle a message from the worker pool, which arrived at the monotonic time `at`."""
        if not self._sampling:
            self._wait_seconds += max(at - self._waiting_since, 0.0)
        self._waiting_since = at
        if isinstance(message, TurnRequest):
            return self._start_turn(message, send_answer)
        if isinstance(message, EpisodeResult) and not message.has_asked:
            self._restart()
        self._result = message
        return self._finish_if_idle()

    def add_turn(self, sampled: Rollout, slot: int) -> Events:
        """Handle the sampler's answer to the request that has this `slot`."""
        transcript = self._sampling.pop(slot)
        self._format.read(transcript, sampled)
        self._waiting_since = time.monotonic()
        if send_answer := self._waiting.pop(transcript.turns[-1].id, None):
            send_answer(self._format.answer(transcript))
        return self._finish_if_idle()

    def abort(self) -> None:
        """Refuse the turns that the worker waits for."""
        for send_answer in self._waiting.values():
            send_answer(EPISODE_ENDED)

    def _start_turn(self, request: TurnRequest, send_answer: SendAnswer) -> Events:
        if request.is_first:
            self._restart()
        self._tool_errors = request.tool_errors
        transcript = self._prepare(request)
        if isinstance(transcript, Refusal):
            send_answer(transcript)
            return []
        self._asked[request.id] = transcript
        if transcript.turns[-1].sampled_ids:
            send_answer(self._format.answer(transcript))
            return []
        self._waiting[request.id] = send_answer
        if request.id in self._asked_before_restart:  # The sampler has it already.
            return []
        slot = next(slot for slot in count() if slot not in self._sampling)
        self._sampling[slot] = transcript
        return [transcript.sampler_request(slot)]

    def _prepare(self, request: TurnRequest) -> Transcript | Refusal:
        """Return the transcript that ends with the requested turn, or why there is none."""
        try:
            if len(self._asked) >= (max_turns := self._empty.limits.turns):
                raise LimitError(f"rollout.max_turns={max_turns}")
            if request.api:
                self._format.check_call(request)
            parent = self._asked[request.parent] if request.parent else self._empty
            return self._asked_before_restart.get(request.id) or parent.extended(request)
        except LimitError as error:
            self._limit = str(error)
            return Refusal(f"the episode has reached {error}")
        except UserError as error:
            if not request.api:  # The endpoint passes the error on. `chat.reply` cannot.
                self._fail(error)
            return Refusal(str(error), isinstance(error, OverlongPromptError))

    def _restart(self) -> None:
        self._asked_before_restart |= self._asked
        self._asked, self._waiting, self._limit = {}, {}, None

    def _fail(self, error: UserError) -> None:
        """Record a failure on the trainer's side. It overrides whatever the episode returns."""
        self._failure = self._failure or Grade.failed(f"the episode cannot go on: {error}")

    def _finish_if_idle(self) -> Events:
        if self._result is None or self._sampling:
            return []
        result, self._result = self._result, None  # It holds uncut tool outputs.
        if isinstance(result, Failure):
            when = f"after the episode reached {self._limit}: " if self._limit else ""
            result = EpisodeResult(Grade.failed(when + result.error), True, self._tool_errors)
        self.response = self._response(result)
        return [self.response.rollout]

    def _response(self, result: EpisodeResult) -> Response:
        unread: list[Message] = []
        try:
            unread = self._empty.truncate_tool_outputs(result.new_messages)
        except UserError as error:
            self._fail(error)
        grade = self._failure or result.grade
        if not self._asked and not (grade and grade.error):
            grade = Grade.failed("the episode ended before it asked for a reply")
        transcripts = self._leaves(is_graded=grade is not None)
        main, (first, *others) = transcripts[0], self._sequences(transcripts)
        replies = [transcript.turns[-1].reply for transcript in self._asked.values()]
        log = EpisodeLog(
            prompt_text=first.prompt_text,
            observation=main.turns[0].request.prompt_suffix if main.turns else "",
            transcript=first.transcript + unread,
            completion=self._format.trl_messages(main) + unread,
            tool_lists=result.tool_lists,
            last_reply=main.turns[-1].reply.text if main.turns else "",
            counts={
                "turns": len(replies),
                "sequences": len(transcripts),
                "tool_calls": sum(len(reply.tool_calls) for reply in replies),
                "tool_errors": result.tool_errors,
            },
            limit=self._limit,
            wait_seconds=self._wait_seconds,
            environment=result.environment,
            other_sequences=tuple(others),
        )
        return Response(self._empty.prompt, first.rollout, first.text, grade or UNGRADED, log)

    def _leaves(self, *, is_graded: bool) -> list[Transcript]:
        """Return the transcript of each sequence, in an order that ignores when it was asked for.

        The longest comes first, as the main one. If the reward function has yet to grade the
        episode, the main one is instead that of the last request, which has the final answer.
        """
        parents = {transcript.turns[-1].request.parent for transcript in self._asked.values()}
        leaves = [transcript for id_, transcript in self._asked.items() if id_ not in parents]
        last = [] if is_graded or not leaves else [leaves.pop()]
        leaves.sort(key=lambda leaf: (-leaf.length, leaf.turns[-1].request.seed))
        return last + leaves or [self._empty]

    def _sequences(self, leaves: list[Transcript]) -> list[SequenceLog]:
        """Join each leaf's turns. A turn that leaves share is trained in the first of them.

        All count as truncated if a turn was refused at a limit, or a sequence ran out of tokens.
        """
        is_truncated = self._limit is not None or any(leaf.ran_out for leaf in leaves)
        reason: FinishReason = "length" if is_truncated else "stop"
        trained: set[bytes] = set()
        sequences = []
        for leaf in leaves:
            text = self._format.tokenizer.decode(leaf.response_ids)
            rollout = leaf.rollout(reason, masked=trained)
            sequences.append(SequenceLog(rollout, leaf.prompt.text, text, leaf.messages()))
            trained.update(turn.id for turn in leaf.turns)
        return sequences
