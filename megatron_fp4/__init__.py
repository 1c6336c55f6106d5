"""GRPO on NVFP4 mixture-of-experts models, with sampler and learner equal bit for bit.

`__all__` is the stable Python interface, which docs/python.md describes. The rest is internal.
"""

from megatron_fp4.api import generate, math_reward, score, train, with_nvfp4_experts
from megatron_fp4.config.loading import load_config
from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError

__all__ = [
    "Config",
    "UserError",
    "generate",
    "load_config",
    "math_reward",
    "score",
    "train",
    "with_nvfp4_experts",
]
