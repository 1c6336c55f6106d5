"""Start the FP32 master weights at random points of their BF16 rounding intervals.

A master that is copied from a BF16 weight lies at the middle of the range that rounds to it. The
forward then sees no update until their sum reaches half a BF16 step. Adam moves all weights about
equally fast, so many cross at once, each by twice that sum, and a short run first stalls and then
overshoots. From a uniform start, the BF16 weights follow the masters without bias from step 1.
"""

import torch
from torch import Tensor

from megatron_fp4.compat.torch_adam import adam_shards
from megatron_fp4.learner.learner import Learner
from megatron_fp4.parallel import world
from megatron_fp4.seeds import derive_seed
from megatron_fp4.weights.shards import shards_of

# Each range of this many elements of a whole weight has its own seed, at every parallel layout.
_BLOCK = 1 << 18
_BF16_SIGNIFICANT_BITS = 8


@torch.no_grad()
def dither_master_weights(learner: Learner, seed: int) -> None:
    """Redraw the masters of a learner that has taken no step. No BF16 weight changes."""
    shards = {shard.weight: shard for shard in shards_of(learner.policy)}
    generator = torch.Generator(world.device())
    for weight, offset, state in adam_shards(learner.optimizer):
        if weight.dtype != torch.bfloat16:
            continue
        masters, parameter = state["param"], shards[weight].parameter
        first = shards[weight].rows.start * parameter.row_size + offset
        for start in range(first - first % _BLOCK, first + len(masters), _BLOCK):
            generator.manual_seed(derive_seed(seed, "masters", parameter.name, start))
            uniform = torch.rand(_BLOCK, generator=generator, device=world.device())
            own = masters[max(start - first, 0) : start + _BLOCK - first]
            uniform = uniform[max(first - start, 0) :][: len(own)]
            own.copy_(_within_rounding(own.to(uniform.device), uniform))


def _within_rounding(values: Tensor, uniform: Tensor) -> Tensor:
    """Move FP32 `values`, which are exact in BF16, by up to half a BF16 step. Zeros stay."""
    moved = values + torch.ldexp(uniform - 0.5, values.frexp().exponent - _BF16_SIGNIFICANT_BITS)
    # Just below a power of two the steps are half as long, so a draw may round to another value.
    return torch.where(moved.bfloat16() == values, moved, values)
