"""The device tensors of a multi-step decode, which its steps advance without the host."""

import numpy as np
import torch
from torch import Tensor

from megatron_fp4.families.attention import Attention
from megatron_fp4.families.cache_layout import PAGE_TOKENS
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.sampler.batch import DecodeBatch, DraftCounts, StepOutput
from megatron_fp4.sampler.capacity import Limits
from megatron_fp4.sampler.decode_plan import MAX_STEPS
from megatron_fp4_kernels.attention import JOB_HEADER, decode_tiling, max_jobs, plan_jobs
from megatron_fp4_kernels.decoding.steps import DecodeState
from megatron_fp4_kernels.runtime.sizes import KEY_SEGMENT, cdiv
from megatron_fp4_kernels.vocabulary.ngrams import CONTEXT


class AttentionJobs:
    """The work list of the decode kernel for one of `tp` shards of `attention`, in `table`."""

    def __init__(self, attention: Attention, tp: int, kv_cache: str, limits: Limits) -> None:
        kv_heads, device = attention.local_kv_heads(tp), world.device()
        heads = (kv_heads, attention.heads // tp // kv_heads, attention.head_dim)
        self._tiling = decode_tiling(device, *heads, is_fp8=kv_cache == "fp8")
        segments = cdiv(limits.page_table_width * PAGE_TOKENS, KEY_SEGMENT)
        width = self._tiling.job_tokens
        jobs = max_jobs(limits.sequences * segments * cdiv(1 + limits.drafts, width), self._tiling)
        self.table = torch.zeros(1 + jobs, JOB_HEADER + width, dtype=torch.int32, device=device)

    def load(self, batch: DecodeBatch, tokens_per_row: int) -> None:
        """Plan the jobs for all steps of `batch`."""
        kv_lengths = batch.shape.kv_lengths(batch.sequences)
        jobs = plan_jobs(batch.page_table, kv_lengths, tokens_per_row, PAGE_TOKENS, self._tiling)
        self.table[: len(jobs)].copy_(torch.from_numpy(jobs), non_blocking=True)


class DecodeBuffers:
    """Holds a row for each sequence, at fixed addresses, so that CUDA graphs stay valid.

    state: the tensors that the first and the last kernel of a step read and write.
    groups, state_slots: [rows], each sequence's attribute of that name.
    jobs: the work list of the attention kernel.
    is_stop: [vocabulary] bool.
    arange: 0, 1, 2, ..., up to the most tokens in a step.
    """

    def __init__(self, policy: Policy, limits: Limits, stop_ids: tuple[int, ...]) -> None:
        architecture, tp = policy.architecture, policy.config.tensor_model_parallel_size
        rows, tokens_per_row, device = limits.sequences, 1 + limits.drafts, world.device()

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        output_width = (MAX_STEPS + 1) * tokens_per_row
        self.state = DecodeState(
            seeds=zeros(rows),
            positions=zeros(rows),
            budgets=zeros(rows),
            written=zeros(rows),
            recent=zeros(rows, CONTEXT),
            page_table=zeros(rows, limits.page_table_width, dtype=torch.int32),
            tokens=zeros(rows, output_width),
            logprobs=zeros(rows, output_width, dtype=torch.float32),
            draft_counts=zeros(rows, len(DraftCounts._fields)),
        )
        self.groups = zeros(rows)
        self.state_slots = zeros(rows, dtype=torch.int32)
        self.jobs = AttentionJobs(architecture.attention, tp, policy.precision.kv_cache, limits)
        self.is_stop = zeros(architecture.vocab_size, dtype=torch.bool)
        self.is_stop[list(stop_ids)] = True
        self.arange = torch.arange(rows * tokens_per_row + 1, device=device)

    def load(self, batch: DecodeBatch) -> None:
        """Copy the batch into the first rows. The other rows get no budget, and so are padding."""
        state, sequences = self.state, batch.sequences
        self.jobs.load(batch, 1 + batch.shape.drafts)
        for tensor in (state.budgets, state.written, state.draft_counts):
            tensor.zero_()
        for tensor, values in (
            (state.seeds, [seq.request.seed for seq in sequences]),
            (state.positions, [seq.length - 1 for seq in sequences]),
            (state.budgets, [seq.max_length - seq.length for seq in sequences]),
            (state.recent, [seq.last_tokens(CONTEXT) for seq in sequences]),
            (state.page_table, batch.page_table),
            (self.groups, [seq.group for seq in sequences]),
            (self.state_slots, [seq.state_slot for seq in sequences]),
        ):
            if len(values):
                tensor[: len(values)].copy_(torch.from_numpy(np.asarray(values)), non_blocking=True)

    def all_finished(self) -> bool:
        """Return whether every row has stopped or spent its budget. This waits for the device."""
        return bool((self.state.written >= self.state.budgets).all())

    def read(self, rows: int) -> StepOutput:
        """Copy the results of the first `rows` rows to the host."""
        state = self.state
        tokens, logprobs, counts = (
            tensor[:rows].to("cpu", copy=True).numpy()
            for tensor in (state.tokens, state.logprobs, state.written)
        )
        return StepOutput(
            tokens, logprobs, counts, DraftCounts(*state.draft_counts.sum(0).tolist())
        )
