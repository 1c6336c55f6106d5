"""The record of one finished response, from its last token through grading to the update."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron_fp4.rewards.grade import UNGRADED, Grade

if TYPE_CHECKING:  # Workers import this package, and start faster without the data libraries.
    from megatron_fp4.data import Prompt
    from megatron_fp4.rollouts.record import Rollout


@dataclass(frozen=True)
class SequenceLog:
    """One token sequence of a response. The fields mean what they do in `Response`."""

    rollout: Rollout
    prompt_text: str
    text: str
    transcript: list[dict[str, Any]]


@dataclass(frozen=True)
class EpisodeLog:
    """What happened in a finished episode, apart from its main sequence's tokens and its grade.

    An episode that retries a turn or rewrites its history has several sequences. The prompt, the
    messages and the last reply below are those of the main one.

    prompt_text: the rendered prompt, with whatever the episode added before its first turn.
    observation: the text that the environment's `reset` appended to the prompt.
    transcript: the messages that follow the row's own.
    completion: the same messages as TRL gives them to a reward function, with replies parsed.
    tool_lists: the pickled outputs of tools that returned lists, by the `tool_call_id`.
    last_reply: the text of the assistant's last turn.
    counts: the number of `turns`, `sequences`, `tool_calls` and `tool_errors`, under those names.
    limit: the limit of turns or tokens at which a reply was refused, such as `rollout.max_turns=3`.
    wait_seconds: the time that the episode spent in the user's code or in the pool's queue.
    environment: a snapshot of its environment, if a user's reward function may want to read it.
    other_sequences: those besides the main one. No sampled token is unmasked in two sequences.
    """

    prompt_text: str
    observation: str
    transcript: list[dict[str, Any]]
    completion: list[dict[str, Any]]
    tool_lists: dict[str, bytes]
    last_reply: str
    counts: dict[str, int]
    limit: str | None
    wait_seconds: float
    environment: dict[str, bytes] | None
    other_sequences: tuple[SequenceLog, ...] = ()

    def columns(self, number: int, sequence: SequenceLog) -> dict[str, Any]:
        """Return the columns that an episode adds to a sequence's row in a rollout file."""
        return {**self.counts, "sequence": number, "transcript": sequence.transcript}


@dataclass(frozen=True)
class Response:
    """A finished response to `prompt`: a single turn, or all the turns of an episode.

    rollout: its tokens, or those of an episode's main sequence. Train on all `rollouts`.
    text: all of `rollout.response_ids`, decoded.
    grade: the one place where the response's grade is kept. It starts as `UNGRADED`, or as what
        the episode itself returned, and `Grader.submit` gives its final value.
    episode: None for a single turn.
    """

    prompt: Prompt
    rollout: Rollout
    text: str
    grade: Grade = UNGRADED
    episode: EpisodeLog | None = None

    @property
    def prompt_text(self) -> str:
        """The prompt as the model read it."""
        return self.episode.prompt_text if self.episode else self.prompt.text

    @property
    def sequences(self) -> list[SequenceLog]:
        """All of the response's sequences, the main one first."""
        transcript = self.episode.transcript if self.episode else []
        main = SequenceLog(self.rollout, self.prompt_text, self.text, transcript)
        return [main, *(self.episode.other_sequences if self.episode else ())]

    @property
    def rollouts(self) -> list[Rollout]:
        """The tokens of all `sequences`, which share the response's reward."""
        return [sequence.rollout for sequence in self.sequences]

    @property
    def length(self) -> int:
        """The tokens after the prompt in the longest sequence, which `max_new_tokens` limits."""
        return max(len(rollout.response_ids) for rollout in self.rollouts)

    @property
    def sampled_tokens(self) -> int:
        return sum(rollout.sampled_tokens for rollout in self.rollouts)

    @property
    def reward(self) -> float | None:
        """The reward, or None if the response is left out."""
        return self.grade.reward
