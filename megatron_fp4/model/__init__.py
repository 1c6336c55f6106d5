"""The policy, its Megatron modules, and the layer specs that compose them."""
