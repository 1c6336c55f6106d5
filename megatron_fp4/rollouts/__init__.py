"""Rollouts as they pass from the sampler to the learner: records, files and log-prob gaps."""
