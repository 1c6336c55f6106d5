"""Packed attention for sm_90, in Gluon.

A program is one warp that loads and two warpgroups that compute. They share each loaded block but
not their pace, so one's softmax runs under the other's GEMM. Plain Triton cannot say that.
"""

from .backward import attention_backward
from .forward import attention_forward

__all__ = ["attention_backward", "attention_forward"]
