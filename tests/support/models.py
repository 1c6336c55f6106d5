"""The product's objects for a config, and the comparisons that many tests make."""

import numpy as np
import torch

from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.learner.reference import Reference
from megatron_fp4.parallel import world
from megatron_fp4.sampler import Sampler
from megatron_fp4.weights.load import load_policy, load_reference
from megatron_fp4.weights.source import find_model
from megatron_fp4_kernels.formats.nvfp4 import global_scale_for, quantize_reference


def policy_for(config, trainable=False):
    return load_policy(find_model(config.model), config, trainable=trainable)


def trainer_for(config):
    learner = Learner(policy_for(config, trainable=True), config)
    return learner, Sampler(learner.policy, config.rollout, ())


def reference_for(policy, config):
    """Return the model of `config` as the reference of `policy`."""
    return Reference(load_reference(find_model(config.model), config, policy), policy)


def admit_everything(sampler):
    """Turn off the admission check, so that a small cache has to evict."""
    sampler.admission.peak_pages = lambda sequences: 0


def backward(learner, rollouts, advantages=None):
    config = learner.config
    advantages = advantages or [(-1.0) ** index for index in range(len(rollouts))]
    examples = [Example(*pair) for pair in zip(rollouts, advantages, strict=True)]
    loss = policy_loss(examples, config.algorithm, config.rollout.max_new_tokens)
    return learner.backward(rollouts, config.rollout.temperature, loss)


def same_bits(rollouts, scores):
    """Whether the log-probs are the same, in whichever replica computed them."""
    sampled = np.concatenate([rollout.logprobs for rollout in rollouts])
    learned = world.merge({i: row for i, row in enumerate(scores.logprobs) if len(row)})
    return len(sampled) > 0 and np.array_equal(sampled, np.concatenate(learned))


def projections(policy):
    return [module for module in policy.modules() if getattr(module, "packed", None)]


def packed_codes(policy):
    return torch.cat([p.packed.load().codes.flatten() for p in projections(policy)]).cpu()


def assert_packed_follow_parameters(policy):
    for projection in projections(policy):
        weight, packed = projection.weight.detach().cpu(), projection.packed.load()
        global_scale = global_scale_for(weight.abs().amax((1, 2))).repeat_interleave(
            weight.shape[1]
        )
        expected = quantize_reference(weight.flatten(0, 1), global_scale)
        assert torch.equal(packed.codes.cpu(), expected.codes)
        assert torch.equal(packed.scales.float().cpu(), expected.scales.float())
        assert torch.equal(packed.global_scale.cpu(), global_scale)
