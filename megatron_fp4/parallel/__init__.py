"""Process groups and collectives. In the forward they move data, and never sum it."""
