"""The GPUs that `plan` knows, and how much of a GPU's memory a job may use."""

from megatron_fp4.plan.sizes import GIB

CARD_GIB = {"h100": 79, "h200": 139, "b200": 178, "b300": 267}
# An allowance for the CUDA context and NCCL's buffers, which torch's allocator does not count.
_OUTSIDE_TORCH_BYTES = 3 * GIB
# An allowance for the allocator's fragmentation during an update.
_FRAGMENTATION = 0.05
# The KV cache takes this share of the free memory. Prefill activations and logits need the rest.
CACHE_SHARE = 0.8


def rollout_limit(card_bytes: int) -> int:
    return card_bytes - _OUTSIDE_TORCH_BYTES


def update_limit(card_bytes: int) -> int:
    return int(rollout_limit(card_bytes) * (1 - _FRAGMENTATION))
