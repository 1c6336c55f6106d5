"""SplitMix64 as a hash of a key and a counter, with equal results in NumPy and in kernels."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import ArrayLike, NDArray

_STEP = tl.constexpr(0x9E3779B97F4A7C15)
_FIRST = tl.constexpr(0xBF58476D1CE4E5B9)
_SECOND = tl.constexpr(0x94D049BB133111EB)


def mix_on_host(key: ArrayLike, counter: ArrayLike) -> NDArray[np.uint64]:
    steps = np.asarray(counter).astype(np.uint64) + np.uint64(1)
    x = np.asarray(key).astype(np.uint64) + steps * np.uint64(_STEP.value)
    x = (x ^ x >> np.uint64(30)) * np.uint64(_FIRST.value)
    x = (x ^ x >> np.uint64(27)) * np.uint64(_SECOND.value)
    return x ^ x >> np.uint64(31)


@triton.jit
def mix(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Hash a 64-bit `key` and an integer `counter` to a uint64."""
    x = key.to(tl.uint64, bitcast=True) + (counter + 1).to(tl.uint64) * _STEP
    x = (x ^ x >> 30) * _FIRST
    x = (x ^ x >> 27) * _SECOND
    return x ^ x >> 31
