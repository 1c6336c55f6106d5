import gc
import json
import sys

import pytest
import torch

from megatron_fp4 import load_config
from megatron_fp4.compat.torch_adam import adam_shards
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.plan.sizes import GIB
from megatron_fp4.sampler import Sampler, capacity
from megatron_fp4.weights.load import load_policy, load_reference
from megatron_fp4.weights.source import find_model
from tests.support.runs import random_requests, run_module, tiny_config

SHAPES = {
    # Qwen3-30B-A3B's layers with fewer experts: mostly weights and optimizer state.
    "wide": "model.layers=2 model.hidden_size=2048 model.heads=32 model.kv_heads=4 "
    "model.head_dim=128 model.experts=32 model.top_k=8 model.expert_width=768 "
    "model.vocab_size=32000 data.max_prompt_tokens=480 rollout.prompts_per_step=8 "
    "learner.recompute=true",
    # Granite's layers with fewer experts: mostly activations, and a KV cache as large.
    "deep": "model.layers=12 model.hidden_size=1024 model.heads=16 model.kv_heads=8 "
    "model.head_dim=64 model.experts=16 model.top_k=4 model.expert_width=512 "
    "model.vocab_size=49155 model.tie_embeddings=true data.max_prompt_tokens=2016 "
    "rollout.prompts_per_step=16 learner.micro_batch_tokens=16384",
}
SHAPES["offloaded"] = f"{SHAPES['wide']} optim.offload=true"
SHAPES["frozen"] = f"{SHAPES['wide']} model.layers=8 learner.freeze=[*.gate_up.*,*.down.*]"
SHAPES["lora"] = f"{SHAPES['wide']} model.layers=8 lora.rank=16"


def plan_of(config, ranks=1):
    return plan_memory(find_model(config.model).architecture, config, Cluster(gpus_per_node=ranks))


def shape_config(name):
    common = "rollout.group_size=4 rollout.max_new_tokens=32 rollout.ignore_eos=true"
    return load_config(None, f"{SHAPES[name]} {common}".split())


def measure_peaks(config):
    """Return the second step's peak memory, which excludes loading and the kernels' self-check."""
    policy = load_policy(find_model(config.model), config, trainable=True)
    learner, sampler = Learner(policy, config), Sampler(policy, config.rollout, ())
    # No two requests share a prompt, since the plan is for the worst case.
    responses = config.rollout.prompts_per_step * config.rollout.group_size
    lengths = [config.data.max_prompt_tokens] * responses
    requests = random_requests(lengths, vocabulary=config.model.vocab_size)
    for _ in range(2):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        rollouts = sampler.generate(requests)
        peaks = {"rollout": torch.cuda.max_memory_allocated()}
        torch.cuda.reset_peak_memory_stats()
        examples = [Example(rollout, 1.0) for rollout in rollouts]
        loss = policy_loss(examples, config.algorithm, config.rollout.max_new_tokens)
        learner.backward(rollouts, 1.0, loss)
        learner.step(config.optim.lr)
        peaks["update"] = torch.cuda.max_memory_allocated()
    return peaks


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_the_plan_is_within_15_percent_of_the_peak_on_a_gpu(name, capsys):
    # A separate process keeps other tests' tensors out of the peak.
    output = run_module("tests.plan.test_memory", name).stdout
    measured, plan = json.loads(output.splitlines()[-1]), plan_of(shape_config(name))
    planned = {"update": plan.update_bytes, "rollout": plan.rollout_bytes}
    with capsys.disabled():
        for phase, size in planned.items():
            print(f"\n{name} {phase}: plan {size / GIB:.2f} GiB, peak {measured[phase] / GIB:.2f}")
    assert planned == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("precision.kv_cache=fp8", "reference.recipe=nvfp4"),
        ("lora.rank=3", "precision.bf16_last_layers=1", "reference.recipe=nvfp4"),
        ("model.tie_embeddings=true", "precision.bf16_last_layers=1", "learner.freeze=*.down.*"),
    ],
)
def test_planned_weights_gradients_and_kv_cache_equal_the_real_tensors_bytes(settings):
    config = tiny_config("algorithm.kl_coef=0.1", *settings)
    source = find_model(config.model)
    policy = load_policy(source, config, trainable=True)
    reference = load_reference(source, config, policy)
    learner = Learner(policy, config)
    sampler = Sampler(policy, config.rollout, ())
    with sampler.running(capacity.Capacity(requests=12, tokens=38), config.rollout):
        cache_bytes = sampler.runner.cache.nbytes

    def packed_bytes(model):
        stacks = [module.packed for _, module in model.named_weights() if module.packed]
        return sum(part.nbytes for s in stacks for part in (s.load().codes, s.load().scales))

    state = [tensor for *_, shard in adam_shards(learner.optimizer) for tensor in shard.values()]
    real = {
        "BF16 weights": sum(p.nbytes for p in policy.parameters()),
        "NVFP4 experts": packed_bytes(policy),
        "FP32 gradients": sum(p.main_grad.nbytes for p in policy.parameters() if p.requires_grad),
        "master weights and Adam": sum(tensor.nbytes for tensor in state),
        "KL reference": reference.head_weight.nbytes,
        "KV cache": cache_bytes,
    }
    plan = plan_of(config)
    planned = plan.stages[0].update | plan.stages[0].rollout
    planned["BF16 weights"] += plan.host["frozen experts"]  # On a CPU, host and device are one.
    planned["BF16 weights"] += planned.get("LoRA adapters", 0)
    assert {name: planned[name] for name in real} == real
    assert "KL reference" not in plan.stages[0].rollout
    weights = sum(p.nbytes for p in reference.parameters()) + packed_bytes(reference)
    in_bf16 = {name: m.weight for name, m in reference.named_weights() if m.packed is None}
    adapted = [name for name, module in policy.named_weights() if module.lora]
    weights -= sum(in_bf16[name].nbytes for name in adapted if name in in_bf16)
    assert plan.host["KL reference"] == weights + 12 * 38 * 64 * 2  # Hidden states in BF16.


def test_a_reference_that_outweighs_the_gradients_sets_the_updates_peak():
    config, cluster = tiny_config(), Cluster()
    small, large = (
        find_model(c.model).architecture for c in (config, tiny_config("model.layers=200"))
    )
    plan = plan_memory(small, config, cluster, large)
    weights = sum(2 * parameter.size for parameter in large.parameters.values())
    assert plan.peaks_in_reference
    assert plan.stages[0].update["KL reference"] == pytest.approx(weights, rel=0.01)
    assert plan.rollout_bytes == plan_memory(small, config, cluster).rollout_bytes


def test_the_optimizer_state_summed_over_ranks_is_the_same_at_every_layout():
    def total(ranks, *layout):
        stages = plan_of(tiny_config("model.vocab_size=512", *layout), ranks).stages
        return (
            sum(stage.update["master weights and Adam"] for stage in stages) * ranks / len(stages)
        )

    assert total(8, "parallel.pp=2", "parallel.ep=2") == total(4, "parallel.ep=4") == total(1)


def test_a_pipeline_stage_saves_activations_for_each_micro_batch_in_flight():
    shape = ("model.layers=4", "model.vocab_size=512", "learner.micro_batch_tokens=37")
    stages = plan_of(tiny_config(*shape, "parallel.pp=4"), 4).stages
    saved = [stage.update["saved activations"] for stage in stages]
    assert [size / saved[-1] for size in saved] == pytest.approx([4, 3, 2, 1], rel=1e-4)


if __name__ == "__main__":
    print(json.dumps(measure_peaks(shape_config(sys.argv[1]))))
