"""The gated delta-net, over packed sequences or from a request's cached state.

Training, prefill and decode launch the same compiled kernels, and so give the same bits.

`qkv` is one tensor, [tokens, key heads, 2 + values_per_key, D] BF16. Its third axis holds a key
head's query, then its key, then its value heads.
"""

from .convolution import short_convolution
from .gates import delta_gates
from .launch import delta_rule
from .state import CHUNK, Placement, StateCache

__all__ = ["CHUNK", "Placement", "StateCache", "delta_gates", "delta_rule", "short_convolution"]
