from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
)
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

from megatron_fp4 import UserError, with_nvfp4_experts
from megatron_fp4.config.model import ParallelConfig
from megatron_fp4.drop_in import nvfp4_experts
from megatron_fp4.drop_in.nvfp4_experts import NVFP4Experts
from megatron_fp4.parallel import world
from megatron_fp4_kernels.formats.nvfp4 import quantize_reference
from megatron_fp4_kernels.formats.quantize import dequantize
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from tests.support.numbers import BF16_ROUNDING, randn, relative_error


def config_of(**changes):
    settings = {
        "num_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_moe_experts": 4,
        "moe_ffn_hidden_size": 32,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "params_dtype": torch.bfloat16,
        "transformer_impl": "local",
        "use_cpu_initialization": True,
        "init_method_std": 0.2,
    }
    return TransformerConfig(**settings | changes)


def build(config):
    world.start(ParallelConfig())
    return NVFP4Experts(4, config, pg_collection=ProcessGroupCollection.use_mpu_process_groups())


def experts_in(layer):
    return layer.submodules.mlp.keywords["submodules"].experts


def test_only_the_experts_are_replaced_and_the_original_spec_is_unchanged():
    stock = get_gpt_layer_local_spec(num_experts=4)
    before = experts_in(stock)
    ours = with_nvfp4_experts(stock)
    assert (experts_in(ours), experts_in(stock)) == (NVFP4Experts, before)
    assert replace(ours.submodules, mlp=stock.submodules.mlp) == stock.submodules
    parts = ours.submodules.mlp.keywords["submodules"]
    assert replace(parts, experts=before) == stock.submodules.mlp.keywords["submodules"]


def test_experts_are_replaced_in_an_mlp_given_as_a_module_spec():
    stock = get_gpt_layer_local_spec(num_experts=4)
    stock.submodules.mlp = ModuleSpec(MoELayer, **stock.submodules.mlp.keywords)
    assert with_nvfp4_experts(stock).submodules.mlp.submodules.experts is NVFP4Experts


def test_a_blocks_dense_layers_stay_and_a_dense_layer_alone_is_refused():
    world.start(ParallelConfig())
    stock = get_gpt_decoder_block_spec(config_of(moe_layer_freq=[0, 1]), False)
    dense, sparse = with_nvfp4_experts(stock).layer_specs
    assert dense is stock.layer_specs[0]
    assert experts_in(sparse) is NVFP4Experts
    for wrong in (dense, None, partial(MoELayer)):
        with pytest.raises(UserError, match="no MoE layer"):
            with_nvfp4_experts(wrong)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("expert_tensor_parallel_size", 2),
        ("add_bias_linear", True),
        ("gated_linear_unit", False),
        ("activation_func", F.gelu),
        ("activation_func_clamp_value", 7.0),
        ("params_dtype", torch.float32),
        ("moe_apply_probs_on_input", True),
        ("moe_ffn_hidden_size", 40),
        ("moe_latent_size", 24),
        ("transformer_impl", "inference_optimized"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(name, value):
    config = config_of()
    setattr(config, name, value)
    with pytest.raises(UserError, match=f"TransformerConfig: {name}=[^;]*$"):
        build(config)


def rounded(x):
    with using_path(KernelPath.REFERENCE):
        rows = quantize_reference(x.bfloat16())
        return dequantize(rows).double()


@pytest.mark.parametrize("path", [KernelPath.REFERENCE, KernelPath.BF16_CORES])
@pytest.mark.parametrize(("counts", "padding"), [([3, 0, 5, 1], 2), ([0, 0, 0, 0], 0)])
def test_each_row_goes_through_its_own_expert_and_padding_through_none(
    monkeypatch, path, counts, padding
):
    monkeypatch.setattr(nvfp4_experts, "choose_expert_kernels", lambda *_: None)
    real = sum(counts)
    x, probs = randn(real + padding, 64).requires_grad_(), randn(real + padding).requires_grad_()
    with using_path(path), np.errstate(all="ignore"):
        experts = build(config_of())
        out, bias = experts(x, torch.tensor(counts), probs)
        out.backward(torch.ones_like(out))
        first, second = (
            dequantize(p.packed.load()).view(p.shape).double() for p in experts.children()
        )
    assert bias is None
    assert not any(tensor[real:].any() for tensor in (out, x.grad, probs.grad))
    assert [bool(grad.any()) for grad in experts.down.weight.grad] == [n > 0 for n in counts]
    for row, expert in enumerate(np.repeat(range(4), counts)):
        gate, up = (rounded(x.detach()[row, None]) @ first[expert].T).chunk(2, 1)
        exact = F.silu(gate) * up @ second[expert].T
        # What is left is the rounding of the second GEMM's input to NVFP4.
        assert relative_error(out[row], exact[0] * probs[row]) < 0.25
        assert probs.grad[row].item() == pytest.approx(
            (out[row].double().sum() / probs[row]).item(),
            abs=8 * BF16_ROUNDING * exact.norm().item(),
        )
