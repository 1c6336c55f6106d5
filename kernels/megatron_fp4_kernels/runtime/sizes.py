"""Block sizes and integer arithmetic. This module imports no torch, so the planner can use it.

KEY_BLOCK, KEY_SEGMENT, DELTA_CHUNK and VOCABULARY_CHUNK fix a reduction order, so changing one
changes the forward's bits. The functions replace Triton's, which take microseconds a call.
"""

# Attention's online softmax takes keys in blocks of this size, at fixed absolute positions.
KEY_BLOCK = 64
# The softmax restarts at each segment of this many keys, so decode can split a sequence's keys.
KEY_SEGMENT = 512
# The delta rule takes tokens in chunks of this size, at fixed absolute positions. The forward's
# chunks are short because each decode step recomputes the unfinished one.
DELTA_CHUNK, DELTA_BACKWARD_CHUNK = 16, 64
# The log-softmax sums the vocabulary in chunks of this size.
VOCABULARY_CHUNK = 256
# The most elements that the LM head holds at a time, by device type: half a GiB of FP32 logits and
# 2 GiB of their BF16 gradients. The CPU reference computes in float64, so it takes fewer.
LOGITS_AT_ONCE = {"cuda": 1 << 27, "cpu": 1 << 24}
LOGIT_GRADIENTS_AT_ONCE = {"cuda": 1 << 30, "cpu": 1 << 24}


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return cdiv(count, multiple) * multiple


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
