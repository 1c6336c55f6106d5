"""Run one forward through all pipeline stages, and sample the tokens that follow."""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.policy import Policy
from megatron_fp4_kernels.vocabulary.logprobs import token_logprobs
from megatron_fp4_kernels.vocabulary.sampling import sample, truncate


def next_tokens(
    policy: Policy,
    settings: SamplingConfig,
    tokens: Tensor,
    context: ForwardContext,
    rows: Tensor,
    seeds: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the tokens sampled after `tokens[rows]`, and their log-probs.

    `tokens` is [tokens] int64, and `rows` and `seeds` are [samples] int64. Every rank of the
    replica gets the result. Unlike Megatron's pipeline helpers, this never waits for the host.
    """
    pipeline = policy.pg_collection.pp
    if not policy.pre_process:
        shape = (len(tokens) // policy.pg_collection.tp.size(), 1, policy.architecture.hidden_size)
        received = tokens.new_empty(shape, dtype=torch.bfloat16)
        dist.recv(received, group=pipeline, group_src=pipeline.rank() - 1)
        policy.set_input_tensor(received)
    hidden = policy.hidden_states(tokens, context)
    if policy.post_process:
        logits, positions = policy.logits(hidden, rows), context.positions[rows] + 1
        sampled, logprobs = _sample(logits, seeds, positions, policy.architecture, settings)
    else:
        dist.send(hidden.contiguous(), group=pipeline, group_dst=pipeline.rank() + 1)
        sampled, logprobs = torch.empty_like(rows), torch.empty_like(rows, dtype=torch.float32)
    if pipeline.size() > 1:
        for result in (sampled, logprobs):
            dist.broadcast(result, group=pipeline, group_src=pipeline.size() - 1)
    return sampled, logprobs


def _sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    architecture: Architecture,
    settings: SamplingConfig,
) -> tuple[Tensor, Tensor]:
    """Return a token for each row of `logits`, and its log-prob before top-k and top-p.

    The noise is a function of `seeds` and the new tokens' `positions`, both [rows] int64. The
    log-prob comes from the operator that the learner uses.
    """
    scale = architecture.logit_scale(settings.temperature)
    vocab_size = architecture.vocab_size
    if settings.temperature == 0:
        tokens = logits[:, :vocab_size].argmax(1)
    else:
        allowed = logits
        if settings.top_k or settings.top_p < 1:
            allowed = truncate(logits, scale, vocab_size, settings.top_k, settings.top_p)
        tokens = sample(allowed, seeds, positions, scale, vocab_size)
    return tokens, token_logprobs(logits, tokens, scale, vocab_size)
