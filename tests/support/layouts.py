"""Compare layouts with one rank: `torchrun -m tests.support.layouts FILE TP,EP,PP...`."""

import sys
from itertools import product

import pytest
import torch
import torch.distributed as dist

from megatron_fp4 import UserError
from megatron_fp4.learner.forward import score
from megatron_fp4.learner.loss import Loss, distillation_loss
from megatron_fp4.parallel import world
from megatron_fp4.sampler import Sampler
from megatron_fp4.weights.shards import shards_of
from tests.support.models import (
    assert_packed_follow_parameters,
    backward,
    projections,
    reference_for,
    same_bits,
    trainer_for,
)
from tests.support.numbers import GPU
from tests.support.runs import random_requests, tiny_config

# Tied and odd-sized, so that PP shares the embedding and TP pads the vocabulary.
MODEL = ("model.tie_embeddings=true", "model.vocab_size=601", "learner.micro_batch_tokens=100")
# A dense reference, with another depth and width, and more unused rows in its vocabulary.
REFERENCE = ("model.family=llama", "model.layers=3", "model.hidden_size=32", "model.vocab_size=800")
REQUESTS = random_requests([70, 5, 21], copies=2, vocabulary=601)
GROUP = random_requests([6], copies=8)


def config_for(tp=1, ep=1, pp=1, *settings):
    layout = (f"parallel.tp={tp}", f"parallel.ep={ep}", f"parallel.pp={pp}", f"rollout.ep={ep}")
    return tiny_config(
        *MODEL, *layout, "rollout.max_batch_tokens=64", f"learner.recompute={tp > 1}", *settings
    )


def whole_gradients(learner):
    """After the reduce-scatter a rank holds only its slice of each gradient, so gather them."""
    for buffer in learner.wrapped.buffers + learner.wrapped.expert_parallel_buffers:
        for bucket in buffer.buckets:
            group = buffer.data_parallel_group
            own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
            dist.all_gather_into_tensor(bucket.grad_data, own, group=group)
    weights = {name: module.weight for name, module in learner.policy.named_weights()}
    return {name: w.main_grad.cpu().clone() for name, w in weights.items() if w.requires_grad}


def uneven_rollouts(sampler):
    """One replica finishes 19 tokens before another, and with four the rest have no prompt."""
    settings = tiny_config("rollout.max_new_tokens=20").rollout
    stop_ids = (int(sampler.generate(REQUESTS[2:3])[0].response_ids[0]),)
    return Sampler(sampler.policy, sampler.config, stop_ids).generate(
        [REQUESTS[2], REQUESTS[4]], settings
    )


def distilled(learner, rollouts):
    layout = learner.config.parallel
    reference = reference_for(
        learner.policy, config_for(layout.tp, layout.ep, layout.pp, *REFERENCE)
    )
    scores = learner.backward(rollouts, 1.0, distillation_loss(rollouts, 0.5), reference)
    assert same_bits(rollouts, scores)
    return {"kl": scores.kl, "loss": scores.sums["loss"], "kl gradients": whole_gradients(learner)}


def results(learner, sampler):
    rollouts = sampler.generate(REQUESTS)
    assert (sampler.counts.graph_replays > 0) == GPU or world.data_parallel_size() > 3
    assert same_bits(rollouts, backward(learner, rollouts))
    gradients = whole_gradients(learner)
    found = {"rollouts": rollouts, "gradients": gradients, "group": sampler.generate(GROUP)}
    return found | {"uneven": uneven_rollouts(sampler)} | distilled(learner, rollouts[2:5])


def check_failing_loss(learner, rollouts):
    """Only one micro-batch's loss fails, on the last stage, and yet every rank must raise."""

    def fail_once(output, lengths, marks):
        if marks.any():
            raise UserError("planted")
        return output.logprobs.sum(), {}

    with pytest.raises(UserError, match="planted"):
        learner.backward(rollouts, 1.0, Loss(fail_once, {"marks": [0, 1]}))


def check(expected, tp, ep, pp):
    learner, sampler = trainer_for(config_for(tp, ep, pp))
    policy, found = learner.policy, results(learner, sampler)
    for key in ("rollouts", "group", "uneven", "kl"):
        assert found[key] == expected[key], key
    assert same_bits(expected["rollouts"], score(policy, expected["rollouts"], 1.0, 40))
    assert abs(found["loss"] / expected["loss"] - 1) < 1e-6
    for shard, key in product(shards_of(policy), ("gradients", "kl gradients")):
        name = shard.parameter.name
        whole, ours = expected[key][name], found[key][name]
        share = whole[shard.rows]
        assert (ours[: len(share)] - share).norm() < 0.02 * whole.norm(), name
    assert (policy.traffic.dispatch_bytes > 0) == (ep > 1)

    norm = torch.cat([gradient.flatten() for gradient in expected["gradients"].values()]).norm()
    backward(learner, found["rollouts"])
    assert abs(learner.step(1e-2).grad_norm / norm - 1) < 0.01
    assert_packed_follow_parameters(policy)
    rollouts = sampler.generate(REQUESTS[2:])
    assert rollouts != found["rollouts"][2:]
    assert same_bits(rollouts, backward(learner, rollouts))

    check_failing_loss(learner, rollouts[:2])

    # With a zero router every token picks experts 0 and 1, and the other ranks get nothing.
    for layer in policy.decoder.layers:
        layer.mlp.router.weight.data.zero_()
    backward(learner, found["uneven"][1:])
    whole_gradients(learner)
    for module in projections(policy):
        is_used = torch.arange(4)[module.rows] < 2
        assert module.weight.main_grad.flatten(1).any(1).tolist() == is_used.tolist()


if __name__ == "__main__":
    one_rank = torch.load(sys.argv[1], weights_only=False)
    for layout in sys.argv[2:]:
        check(one_rank, *map(int, layout.split(",")))
        if world.gather(True) and world.rank() == 0:
            print("equal at", layout, flush=True)
