"""The two expert GEMMs, and the whole MoE layer, against `torch._grouped_mm` in BF16.

Every expert gets the same number of rows. Even packed, the weights are several times the L2 cache.
"""

from argparse import Namespace
from collections.abc import Iterator

import torch

from megatron_fp4 import load_config
from megatron_fp4.compat.torch_names import grouped_mm
from megatron_fp4.model.forward_context import MoEContext
from megatron_fp4.model.moe import MoE
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import find_model
from megatron_fp4_kernels.moe.grouping import group_by_expert
from tools.benchmarks.measure import QWEN3_30B_A3B, RECIPES, Row, graph_seconds


def run(arguments: Namespace) -> Iterator[Row]:
    for recipe in arguments.recipes or RECIPES:
        one_layer = ("model.layers=1", "model.vocab_size=512", f"precision.recipe={recipe}")
        config = load_config(None, [*QWEN3_30B_A3B, *one_layer, *arguments.overrides])
        policy = load_policy(find_model(config.model), config, trainable=True)
        moe, context = policy.decoder.layers[0].mlp, policy.moe_context()
        for rows in map(int, arguments.sizes or (1, 8, 16, 64, 256, 1024, 4096)):
            yield {"recipe": recipe, "rows an expert": rows, **_measure(moe, context, rows)}


@torch.no_grad()
def _measure(moe: MoE, context: MoEContext, rows: int) -> Row:
    sizes, hidden_size, ops = moe.description.sizes, moe.config.hidden_size, moe.operators
    slots = torch.arange(rows * sizes.experts, device="cuda", dtype=torch.int32)
    grouping = group_by_expert((slots % sizes.experts).view(-1, sizes.top_k), sizes.experts)
    x = torch.randn(len(grouping.positions), hidden_size, device="cuda", dtype=torch.bfloat16)
    inputs = ops.expert_input(x)
    hidden = ops.activation(ops.gate_up(inputs, moe.gate_up.operand, grouping), grouping)
    # The baseline gets its rows already gathered.
    gathered, ends = x[grouping.tokens], grouping.offsets[1:]
    baseline_hidden = torch.randn_like(gathered[:, : sizes.expert_width]).contiguous()

    def ours() -> None:
        ops.gate_up(inputs, moe.gate_up.operand, grouping)
        ops.down(hidden, moe.down.operand, grouping)

    def baseline() -> None:
        grouped_mm(gathered, moe.gate_up.weight.mT, ends)
        grouped_mm(baseline_hidden, moe.down.weight.mT, ends)

    repeats = max(2, 40 // rows**0.5)
    gemm_seconds, baseline_seconds = (
        graph_seconds(work, int(repeats)) for work in (ours, baseline)
    )
    routed = moe.route(x, None)[1]
    return {
        "GEMMs µs": gemm_seconds * 1e6,
        "torch._grouped_mm µs": baseline_seconds * 1e6,
        "speed-up": baseline_seconds / gemm_seconds,
        "whole layer µs": graph_seconds(lambda: moe(x, context), int(repeats)) * 1e6,
        "experts it touched": len(routed.unique()),
    }
