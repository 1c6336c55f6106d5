"""Packing, the loss, the optimizer step and checkpoints."""
