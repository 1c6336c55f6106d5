"""GRPO on NVFP4 mixture-of-experts models, with sampler and learner equal bit for bit."""
