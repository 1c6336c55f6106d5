"""The Megatron config and layer specs that serve both the sampler and the learner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from megatron_fp4.config.model import PrecisionConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.families import delta_net, mlp
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.model.attention import Attention
from megatron_fp4.model.delta_net import DeltaNet
from megatron_fp4.model.dense import BF16MLP, DenseMLP
from megatron_fp4.model.layer import DecoderLayer
from megatron_fp4.model.moe import MoE
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.weight_modules import Replicated


def transformer_config(architecture: Architecture, config: Config) -> TransformerConfig:
    """Build the config that Megatron's model, schedules, optimizer and inference engine read."""
    return TransformerConfig(
        num_layers=architecture.layers,
        hidden_size=architecture.hidden_size,
        num_attention_heads=architecture.heads,
        num_query_groups=architecture.kv_heads,
        kv_channels=architecture.head_dim,
        num_moe_experts=architecture.experts,
        moe_ffn_hidden_size=architecture.expert_width,
        moe_router_topk=architecture.top_k,
        moe_router_pre_softmax=True,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        normalization="RMSNorm",
        layernorm_epsilon=architecture.norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        transformer_impl="local",
        perform_initialization=False,
        tensor_model_parallel_size=config.parallel.tp,
        sequence_parallel=config.parallel.tp > 1,
        expert_model_parallel_size=config.parallel.ep,
        expert_tensor_parallel_size=1,
        pipeline_model_parallel_size=config.parallel.pp,
        pipeline_model_parallel_layout=_pipeline_layout(architecture, config.parallel.pp),
        variable_seq_lengths=True,
        # The loss is already normalised, so Megatron must sum gradients and not average them.
        calculate_per_token_loss=True,
        # With the defaults, the inference context allocates buffers for kernels that we never run.
        inference_moe_token_dispatcher_type="nccl",
        inference_grouped_gemm_backend="torch",
    )


def _pipeline_layout(architecture: Architecture, stages: int) -> list[list[str]]:
    """List each pipeline stage's layers. Without a list, Megatron requires equal stages."""
    layout = [["decoder"] * len(architecture.stage_layers(s, stages)) for s in range(stages)]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return layout


def layer_spec(
    architecture: Architecture,
    precision: PrecisionConfig,
    index: int,
    stage: range,
    operators: Operators,
) -> ModuleSpec:
    """Build the spec of layer `index`, in a pipeline stage with the layers `stage`."""
    layer = architecture.stack[index]
    # Each kind of mixer has its own list of caches.
    local_index = sum(
        other.mixer == layer.mixer for other in architecture.stack[stage.start : index]
    )
    module = DeltaNet if isinstance(layer.mixer, delta_net.DeltaNet) else Attention
    mixer = {"description": layer.mixer, "operators": operators, "local_index": local_index}
    experts = {
        "recipe": architecture.recipe(index, precision),
        "backward": precision.backward,
        "layer": index,
    }
    submodules = TransformerLayerSubmodules(
        input_layernorm=_norm_gain,
        self_attention=ModuleSpec(module, params=mixer),
        pre_mlp_layernorm=_norm_gain,
        mlp=partial(_mlp_builder(layer.mlp, experts), operators=operators),
    )
    params = {
        "operators": operators,
        "residual_multiplier": architecture.residual_multiplier,
        "zero_centered_norms": architecture.zero_centered_norms,
        "index": index,
        "ends_stage": index == stage[-1],
    }
    return ModuleSpec(DecoderLayer, params=params, submodules=submodules)


def _norm_gain(hidden_size: int, **_: Any) -> Replicated:
    """Build only a norm's weight. `DecoderLayer` applies the norm through its operators."""
    return Replicated(hidden_size)


def _mlp_builder(description: mlp.MLP, expert_options: dict[str, Any]) -> Callable[..., Any]:
    match description:
        case mlp.MixtureOfExperts():
            return partial(MoE, description=description, **expert_options)
        case mlp.DenseMLP():
            return partial(DenseMLP, width=description.width, **expert_options)
        case mlp.BF16MLP():
            return partial(BF16MLP, width=description.width)
