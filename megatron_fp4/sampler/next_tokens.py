"""Draw tokens with keyed noise, and score them with the learner's own log-prob operator."""

from torch import Tensor

from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.families.architecture import Architecture
from megatron_fp4_kernels.vocabulary.logprobs import token_logprobs
from megatron_fp4_kernels.vocabulary.sampling import sample, truncate


def draw(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    architecture: Architecture,
    settings: SamplingConfig,
) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-prob before top-k and top-p.

    `seeds` and `positions`, those of the new tokens, are [rows] int64 and decide the noise.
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
