"""Draft with the learned drafter, from the hidden states of the policy's own forwards.

The drafter has one more layer of the policy's paged KV cache, under the same page table. After each
of the policy's forwards it reads the same positions, each with the token that follows it. So its
keys are shared, evicted and kept between turns exactly as the policy's are. Its output at a
sequence's last accepted position is kept, and the next step's chain of guesses starts from that.

Nothing in a decode step waits for the host, so a CUDA graph captures all of it.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_fp4.families.cache_layout import PAGE_TOKENS
from megatron_fp4.model.drafter import DraftModel
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.taps import gather_taps
from megatron_fp4.parallel import world
from megatron_fp4.sampler.batch import DecodeBatch
from megatron_fp4.sampler.cache import Cache
from megatron_fp4.sampler.capacity import Limits
from megatron_fp4.sampler.decode_buffers import AttentionJobs
from megatron_fp4_kernels.attention import CacheWrite, PagedCache, Sequences, paged_attention
from megatron_fp4_kernels.decoding.guesses import Guesses, Scores, choose_drafts, score_guesses
from megatron_fp4_kernels.decoding.steps import DecodeState, start_step
from megatron_fp4_kernels.vocabulary.sampling import sample


class LearnedDrafter:
    """Guesses the argmax of the drafter's logits plus the noise that the sampler will add.

    A sequence takes the n-grams' guesses instead while those have lately been right more often in
    it, as in copied text.
    """

    def __init__(self, model: DraftModel, limits: Limits, cache: Cache) -> None:
        self.model = model
        self._limits = limits
        self._cache = cache
        device, attention = world.device(), model.shape.attention
        kv_cache = model.policy.precision.kv_cache
        self._jobs = AttentionJobs(attention, 1, kv_cache, limits)
        # These have a row for each state slot, and a last one to which padding writes.
        slots = limits.sequences + 1
        self._outputs = model.flat.new_zeros(2, slots, model.shape.hidden_size)
        hits = torch.zeros(slots, 2, dtype=torch.int64, device=device)
        self._scores = Scores(torch.zeros(slots, device=device), hits)
        self._arange = torch.arange(slots, device=device)

    def reset(self) -> None:
        """Start a new rollout."""
        for tensor in self._scores:
            tensor.zero_()

    def hits(self) -> list[int]:
        """Return how often the first guess was right: the learned drafter's, and the n-grams'."""
        return self._scores.hits.sum(0).tolist()

    def load(self, batch: DecodeBatch) -> None:
        """Plan the attention of a multi-step decode, which has one query for each sequence."""
        self._jobs.load(batch, 1)

    def guess(
        self, state: DecodeState, state_slots: Tensor, ngrams: Tensor, temperature: float
    ) -> tuple[Tensor, Guesses]:
        """Return the chosen drafts, shaped as `ngrams` [rows, count] int64, and all guesses."""
        slots, positions = state_slots.long(), state.positions + 1
        hidden, normed = self._outputs[:, slots]
        chain = [self._pick(normed, state.seeds, positions, temperature)]
        for _ in range(1, ngrams.shape[1]):
            hidden, normed = self._extend(state, hidden, chain[-1])
            state, positions = state._replace(positions=positions), positions + 1
            chain.append(self._pick(normed, state.seeds, positions, temperature))
        guesses = Guesses(torch.stack(chain, 1), ngrams.contiguous())
        drafts = choose_drafts(guesses, self._scores.lead, slots)
        # The ranks compute the same guesses. But one that differed would corrupt the forward, so
        # the policy does not rely on that.
        groups = self.model.policy.pg_collection
        for group in (groups.tp, groups.pp):
            if group.size() > 1:
                dist.broadcast(drafts, group=group, group_src=0)
        return drafts, guesses

    def read_prefill(
        self, context: ForwardContext, page_table: Tensor, following: Tensor, last_rows: Tensor
    ) -> None:
        """Catch up with the prefill that ran in `context`.

        following: [tokens] int64, the token after each of its tokens.
        last_rows: [sequences] int64, the index of each sequence's last token.
        """
        assert context.cache is not None and context.cache.state_slots is not None
        cache = self._cache.drafter_layer(page_table)
        qkv, residual = self._cache_keys(context, cache, following)
        heads = paged_attention(qkv, context.sequences, self.model.shape.attention.scale, cache)
        outputs = self.model.after_attention(heads[last_rows], residual[last_rows])
        self._outputs.index_copy_(1, context.cache.state_slots.long(), torch.stack(outputs))

    def read_decode(
        self, context: ForwardContext, state: DecodeState, guesses: Guesses, sampled: Tensor
    ) -> None:
        """Catch up with the decode step that ran in `context`, and has advanced `state`.

        sampled: [rows, 1 + drafts] int64, the token that was sampled after each of its inputs.

        The keys after a wrong draft are wrong too, and the next step overwrites them.
        """
        assert context.cache is not None and context.cache.state_slots is not None
        state_slots, kv_lengths = context.cache.state_slots, context.sequences.kv_lengths
        accepted = score_guesses(
            guesses, self._scores, state_slots, sampled, kv_lengths, state.positions
        )
        cache = self._cache.drafter_layer(state.page_table)
        qkv, residual = self._cache_keys(context, cache, sampled.flatten())
        if sampled.shape[1] > 1:
            qkv, residual = qkv[accepted.last_rows], residual[accepted.last_rows]
        outputs = self._decode(qkv, residual, accepted.kv_lengths, cache)
        self._outputs.index_copy_(1, accepted.slots, torch.stack(outputs))

    def _cache_keys(
        self, context: ForwardContext, cache: PagedCache, following: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Cache the keys of a forward's tokens, and return their `qkv` and their residual."""
        assert context.cache is not None and context.taps is not None
        model = self.model
        taps = gather_taps(model.policy, context.taps, model.shape.taps, len(following))
        write = CacheWrite(cache, context.cache.pages, context.cache.slots)
        return model.before_attention(model.project(taps), following, context.positions, write)

    def _extend(self, state: DecodeState, hidden: Tensor, guess: Tensor) -> tuple[Tensor, Tensor]:
        """Read one `guess` for each row, at `state.positions`, and return the drafter's outputs.

        Its key goes where the policy is about to write, and `read_decode` then replaces it.
        """
        model, cache = self.model, self._cache.drafter_layer(state.page_table)
        limits = (self._limits.padding_page, model.policy.architecture.max_positions)
        inputs = start_step(state, guess[:, None], 1, PAGE_TOKENS, *limits)
        write = CacheWrite(cache, inputs.pages, inputs.slots)
        qkv, residual = model.before_attention(hidden, guess, inputs.positions, write)
        return self._decode(qkv, residual, inputs.kv_lengths, cache)

    def _decode(
        self, qkv: Tensor, residual: Tensor, kv_lengths: Tensor, cache: PagedCache
    ) -> tuple[Tensor, Tensor]:
        """Return the drafter's outputs for one token of each sequence, whose key is in `cache`."""
        sequences = Sequences(self._arange[: len(qkv) + 1], None, kv_lengths, self._jobs.table)
        heads = paged_attention(qkv, sequences, self.model.shape.attention.scale, cache)
        return self.model.after_attention(heads, residual)

    def _pick(self, normed: Tensor, seeds: Tensor, positions: Tensor, temperature: float) -> Tensor:
        """Return the token that the sampler would draw at `positions` from the drafter's logits."""
        logits, ids = self.model.logits(normed), self.model.token_ids
        if temperature == 0:
            return ids[logits[:, : len(ids)].argmax(1)]
        return sample(logits, seeds, positions, 1 / temperature, len(ids), ids)
