"""The NVFP4 and FP8 formats, their quantisers, and the layouts of packed weights."""
