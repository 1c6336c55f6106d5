"""Run a scheduled batch on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.families.cache_layout import PAGE_TOKENS
from megatron_fp4.model.drafter import DraftModel
from megatron_fp4.model.forward_context import ForwardContext, MoEContext
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.parallel.dispatcher import PaddedDispatcher
from megatron_fp4.sampler.batch import Batch, DecodeBatch, DecodeShape, PrefillBatch, StepOutput
from megatron_fp4.sampler.cache import Cache
from megatron_fp4.sampler.capacity import Limits
from megatron_fp4.sampler.counts import SamplerCounts
from megatron_fp4.sampler.decode_buffers import DecodeBuffers
from megatron_fp4.sampler.drafters import Drafter
from megatron_fp4.sampler.drafters.learned import LearnedDrafter
from megatron_fp4.sampler.expert_placement import ExpertPlacement, weight_tensors
from megatron_fp4.sampler.graphs import StepGraphs
from megatron_fp4.sampler.next_tokens import next_tokens
from megatron_fp4_kernels.attention import Sequences
from megatron_fp4_kernels.decoding.steps import DecodeState, finish_step, start_step
from megatron_fp4_kernels.runtime.kernel_path import to_device
from megatron_fp4_kernels.runtime.sizes import round_up

# With fixed shapes under expert parallelism, the combine has room for this many times an even
# share of the rows. An overflow doubles the factor, and so many decodes without one halve it.
_MIN_CAPACITY_FACTOR = 2
_DECODES_BEFORE_SHRINKING = 16


class ModelRunner:
    """Runs a prefill or a multi-step decode, and owns the cache's memory and the CUDA graphs.

    With `fixed_shapes` no decode step waits for the host, and on a GPU each runs from a graph.
    """

    def __init__(
        self,
        policy: Policy,
        limits: Limits,
        experts: ExpertPlacement,
        drafter: Drafter | None,
        draft_model: DraftModel | None,
        stop_ids: tuple[int, ...],
        fixed_shapes: bool,
    ) -> None:
        self.policy = policy
        self.cache = Cache(policy, limits.drafts, draft_model.shape if draft_model else None)
        self._limits = limits
        self._experts = experts
        self._drafter = drafter
        self._learned = LearnedDrafter(draft_model, limits, self.cache) if draft_model else None
        self._fixed_shapes = fixed_shapes
        self._buffers = DecodeBuffers(policy, limits, stop_ids)
        self._overflow = torch.zeros(1, dtype=torch.int32, device=world.device())
        self._graphs = StepGraphs(policy.traffic)
        self._weight_addresses: list[int] = []

    @contextmanager
    def running(self, settings: SamplingConfig, counts: SamplerCounts) -> Iterator[None]:
        """Hold the cache for one rollout. Every rank must enter."""
        self._settings, self._counts = settings, counts
        self._capacity_factor, self._decodes_since_overflow = _MIN_CAPACITY_FACTOR, 0
        self._drop_stale_graphs()
        self._graphs.replays = 0
        self.policy.eval()
        if self._drafter is not None:
            self._drafter.reset()
        if self._learned is not None:
            self._learned.reset()
        try:
            self.cache.allocate(self._limits.pages, self._limits.sequences)
            yield
            counts.graph_replays = self._graphs.replays
            if self._learned is not None:
                counts.learned_hits, counts.ngram_hits = self._learned.hits()
        finally:
            self.cache.free()

    @torch.inference_mode()
    def run(self, batch: Batch) -> StepOutput:
        """Sample the batch's next tokens. An empty batch only serves other ranks' experts."""
        output = self._decode(batch) if isinstance(batch, DecodeBatch) else self._prefill(batch)
        if self._drafter is not None and batch.sequences:
            self._drafter.observe(batch.sequences, output)
        return output

    def _prefill(self, batch: PrefillBatch) -> StepOutput:
        sequences, count = batch.sequences, len(batch.token_ids)
        padded = round_up(max(count, 1), self.policy.config.tensor_model_parallel_size)

        def pad(values: Tensor, value: int = 0) -> Tensor:
            return _upload(F.pad(values.long(), (0, padded - count), value=value))

        cu_seqlens = [0, *accumulate(batch.query_lengths)]
        positions, page_table = pad(batch.positions), _upload(batch.page_table)
        context = ForwardContext(
            positions=positions,
            sequences=Sequences(
                _upload(cu_seqlens, torch.int32),
                batch.query_lengths,
                _upload(batch.kv_lengths, torch.int32),
            ),
            cache=self.cache.step(
                page_table,
                pad(batch.write_pages, self._limits.padding_page),
                positions % PAGE_TOKENS,
                _upload([seq.state_slot for seq in sequences], torch.int32),
            ),
            moe=self._experts.context,
            padding=torch.arange(padded, device=positions.device) >= count,
            fused=self.policy.can_fuse(),
            taps=self._empty_taps(),
        )
        last_rows = _upload([end - 1 for end in cu_seqlens[1:]] or [0])
        seeds = _upload([seq.request.seed for seq in sequences] or [0])
        inputs = pad(batch.token_ids)
        results = next_tokens(self.policy, self._settings, inputs, context, last_rows, seeds)
        tokens, logprobs = (result[: len(sequences), None].cpu().numpy() for result in results)
        if self._learned is not None and sequences:
            following = pad(_following_tokens(batch, tokens[:, 0].tolist()))
            self._learned.read_prefill(context, page_table, following, last_rows)
        # The token that follows a chunk in the middle of a prompt is dropped.
        has_read_all = batch.kv_lengths == [seq.length for seq in sequences]
        return StepOutput(tokens, logprobs, has_read_all.astype(np.int64))

    def _decode(self, batch: DecodeBatch) -> StepOutput:
        """Advance every sequence by at least one token."""
        while True:
            self._buffers.load(batch)
            if self._learned is not None:
                self._learned.load(batch)
            self._overflow.zero_()
            self._run_decode_steps(batch.shape)
            has_overflowed = bool(self._overflow)
            self._adjust_capacity_factor(has_overflowed)
            # All ranks see an overflow in the same step. If that was the first, all start again.
            if not has_overflowed or world.maximum(bool(self._buffers.state.written.any()))[0]:
                return self._buffers.read(len(batch.sequences))

    def _run_decode_steps(self, shape: DecodeShape) -> None:
        moe, settings, capacity_factor = self._experts.context, self._settings, None
        in_lockstep = moe.dispatcher.transport.size > 1
        if self._fixed_shapes and in_lockstep:
            capacity_factor = self._capacity_factor
            padded = PaddedDispatcher(
                moe.dispatcher.transport,
                self.policy.traffic,
                capacity_factor=capacity_factor,
                overflow=self._overflow,
            )
            moe = MoEContext(moe.weights, padded)
        sampling = (settings.temperature, settings.top_k, settings.top_p)
        graph_key = (shape.rows, shape.drafts, capacity_factor, sampling)
        step = partial(self._decode_step, shape, moe)
        for _ in range(shape.steps):
            if self._fixed_shapes and world.device().type == "cuda":
                self._graphs.run(graph_key, step)
                continue
            step()
            if not in_lockstep and self._buffers.all_finished():
                break

    def _decode_step(self, shape: DecodeShape, moe: MoEContext) -> None:
        """Sample each unfinished row's next token, and one more for each draft that it confirms."""
        buffers, rows, tokens_per_row = self._buffers, shape.rows, 1 + shape.drafts
        state = DecodeState(*(tensor[:rows] for tensor in buffers.state))
        guesses = state.recent[:, :0]
        if self._drafter is not None:
            # A step without drafts still makes one guess, to measure whether drafts would pay.
            history = (buffers.groups[:rows], state.seeds, state.recent, state.positions)
            guesses = self._drafter.guess(*history, max(shape.drafts, 1))
        state_slots, learned = buffers.state_slots[:rows], self._learned
        if learned is not None:
            temperature = self._settings.temperature
            guesses, sources = learned.guess(state, state_slots, guesses, temperature)
        max_positions = self.policy.architecture.max_positions
        inputs = start_step(
            state, guesses, tokens_per_row, PAGE_TOKENS, self._limits.padding_page, max_positions
        )
        arange = buffers.arange[: rows * tokens_per_row + 1]
        context = ForwardContext(
            positions=inputs.positions,
            sequences=Sequences(
                arange[::tokens_per_row], None, inputs.kv_lengths, buffers.jobs.table
            ),
            cache=self.cache.step(state.page_table, inputs.pages, inputs.slots, state_slots),
            moe=moe,
            padding=inputs.padding,
            fused=self.policy.can_fuse(),
            taps=self._empty_taps(),
        )
        tokens, logprobs = next_tokens(
            self.policy, self._settings, inputs.tokens, context, arange[:-1], inputs.seeds
        )
        # Once any rank has dropped an expert's row, no rank keeps a token.
        if isinstance(moe.dispatcher, PaddedDispatcher) and world.size() > 1:
            dist.all_reduce(self._overflow, dist.ReduceOp.MAX)
        by_row = tokens.view(rows, tokens_per_row), logprobs.view(rows, tokens_per_row)
        finish_step(state, guesses, *by_row, buffers.is_stop, self._overflow)
        if learned is not None:
            learned.read_decode(context, state, sources, by_row[0])

    def _empty_taps(self) -> dict[int, Tensor | None] | None:
        return dict.fromkeys(self._learned.model.shape.taps) if self._learned else None

    def _adjust_capacity_factor(self, has_overflowed: bool) -> None:
        self._decodes_since_overflow = 0 if has_overflowed else self._decodes_since_overflow + 1
        if has_overflowed:
            self._counts.overflows += 1
            self._capacity_factor *= 2
        elif self._decodes_since_overflow % _DECODES_BEFORE_SHRINKING == 0:
            self._capacity_factor = max(self._capacity_factor // 2, _MIN_CAPACITY_FACTOR)

    def _drop_stale_graphs(self) -> None:
        """Graphs hold addresses, but DDP moves the parameters, and gathered experts are new."""
        layers = self._experts.weights.values()
        experts = (t for layer in layers for weights in layer for t in weight_tensors(weights))
        addresses = [tensor.data_ptr() for tensor in (*self.policy.parameters(), *experts)]
        if world.maximum(addresses != self._weight_addresses)[0]:
            self._graphs.clear()
            self._weight_addresses = addresses


def _following_tokens(batch: PrefillBatch, sampled: list[int]) -> Tensor:
    """Return the token after each of the batch's, given the one `sampled` after each sequence."""
    following = batch.token_ids.roll(-1)
    ends = zip(batch.sequences, batch.kv_lengths.tolist(), sampled, strict=True)
    last = [seq.token_ids[end] if end < seq.length else token for seq, end, token in ends]
    following[np.cumsum(batch.query_lengths) - 1] = following.new_tensor(last)
    return following


def _upload(values: Tensor | np.ndarray | list[int], dtype: torch.dtype | None = None) -> Tensor:
    return to_device(torch.as_tensor(values, dtype=dtype), world.device())
