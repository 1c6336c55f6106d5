"""The inference side: schedules requests with Megatron's engine, and runs them on the policy."""

from megatron_fp4.sampler.sampler import Sampler

__all__ = ["Sampler"]
