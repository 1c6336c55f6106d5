"""Loading and saving weights: random ones, Hugging Face folders and a run's checkpoints."""
