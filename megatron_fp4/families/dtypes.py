"""The bytes of one element in each number format."""

FP8, BF16, FP32 = 1, 2, 4
# A 4-bit code, and an 8-bit scale for each block of 16.
NVFP4 = 4.5 / 8
# Keyed by torch's names for the dtypes.
DTYPE_BYTES = {"float8_e4m3fn": FP8, "bfloat16": BF16, "float32": FP32}
