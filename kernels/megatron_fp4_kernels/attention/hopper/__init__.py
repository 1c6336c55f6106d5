"""Attention for sm_90, in Gluon, with explicit pipelines and warp specialisation."""

from .backward import attention_backward
from .decode import attend_segments
from .forward import attention_forward

__all__ = ["attend_segments", "attention_backward", "attention_forward"]
