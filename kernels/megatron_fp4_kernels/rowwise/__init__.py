"""Operators that act on each token alone: norms, RoPE, biases, gates and the residual add."""
