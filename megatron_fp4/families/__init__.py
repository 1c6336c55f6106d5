"""Describe each supported Hugging Face model family. Nothing here imports torch.

A family's file turns a `config.json` into an `Architecture`, which lists every layer and parameter.
The model, the weight loader, the sampler's cache and the planner are built from it.
"""
