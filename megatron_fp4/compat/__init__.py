"""All patches of Megatron and torch, and all uses of their private names."""
