"""Row-invariant operators for NVFP4 mixture-of-experts models: tensors in, tensors out."""
