"""Every patch of a Megatron or torch name, and the CPU host. Nothing else patches."""
