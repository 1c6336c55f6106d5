"""A run's checkpoints. They hold the same tensors at every parallel layout."""
