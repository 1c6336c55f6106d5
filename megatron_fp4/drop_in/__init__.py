"""Our W4A4 experts inside Megatron's stock MoE layer, for users with their own training loop."""
