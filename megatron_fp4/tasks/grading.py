"""Overlap the grading of one rollout with its sampling, across ranks."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace

from megatron_fp4.parallel import world
from megatron_fp4.parallel.agreement import failing_together
from megatron_fp4.rewards import Grade, Grader, Response

GradingCall = Future[list[Grade]]


class RolloutGrading:
    """Submits responses to their graders as soon as they finish.

    They go in fixed batches of consecutive indices: whole groups for a batched reward function,
    and otherwise single responses. So what a call receives never depends on timing. A batch is
    graded on the rank where it finished, or after the rollout if it was spread over several ranks.

    groups: the indices of each group that is to be graded, with its grader.
    on_submit: gets each call that is made during the rollout, with the indices of its batch.
    """

    def __init__(
        self,
        groups: Iterable[tuple[range, Grader]],
        on_submit: Callable[[range, GradingCall], None] | None = None,
    ) -> None:
        self._batches = {
            index: (group if grader.signature.is_batched else range(index, index + 1), grader)
            for group, grader in groups
            for index in group
        }
        self._on_submit = on_submit
        self._calls: dict[range, GradingCall] = {}

    def submit_if_complete(self, index: int, finished: Mapping[int, Response]) -> None:
        """Submit the batch of response `index`, if all of it has `finished` on this rank."""
        if index not in self._batches:
            return
        batch, grader = self._batches[index]
        if all(member in finished for member in batch):
            self._calls[batch] = grader.submit([finished[member] for member in batch])
            if self._on_submit is not None:
                self._on_submit(batch, self._calls[batch])

    def finish(self, responses: Mapping[int, Response]) -> dict[int, Response]:
        """Return the `responses` that the rollout needs, with final grades. Every rank calls this.

        Nothing waits for the grades of any other response.
        """
        calls = {batch: call for batch, call in self._calls.items() if batch.start in responses}
        submitted = {batch for batches in world.gather(list(calls)) for batch in batches}
        graders = dict(self._batches[index] for index in responses if index in self._batches)
        remaining = [batch for batch in graders if batch not in submitted]
        own: dict[int, Grade] = {}
        with failing_together():
            for batch in remaining[world.rank() :: world.size()]:
                calls[batch] = graders[batch].submit([responses[index] for index in batch])
            for batch, call in calls.items():
                own.update(zip(batch, call.result(), strict=True))
        grades = {index: grade for part in world.gather(own) for index, grade in part.items()}
        return {i: replace(r, grade=grades.get(i, r.grade)) for i, r in responses.items()}
