"""Predict each rank's memory from a config. Nothing here imports torch.

The `plan` command prints the prediction. Loading a model follows it too, to place each parameter
and to choose the sampler's EP size.
"""
