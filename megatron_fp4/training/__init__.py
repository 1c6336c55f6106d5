"""The commands that train, evaluate, generate and score.

algorithms/ has what differs between `train`, `sft` and `distill`. `trainer` assembles a run for an
algorithm, and `steps` takes it from step to step.
"""
