"""Causal grouped-query attention, over packed sequences or a paged KV cache.

Training, prefill and decode give a token the same bits, because all their kernels keep the
reduction order that `softmax.py` describes.

`qkv` is one tensor, [tokens, KV heads, q_heads_per_kv + 2, D] BF16. Its third axis, of size
`group_heads`, holds a KV head's query heads, then its key, then its value. A "row" is one query
head of one token.
"""

from .cache import CacheWrite, PagedCache, append_to_cache
from .jobs import JOB_HEADER, DecodeTiling, max_jobs, plan_jobs
from .launch import decode_tiling, packed_attention, paged_attention
from .sequences import PREFIX_UNIT, Sequences

__all__ = [
    "JOB_HEADER",
    "PREFIX_UNIT",
    "CacheWrite",
    "DecodeTiling",
    "PagedCache",
    "Sequences",
    "append_to_cache",
    "decode_tiling",
    "max_jobs",
    "packed_attention",
    "paged_attention",
    "plan_jobs",
]
