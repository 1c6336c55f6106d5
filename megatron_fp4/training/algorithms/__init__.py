"""The training algorithms, one in each file. Each implements `training.trainer.Algorithm`."""
