"""Export a model as a BF16 or NVFP4 Hugging Face folder, for serving."""
