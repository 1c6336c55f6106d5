"""Megatron's DynamicInferenceEngine over the policy."""

from megatron_fp4.sampler.sampler import Sampler

__all__ = ["Sampler"]
