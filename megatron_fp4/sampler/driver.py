"""Feed one rollout's requests to the sampler, and step it until they are done."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.rollouts.selection import Selection, Window
from megatron_fp4.sampler.episode_relay import EpisodeRelay
from megatron_fp4.sampler.work_queue import WorkQueue

if TYPE_CHECKING:
    from megatron_fp4.sampler.sampler import Sampler

# How long an idle rank waits for its episodes at a time. The wait is short if anything else may
# give it work: a rank in lockstep that needs its experts, or a grade that moves the window.
_POLL_SECONDS, _SHORT_POLL_SECONDS = 1.0, 0.005


@dataclass
class Driver:
    """Runs this replica's share of one rollout. Every rank must create it, and call `run`.

    `Sampler.generate` describes the arguments. All ranks of a replica take the same decisions,
    since the leader broadcasts whatever depends on timing.
    """

    sampler: "Sampler"
    requests: Sequence[Request]
    queue: WorkQueue
    relay: EpisodeRelay
    selection: Selection | None
    on_progress: Callable[[float], None] | None
    on_finish: Callable[[int, Rollout], None] | None

    def __post_init__(self) -> None:
        self._lanes = self.selection.lanes if self.selection else [[range(len(self.requests))]]
        ends = (len(self.requests),) * len(self._lanes)
        self._window = Window(ends, ends, is_final=True)
        self._own_share = self.queue.own_share(ends)
        self._broadcast = world.replica_broadcast() if self.selection else None
        self._unfinished: dict[int, int] = {}  # The lane of each request that has been started.
        self._turns: dict[int, tuple[int, int]] = {}  # The index and slot, by the sampler's key.
        self._finished: dict[int, Rollout] = {}
        self._delivered_tokens: Counter[int] = Counter()

    def run(self) -> tuple[list[int], dict[int, Rollout]]:
        """Return the indices of the requests that were needed, and this replica's rollouts."""
        sampler, relay = self.sampler, self.relay
        waits_briefly = sampler.in_lockstep or self.selection is not None
        self._move_window()
        self._start_groups(may_steal=False)
        world.barrier()  # No replica steals a group that its owner has room for.
        self._start_groups(may_steal=not sampler.in_lockstep)
        while (is_busy := sampler.is_busy()) or self._may_get_work():
            if is_busy:
                for key, turn in sampler.step().items():
                    index, slot = self._turns.pop(key)
                    self._delivered_tokens[index] += turn.sampled_tokens
                    relay.deliver(index, turn, slot)
                self._handle_events()
            elif relay.pending:
                self._handle_events(_SHORT_POLL_SECONDS if waits_briefly else _POLL_SECONDS)
            elif self.selection is not None:
                time.sleep(_SHORT_POLL_SECONDS)
            self._move_window()
            self._start_groups(may_steal=not sampler.in_lockstep)
            if self.on_progress is not None:
                expected = self._own_share + self.queue.stolen
                self.on_progress(min(len(self._finished) / expected, 1.0) if expected else 1.0)
        lanes = zip(self._lanes, self._window.cutoffs, strict=True)
        needed = sorted(i for lane, cutoff in lanes for group in lane for i in group if i < cutoff)
        used_tokens = sum(self._delivered_tokens[index] for index in needed)
        sampler.counts.discarded_tokens = sampler.counts.sampled_tokens - used_tokens
        return needed, {index: self._finished[index] for index in needed if index in self._finished}

    def _may_get_work(self) -> bool:
        return self.sampler.any_in_lockstep(bool(self.relay.pending) or not self._window.is_final)

    def _move_window(self) -> None:
        """Ask the selection for its window, and abort the requests that it no longer needs."""
        if self.selection is None or self._broadcast is None:
            return
        window = self._broadcast(self.selection.window() if world.is_replica_leader() else None)
        if window.starts != self._window.starts:
            self._own_share = self.queue.own_share(window.starts)
        self._window = window
        if surplus := {i for i, lane in self._unfinished.items() if i >= window.cutoffs[lane]}:
            self._unfinished = {i: lane for i, lane in self._unfinished.items() if i not in surplus}
            keys = {key for key, (index, _) in self._turns.items() if index in surplus}
            self._turns = {key: turn for key, turn in self._turns.items() if key not in keys}
            self.sampler.abort(keys)
            self.relay.abort(surplus)

    def _start_groups(self, may_steal: bool) -> None:
        # An episode that is about to request its first turn takes room. One in a tool does not.
        while self.sampler.scheduler.has_room(len(self.relay.starting)):
            if (taken := self.queue.take(self._window.starts, may_steal)) is None:
                return
            lane, group = taken
            for index in group:
                self._unfinished[index] = lane
                self.relay.start(index)
            self._handle_events()

    def _handle_events(self, timeout: float = 0.0) -> None:
        """Submit the turns that episodes request, and record the episodes that have ended."""
        for index, event in self.relay.poll(timeout):
            if isinstance(event, Request):
                key = index + event.slot * len(self.requests)
                self._turns[key] = index, event.slot
                self.sampler.submit(key, _within(self.requests[index], event))
                continue
            del self._unfinished[index]
            self._finished[index] = event
            self.sampler.counts.finished_requests += 1
            self.sampler.scheduler.end_episode(event)
            if self.on_finish is not None and world.is_replica_leader():
                self.on_finish(index, event)


def _within(episode: Request, turn: Request) -> Request:
    """Apply the token limit and the stop strings of an episode's request to one of its turns."""
    if turn is episode:
        return turn
    limit = turn.max_new_tokens
    if episode.max_new_tokens is not None:
        left = episode.max_new_tokens - len(turn.earlier_ids)
        limit = min(limit or left, left)
    return replace(turn, max_new_tokens=limit, stop=(*episode.stop, *turn.stop))
