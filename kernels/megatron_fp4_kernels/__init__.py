"""Batch-invariant operators for NVFP4 mixture-of-experts models, on plain tensors.

A token's forward result never depends on the other tokens of its batch. Each operator has a PyTorch
reference beside its Triton kernels, and `runtime/kernel_path.py` chooses between them.
"""
