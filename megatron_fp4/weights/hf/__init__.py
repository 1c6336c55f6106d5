"""Read and write Hugging Face folders: safetensors in BF16 or in ModelOpt's NVFP4."""
