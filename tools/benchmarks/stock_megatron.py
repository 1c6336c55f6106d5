"""The `te-bf16` and `te-nvfp4` baselines: Megatron's own Transformer Engine spec, with fusions."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from megatron_fp4 import Config, UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.model.head import padded_vocabulary
from megatron_fp4.model.specs import transformer_config
from megatron_fp4.parallel import world

_FUSED = {
    "transformer_impl": "transformer_engine",
    "apply_rope_fusion": True,
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
    "cross_entropy_loss_fusion": True,
    "gradient_accumulation_fusion": True,
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
}
BASELINES: dict[str, dict[str, Any]] = {
    "te-bf16": _FUSED,
    "te-nvfp4": {**_FUSED, "fp4": "e2m1", "moe_router_padding_for_quantization": True},
}


def require_transformer_engine(name: str) -> None:
    """Fail unless Transformer Engine is installed. Without it Megatron silently ignores `fp4`."""
    if importlib.util.find_spec("transformer_engine") is None:
        raise UserError(
            f"{name} needs Transformer Engine. Install the `te` extra: pip install '.[te]'"
        )


def updater(
    architecture: Architecture, config: Config, length: int, options: dict[str, Any]
) -> Callable[[int], None]:
    """Return a function that runs one update on N tokens, in sequences of `length`."""
    world.start(config.parallel)
    tensor_parallel.model_parallel_cuda_manual_seed(config.run.seed, force_reset_rng=True)
    settings = replace(
        transformer_config(architecture, config),
        perform_initialization=True,
        embedding_init_method=None,
        embedding_init_method_std=config.model.embedding_std,
        qk_layernorm=bool(architecture.attention.qk_norm),
        moe_router_pre_softmax=False,
        moe_router_dtype="fp32",
        variable_seq_lengths=False,
        calculate_per_token_loss=False,
        finalize_model_grads_func=finalize_model_grads,
        **options,
    )
    reduction = DistributedDataParallelConfig(
        use_distributed_optimizer=True, grad_reduce_in_fp32=True
    )
    model = DistributedDataParallel(settings, reduction, _build(architecture, settings, length))
    adam = OptimizerConfig(
        lr=config.optim.lr, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(adam, [model])
    size = (max(config.learner.micro_batch_tokens // length, 1), length)
    generator = torch.Generator(world.device()).manual_seed(world.data_parallel_rank())

    def forward_step(_: Iterator[Any], module: Any) -> tuple[Tensor, Callable[..., Any]]:
        ids = torch.randint(
            architecture.vocab_size, size, generator=generator, device=world.device()
        )
        return module(ids, None, None, labels=ids.roll(-1, 1)), lambda losses: (losses.mean(), {})

    def update(tokens: int) -> None:
        count, rest = divmod(tokens, size[0] * length * world.data_parallel_size())
        if rest:
            raise UserError(f"--tokens must be whole micro-batches on every rank, not {tokens}.")
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=None,
            model=[model],
            num_microbatches=count,
            seq_length=length,
            micro_batch_size=size[0],
            forward_only=False,
        )
        optimizer.step()

    return update


def _build(architecture: Architecture, settings: TransformerConfig, length: int) -> Float16Module:
    model = GPTModel(
        settings,
        get_gpt_decoder_block_spec(settings, settings.transformer_impl == "transformer_engine"),
        vocab_size=padded_vocabulary(architecture.vocab_size, settings.tensor_model_parallel_size),
        max_sequence_length=length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
        rotary_base=int(architecture.attention.rope.base),
    )
    return Float16Module(settings, model.to(world.device()))
