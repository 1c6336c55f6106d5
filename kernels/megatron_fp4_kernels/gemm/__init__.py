"""Dense and grouped GEMMs. Each forward output is one FP32 sum over K ascending, never split."""
