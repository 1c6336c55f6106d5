"""BF16 and NVFP4 checkpoints for serving."""
