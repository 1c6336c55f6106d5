"""The table of a layer's forward operators, by role and in the order in which they run.

The modules compute only through this table. So a recipe is a choice of operators, and a diagnostic
is a wrapper around an operator, which costs nothing while it is not installed. The one
exception is speed: the sampler fuses the FUSED_ROLES, unless a diagnostic has wrapped one of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_fp4.config.recipes import Recipe
from megatron_fp4.model import unaligned
from megatron_fp4_kernels.attention import (
    CacheWrite,
    PagedCache,
    Sequences,
    packed_attention,
    paged_attention,
)
from megatron_fp4_kernels.delta_net import (
    Placement,
    StateCache,
    delta_gates,
    delta_rule,
    short_convolution,
)
from megatron_fp4_kernels.formats.quantize import quantize
from megatron_fp4_kernels.gemm.grouped import Rows, Weights, grouped_gemm
from megatron_fp4_kernels.gemm.linear import PLAIN, LinearBackward, linear
from megatron_fp4_kernels.moe.combine import combine
from megatron_fp4_kernels.moe.dense import dense_swiglu
from megatron_fp4_kernels.moe.grouping import Grouping
from megatron_fp4_kernels.moe.routing import SigmoidRouting, route
from megatron_fp4_kernels.moe.swiglu import swiglu, swiglu_quantized
from megatron_fp4_kernels.rowwise.bias import add_bias
from megatron_fp4_kernels.rowwise.output_gate import gate_heads
from megatron_fp4_kernels.rowwise.residual import add_residual
from megatron_fp4_kernels.rowwise.rms_norm import rms_norm
from megatron_fp4_kernels.rowwise.rope import rope
from megatron_fp4_kernels.rowwise.shared_gate import add_gated

Norm = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]
Linear = Callable[[Tensor, Tensor], Tensor]
Projection = Callable[[Tensor, Tensor, Tensor | None], Tensor]
Residual = Callable[[Tensor, Tensor, float], Tensor]
ExpertGemm = Callable[[Rows, Weights, Grouping], Tensor]
Rope = Callable[
    [Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float, CacheWrite | None], Tensor
]

FUSED_ROLES = (
    "attention_norm", "attention_residual", "moe_norm", "top_k", "expert_input", "combine",
    "moe_residual",
)  # fmt: skip


@dataclass(slots=True)
class Operators:
    """One layer's operators. The field names are their roles, which reports and metrics store.

    A layer calls only the operators that its architecture needs. The `bf16_` roles belong to a
    shared expert, or to an MoE model's dense layer. A delta-net layer reuses `attention_norm`,
    `qkv`, `attention_output` and `attention_residual`.
    """

    attention_norm: Norm
    qkv: Projection
    qk_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    rope: Rope
    attention: Callable[[Tensor, Sequences, float, PagedCache | None], Tensor]
    convolution: Callable[[Tensor, Tensor, Placement, StateCache | None], Tensor]
    delta_gates: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    delta_rule: Callable[[Tensor, Tensor, Placement, StateCache | None], Tensor]
    gate_projection: Linear
    output_gate: Callable[[Tensor, Tensor, Tensor | None, float], Tensor]
    attention_output: Projection
    attention_residual: Residual
    moe_norm: Norm
    router: Linear
    top_k: Callable[
        [Tensor, int, bool, Tensor | None, SigmoidRouting | None], tuple[Tensor, Tensor]
    ]
    expert_input: Callable[[Tensor], Rows]
    gate_up: ExpertGemm
    activation: Callable[[Tensor, Grouping], Rows]
    down: ExpertGemm
    combine: Callable[[Tensor, Tensor, Tensor], Tensor]
    bf16_gate_up: Linear
    bf16_activation: Callable[[Tensor], Tensor]
    bf16_down: Linear
    add_shared: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
    moe_residual: Residual


def operators_for(
    recipe: Recipe,
    kv_cache: str = "bf16",
    *,
    routed: bool = True,
    zero_centered: bool = False,
    backward: LinearBackward = PLAIN,
) -> Operators:
    """Return a layer's operators under `recipe`.

    kv_cache: the cache's format. For FP8, the learner too rounds keys and values after RoPE.
    routed: false for a dense model, whose combine is the identity.
    zero_centered: whether a norm's gain is 1 plus its weight.
    backward: how the mixer's projections compute their gradients.
    """
    norm: Norm = partial(
        rms_norm if recipe.aligned else unaligned.rms_norm, zero_centered=zero_centered
    )
    matmul = linear if recipe.aligned else unaligned.linear
    project = partial(linear, backward=backward) if recipe.aligned else matmul

    def projection(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return project(x, weight) if bias is None else add_bias(project(x, weight), bias)

    def gates(x: Tensor, weight: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        return delta_gates(matmul(x, weight, torch.float32).unflatten(1, (-1, 2)), log_rate, bias)

    operators = Operators(
        attention_norm=norm,
        qkv=projection,
        qk_norm=partial(_norm_over_all_heads, norm),
        rope=partial(rope, zero_centered=zero_centered, fp8=kv_cache == "fp8"),
        attention=_attention if recipe.aligned else unaligned.attention,
        convolution=short_convolution,
        delta_gates=gates,
        delta_rule=delta_rule,
        gate_projection=matmul,
        output_gate=gate_heads,
        attention_output=projection,
        attention_residual=add_residual,
        moe_norm=norm,
        router=lambda x, weight: matmul(x, weight, torch.float32),
        top_k=route,
        expert_input=lambda x: x,
        gate_up=lambda x, weights, grouping: grouped_gemm(x, weights, grouping, gather=True),
        activation=lambda gate_up, grouping: swiglu(gate_up),
        down=partial(grouped_gemm, scatter=True, follows_gemm=True),
        combine=combine if routed else lambda rows, positions, weights: rows,
        bf16_gate_up=matmul,
        bf16_activation=dense_swiglu if recipe.aligned else unaligned.swiglu,
        bf16_down=matmul,
        add_shared=_add_shared,
        moe_residual=add_residual,
    )
    if recipe.fp4_activations and recipe.aligned:
        operators.expert_input = quantize
        operators.activation = lambda gate_up, grouping: swiglu_quantized(gate_up)
    elif recipe.fp4_activations:
        operators.expert_input = unaligned.quantize_as_one_tensor
        operators.activation = unaligned.swiglu_as_one_tensor
    return operators


def _norm_over_all_heads(
    norm: Norm, qkv: Tensor, q_gain: Tensor, k_gain: Tensor, eps: float
) -> Tensor:
    """Normalise a token's queries as one vector, and its keys as another.

    `qkv` is [tokens, all KV heads, q_heads_per_kv + 2, D] BF16, and so is the result.
    """
    queries, keys, values = qkv.split((qkv.shape[2] - 2, 1, 1), 2)
    queries = norm(queries.flatten(1), q_gain, eps)[0].view(queries.shape)
    keys = norm(keys.flatten(1), k_gain, eps)[0].view(keys.shape)
    return torch.cat((queries, keys, values), 2)


def _add_shared(routed: Tensor, shared: Tensor, x: Tensor, gate: Tensor | None) -> Tensor:
    if gate is None:
        return add_residual(routed, shared, 1.0)
    return add_gated(routed, shared, x, gate)


def _attention(qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache | None) -> Tensor:
    if cache is None:
        return packed_attention(qkv, sequences, scale)
    return paged_attention(qkv, sequences, scale, cache)
