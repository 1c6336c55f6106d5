"""The trainer's side of one episode: it turns questions into requests, and turns into replies."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_fp4.data import Prompt
from megatron_fp4.errors import UserError
from megatron_fp4.rewards.episodes.messages import Ending, Message, Question, Reply
from megatron_fp4.rewards.episodes.transcript import Lead, Transcript, Turn
from megatron_fp4.rewards.grade import Grade
from megatron_fp4.rollouts.record import Request, Rollout

Respond = Callable[[Reply | None], None]


@dataclass(frozen=True)
class Outcome:
    """What there is to know of an ended episode, besides its rollout.

    prompt: the prompt's text, with what the episode added before its first reply.
    transcript: the messages after the row's own.
    grade: None if the episode leaves that to the reward function.
    wait_seconds: the time from its start to its end in which it wanted no reply.
    environment: its snapshot, if there is a reward function of the user's to read it.
    """

    prompt: str
    transcript: list[Message]
    last_reply: str
    grade: Grade | None
    turns: int
    tool_calls: int
    tool_errors: int
    wait_seconds: float
    environment: dict[str, bytes] | None

    @property
    def needs_reward_function(self) -> bool:
        """Whether that grades it alone or, as in TRL, adds to the environment's own reward."""
        return self.grade is None or (self.grade.error is None and self.environment is not None)

    @property
    def counts(self) -> dict[str, int]:
        return {"turns": self.turns, "tool_calls": self.tool_calls, "tool_errors": self.tool_errors}

    @property
    def columns(self) -> dict[str, Any]:
        """Its part of a row in a file."""
        return {**self.counts, "transcript": self.transcript}


class Episode:
    """It may start over, if its worker is lost. Questions asked before then get the same replies.

    `read` makes a reply of a sampled turn.
    """

    def __init__(self, transcript: Transcript, read: Callable[[Prompt, Rollout], Reply]) -> None:
        self.outcome: Outcome | None = None
        self._transcript = transcript
        self._read = read
        self._asked: tuple[Question, Respond] | None = None
        self._sampling: Lead | None = None
        self._ending: Ending | None = None
        self._grades: list[Grade] | None = None
        self._failure: Grade | None = None
        self._tool_errors = 0
        self._waiting_since = time.monotonic()
        self._wait_seconds = 0.0

    def hear(self, message: Question | Ending | list[Grade], respond: Respond, at: float) -> None:
        """Take what the worker said `at` that time, or the pool's last word on the episode."""
        self._wait_seconds += max(at - self._waiting_since, 0.0) * (self._sampling is None)
        self._waiting_since = at
        if isinstance(message, list):
            self._grades = message
            return
        self._tool_errors = message.tool_errors
        self._ending = message if isinstance(message, Ending) else None
        self._asked = (message, respond) if isinstance(message, Question) else None

    def add(self, turn: Rollout) -> None:
        """Take the turn that the last move asked for."""
        assert self._sampling is not None
        reply = self._read(self._transcript.prompt, turn)
        ids = turn.response_ids.tolist()
        self._transcript.turns.append(Turn(self._sampling, ids, turn.logprobs, reply))
        self._sampling = None
        self._waiting_since = time.monotonic()

    def move(self) -> Request | Rollout | None:
        """Its next move, or None while that is up to the sampler or the worker."""
        if self._sampling is not None or self.outcome is not None:
            return None
        if self._grades is not None:
            return self._end(self._grades)
        if self._asked is None:
            return None
        question, respond = self._asked
        turns = self._transcript.turns
        if question.turns < len(turns) and turns[question.turns].lead.question == question:
            reply = turns[question.turns].reply
        else:
            del turns[question.turns :]
            if lead := self._lead(question):
                self._sampling = lead
                return self._transcript.request(lead)
            reply = None
        self._asked = None
        respond(reply)
        return None

    def _lead(self, question: Question) -> Lead | None:
        try:
            return self._transcript.lead(question)
        except UserError as error:
            self._fail(error)
            return None

    def _fail(self, error: object) -> None:
        self._failure = self._failure or Grade.failed(f"the episode cannot go on: {error}")

    def _end(self, grades: list[Grade]) -> Rollout:
        transcript = self._transcript
        ending = self._ending or Ending(len(transcript.turns), [], self._tool_errors, False, None)
        del transcript.turns[ending.turns :]
        messages = transcript.messages()
        try:
            messages += transcript.cut(ending.added)
        except UserError as error:
            self._fail(error)
        grade = self._failure or next(iter(grades), None)
        if not transcript.turns and not (grade and grade.error):
            grade = Grade.failed("the episode ended before it asked for a reply")
        self.outcome = Outcome(
            prompt=transcript.prompt.text,
            transcript=messages,
            last_reply=transcript.turns[-1].reply.text if transcript.turns else "",
            grade=grade,
            turns=len(transcript.turns),
            tool_calls=sum(len(turn.reply.tool_calls) for turn in transcript.turns),
            tool_errors=ending.tool_errors,
            wait_seconds=self._wait_seconds,
            environment=ending.environment,
        )
        return transcript.rollout(ending.was_refused and self._failure is None)
