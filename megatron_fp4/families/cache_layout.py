"""The tensors that a mixer caches while sampling.

The sampler allocates from these layouts and `plan` counts them, so the two cannot disagree.
"""

import math
from typing import NamedTuple

from megatron_fp4.families.dtypes import DTYPE_BYTES
from megatron_fp4_kernels.runtime.sizes import KEY_BLOCK

PAGE_TOKENS = KEY_BLOCK


class CacheTensor(NamedTuple):
    """One page or one slot of a cache tensor. `dtype` is torch's name for it."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


class CacheLayout(NamedTuple):
    """One layer's cache on one rank. Tensors are in the order of the kernels' address table.

    page: what it stores for every PAGE_TOKENS tokens of a sequence, as attention does.
    slot: what it stores once for a running sequence of any length, as a delta-net does.
    """

    page: tuple[CacheTensor, ...] = ()
    slot: tuple[CacheTensor, ...] = ()

    @property
    def page_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.page)

    @property
    def slot_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.slot)
