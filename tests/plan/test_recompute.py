"""What each level of recomputation keeps. As a module, this measures the peak on a GPU."""

import json
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_fp4 import load_config
from megatron_fp4.config.recompute import Recompute
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.packing import pack
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.plan.activations import Forward
from megatron_fp4.plan.card import rollout_limit
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.plan.recompute import Activations, describe_levels
from megatron_fp4.plan.sizes import GIB
from megatron_fp4.plan.stage import stages_of
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.weights.source import find_model
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from tests.support.models import backward, policy_for
from tests.support.numbers import GPU
from tests.support.runs import ROOT, run_module, tiny_config
from tests.support.shapes import QWEN3_30B_A3B

EXAMPLE = ROOT / "examples/qwen3-30b-a3b-8xh100.yaml"
# Four of the example's layers on one GPU, with the experts of one of its ranks.
ONE_GPU = (
    "model.layers=4 model.experts=16 model.vocab_size=38016 parallel.ep=1 optim.offload=false "
    "learner.micro_batch_tokens=22528"
)
CARDS_GIB = (22, 20, 18)


class Allocations(TorchDispatchMode):
    """Counts the bytes that operators have allocated inside the block, and that are still alive."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {x.untyped_storage() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        made = {x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)}
        self.storages |= made - given
        return result

    def alive(self):
        return sum(storage.nbytes() for storage in self.storages)


@pytest.mark.parametrize(
    "settings",
    [
        "precision.recipe=nvfp4",
        "precision.recipe=bf16",
        "model.family=llama",
        "model.family=qwen3_5_moe_text model.layers=4",
    ],
)
def test_a_forward_keeps_the_planned_bytes_at_each_level(monkeypatch, settings):
    monkeypatch.setattr("megatron_fp4.weights.load.choose_kernels", lambda _: None)
    if not GPU:  # The launchers allocate as they do on a GPU. What the kernels write is not needed.
        monkeypatch.setattr(
            "triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: 0
        )
    config = tiny_config(*settings.split())
    batch = pack([Rollout([1], [2] * 256, [])], [0], 1)

    def kept_bytes(level):
        levels = dict.fromkeys(policy.operators, level)
        context = ForwardContext(
            positions=batch.positions,
            sequences=batch.sequences,
            moe=policy.moe_context(),
            recompute=levels,
        )
        with Allocations() as allocations:
            hidden = policy.hidden_states(batch.tokens, context)
        assert hidden.requires_grad
        return allocations.alive()

    with using_path(KernelPath.BF16_CORES):
        policy = policy_for(config, trainable=True)
        kept_bytes(Recompute.NOTHING)  # The first forward also builds RoPE's table.
        kept = [kept_bytes(level) for level in Recompute]
    (stage,) = stages_of(policy.architecture, config, 1, trainable=True)
    plan = Activations(Forward(stage.sizes, 256, 1), stage.layers, 1, 0)
    planned = [plan.saved((level,) * len(stage.layers)) for level in Recompute]
    assert planned == pytest.approx(kept, rel=0.05)


def test_auto_fills_the_card_and_recomputes_attention_last():
    def plan(card_gib, setting="auto"):
        config = load_config(EXAMPLE, [*QWEN3_30B_A3B, f"learner.recompute={setting}"])
        cluster = Cluster(gpus_per_node=8, card_bytes=card_gib * GIB)
        return plan_memory(find_model(config.model).architecture, config, cluster)

    assert plan(267).stages == plan(267, "false").stages
    assert plan(40).stages == plan(40, "true").stages
    for card_gib, highest in ((120, "ROWWISE"), (100, "QKV"), (79, "GATE_UP"), (55, "LAYER")):
        found = plan(card_gib)
        levels = found.stages[0].recompute
        assert (max(levels), max(levels) - min(levels)) == (Recompute[highest], 1)
        assert 0.9 * found.update_limit < found.update_bytes < found.update_limit


@pytest.mark.gpu
def test_the_peak_under_auto_is_near_the_plan_and_within_the_card():
    # A separate process keeps other tests' tensors out of the peak.
    output = run_module("tests.plan.test_recompute").stdout
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert len(rows) == 2 * len(CARDS_GIB)
    for row in rows:
        assert row["plan"] == pytest.approx(row["peak"], rel=0.15), row
        assert row["peak"] < row["limit"] and row["same gradient"], row


def measure_peaks():
    """Print each update's peak in GiB, as if the GPU had the memory of each of the cards."""
    config = load_config(EXAMPLE, [*QWEN3_30B_A3B, *ONE_GPU.split()])
    learner = Learner(policy_for(config, trainable=True), config)
    whole_card = learner.recompute.card_bytes
    ids = np.random.default_rng(0).integers(config.model.vocab_size, size=22_528)

    def update(lengths, card_bytes):
        learner.recompute.card_bytes = card_bytes
        # With the allocator held to the card, fragmentation too would end in an error.
        share = rollout_limit(card_bytes) / whole_card if card_bytes else 1.0
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(share)
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        backward(learner, [Rollout([1], ids[:n], np.full(n, -10.5)) for n in lengths])
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated()
        gradients = (weight.main_grad.view(torch.int32) for weight in learner.policy.parameters())
        return seconds, peak, [int(gradient.sum(dtype=torch.int32)) for gradient in gradients]

    for lengths in ([22_528] * 2, [20_001, 15_003, 9_999, 7_001, 4_321, 2_222, 777]):
        *_, expected = update(lengths, None)
        for card_bytes in (int(size * GIB) for size in CARDS_GIB):
            plan = plan_memory(learner.policy.architecture, config, Cluster(card_bytes=card_bytes))
            seconds, peak, checksums = update(lengths, card_bytes)
            sizes = {"plan": plan.update_bytes, "peak": peak, "limit": plan.update_limit}
            row = {name: round(size / GIB, 2) for name, size in sizes.items()}
            row |= {"same gradient": checksums == expected, "seconds": round(seconds, 3)}
            row |= {"longest": lengths[0], "recomputes": describe_levels(plan.stages[0].recompute)}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    measure_peaks()
