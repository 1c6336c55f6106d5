"""Decide which sequences run in each step, and which pages of the KV cache they hold."""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from megatron.core.inference.sampling_params import SamplingParams

from megatron_fp4.compat.inference_engine import Engine
from megatron_fp4.families.cache_layout import PAGE_TOKENS
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.sampler.admission import Admission
from megatron_fp4.sampler.batch import Batch, DecodeBatch, DecodeShape, PrefillBatch, StepOutput
from megatron_fp4.sampler.capacity import Limits
from megatron_fp4.sampler.counts import SamplerCounts
from megatron_fp4.sampler.decode_plan import DecodePlanner
from megatron_fp4.sampler.sequence import Sequence


class Scheduler:
    """Admits, pages and preempts sequences. No other class uses Megatron's inference engine.

    A sequence is `waiting` until the cache is likely to hold it to its end. It is then `admitted`
    to the engine, which prefills it in chunks, shares its prefix and allocates its pages. If the
    pages run out, the engine evicts it, and it waits again at the head of the queue.

    All ranks of a replica make the same calls. Ranks `in_lockstep` exchange tokens in every layer,
    so they also agree on each step's kind and shape.
    """

    def __init__(
        self,
        policy: Policy,
        limits: Limits,
        admission: Admission,
        planner: DecodePlanner,
        stop_ids: tuple[int, ...],
        in_lockstep: bool,
    ) -> None:
        self.limits = limits
        self.waiting: deque[Sequence] = deque()
        self.admitted: dict[int, Sequence] = {}  # By the engine's request id.
        self.admission = admission
        self._planner = planner
        self._stop_ids = stop_ids
        self._in_lockstep = in_lockstep
        self._engine = Engine(
            policy,
            limits.pages,
            block_size_tokens=PAGE_TOKENS,
            max_requests=limits.sequences,
            max_tokens=limits.batch_tokens,
            max_sequence_length=limits.length + limits.drafts,
            enable_prefix_caching=admission.shares_prefixes,
        )
        self._context = self._engine.context

    @contextmanager
    def running(self, counts: SamplerCounts, multi_turn: bool) -> Iterator[None]:
        """Schedule one rollout, from an empty cache. What is unfinished at its end is dropped.

        With `multi_turn`, a finished sequence's pages stay in the prefix cache for its next turn.
        """
        self._counts = counts
        self._caches_responses = multi_turn and self.admission.shares_prefixes
        self._free_slots = list(range(self.limits.sequences))
        self._planner.reset()
        self._engine.resume()
        try:
            yield
            counts.prefix_tokens = self._context.prefix_cache_prefill_skipped_tokens
        finally:
            self.waiting.clear()
            self.admitted.clear()
            self._engine.suspend()

    @property
    def free_pages(self) -> int:
        """The pages that no sequence holds, with those that only the prefix cache remembers."""
        return self._context.kv_block_allocator.get_allocatable_count()

    def has_room(self, expected: int) -> bool:
        """Return whether another sequence might be admitted, after `expected` more are added."""
        return not self.waiting and expected < len(self._free_slots)

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > (longest := min(self.limits.length, self.limits.cache_tokens)):
            raise ValueError(
                f"A sequence may reach {sequence.max_length} tokens, "
                f"but the sampler was started for at most {longest}."
            )
        self.waiting.append(sequence)
        self._admit()

    def abort(self, keys: Collection[int]) -> None:
        """Drop the sequences with these keys between two steps, and free their pages."""
        self.waiting = deque(seq for seq in self.waiting if seq.key not in keys)
        decoding = self._sequences_in_context()
        if any(seq.key in keys for seq in decoding):
            # The context drops rows only at the end of a step, so the last step ends once more.
            self._rewind_to_last_token(decoding)
            self._end_step(decoding, [seq.key not in keys for seq in decoding])
        for request_id in [id_ for id_, seq in self.admitted.items() if seq.key in keys]:
            self._release(request_id)
        self._admit()

    def schedule(self) -> Batch:
        """Return a prefill if any admitted sequence has input to read, and else a decode."""
        context = self._context
        self._engine.schedule_waiting_requests()
        sequences = self._sequences_in_context()
        if (shape := self._plan_decode(sequences)) is not None:
            context.reserve_pages(shape.kv_lengths(sequences))
            return DecodeBatch(sequences, context.page_table, shape)
        query_lengths = context.request_query_lengths[: len(sequences)].tolist()
        tokens = sum(query_lengths)
        self._counts.prefilled_tokens += tokens - context.num_decode_requests
        return PrefillBatch(
            sequences,
            context.page_table,
            query_lengths,
            kv_lengths=context.get_active_sequence_lengths().long().numpy(),
            token_ids=context.token_to_input_ids[:tokens],
            positions=context.token_to_pos_ids[:tokens],
            write_pages=context.token_to_block_idx[:tokens],
        )

    def collect(self, batch: Batch, output: StepOutput) -> list[Sequence]:
        """Append the step's tokens to its sequences, and return those that have finished."""
        finished = []
        for row, (seq, count) in enumerate(zip(batch.sequences, output.counts, strict=True)):
            if count:
                new = output.tokens[row, :count].tolist(), output.logprobs[row, :count].tolist()
                length = seq.length
                seq.append(*new, self._stop_ids)
                self._counts.sampled_tokens += seq.length - length
            if seq.finish_reason:
                finished.append(seq)
                self.admission.record(seq.sampled_tokens, seq.finish_reason == "length")
                if self._caches_responses:
                    # The last token was sampled but never read, so it has no key.
                    self._engine.cache_pages(seq.token_ids[:-1], batch.page_table[row].tolist())
        if isinstance(batch, DecodeBatch):
            self._planner.observe(batch.shape, output, len(finished))
            self._counts.decode_steps += output.drafts.steps
            self._counts.decoded_tokens += int(output.counts.sum())
            self._rewind_to_last_token(batch.sequences)
        if batch.sequences:
            self._end_step(batch.sequences, [not seq.finish_reason for seq in batch.sequences])
        self._context.prefix_cache_lru_clock += 1
        self._admit()
        return finished

    def end_episode(self, rollout: Rollout) -> None:
        """Let a finished episode's own pages be reused before those of episodes that will go on."""
        if self._caches_responses:
            shared_pages = len(rollout.prompt_ids) // PAGE_TOKENS
            self._engine.mark_evictable(rollout.input_ids.tolist(), shared_pages)

    def _admit(self) -> None:
        while self.waiting and self._free_slots:
            together = [*self.admitted.values(), self.waiting[0]]
            if self.admitted and self.admission.peak_pages(together) >= self.limits.pages:
                return
            request_id = next(self._engine.request_counter)
            seq = self.admitted[request_id] = self.waiting.popleft()
            seq.state_slot = self._free_slots.pop()
            remaining = seq.max_length - seq.length
            params = SamplingParams(num_tokens_to_generate=remaining, termination_id=-1)
            self._engine.add_request(request_id, seq.token_ids, params)

    def _release(self, request_id: int) -> Sequence:
        seq = self.admitted.pop(request_id)
        self._free_slots.append(seq.state_slot)
        self._engine.drop_request(request_id)
        return seq

    def _plan_decode(self, sequences: list[Sequence]) -> DecodeShape | None:
        """Return the next decode's shape, or None if this rank or one in lockstep must prefill."""
        steps, rows, drafts = 0, 0, 0
        if not self._context.num_prefill_requests:
            steps, rows, drafts = self._planner.plan(sequences, self._context.can_reserve_pages)
        if self._in_lockstep:  # The fewest steps and drafts of any rank, and the most rows.
            steps, rows, drafts = map(abs, world.maximum(-steps, rows, -drafts))
        return DecodeShape(steps, rows, drafts) if steps else None

    def _end_step(self, sequences: list[Sequence], goes_on: list[bool]) -> None:
        """Have the context drop the rows that do not go on, and page the others' next token."""
        request_ids, mask = self._request_ids(), torch.tensor(goes_on)
        last_tokens = torch.tensor([seq.token_ids[-1] for seq in sequences])
        changes = self._context.update_requests(mask.byte(), last_tokens) or {}
        for request_id in request_ids[~mask].tolist():
            self._release(request_id)
        if (evicted := changes.get("evict_request_ids")) is not None:
            self._counts.evictions += len(evicted)
            self.waiting.extendleft(map(self._release, evicted.tolist()))

    def _rewind_to_last_token(self, sequences: list[Sequence]) -> None:
        """Tell the context that each sequence has the keys of all its tokens but the last."""
        self._context.set_kv_lengths(np.array([seq.length - 1 for seq in sequences], np.int64))

    def _sequences_in_context(self) -> list[Sequence]:
        return [self.admitted[request_id] for request_id in self._request_ids().tolist()]

    def _request_ids(self) -> torch.Tensor:
        return self._context.request_ids[: self._context.total_request_count].clone()
