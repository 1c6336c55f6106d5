"""The NVFP4 export's scales, and loading that export as `model.path`."""

import pytest
import torch

from megatron_fp4 import UserError
from megatron_fp4.training.algorithms.grpo import train
from tests.support.exports import export
from tests.support.hf_models import (
    edit_tensors,
    logprobs_of,
    read_json,
    read_tensors,
    save_hf_model,
)
from tests.support.runs import tiny_config, write_rows

EXPERT = "model.layers.0.mlp.experts.1"


@pytest.fixture
def qwen(tmp_path):
    return save_hf_model(tmp_path / "model", "qwen")


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("qwen", "precision.recipe=nvfp4"),
        ("qwen", "precision.recipe=nvfp4-w4a16"),
        ("qwen", "precision.recipe=naive-nvfp4"),
        ("granite", "precision.bf16_first_layers=1"),
    ],
)
def test_an_export_loaded_without_settings_gives_the_original_logprobs(family, precision, tmp_path):
    model = save_hf_model(tmp_path / "model", family)
    output = export(model, "nvfp4", tmp_path / "export", precision)
    assert logprobs_of(output) == logprobs_of(model, precision)
    assert logprobs_of(output, "precision.recipe=bf16") != logprobs_of(output)


def test_a_runs_export_keeps_its_logprobs(qwen, tmp_path):
    prompts = write_rows(tmp_path / "riddles.jsonl", [{"prompt": "why?", "answer": "so"}] * 3)
    run, kept = tmp_path / "run", "precision.bf16_last_layers=1"
    settings = (f"data.train={prompts}", f"run.dir={run}", "run.steps=2", "optim.lr=0.03")
    train(tiny_config(f"model.path={qwen}", kept, *settings))
    trained = logprobs_of(run)
    assert trained != logprobs_of(qwen, kept)
    for format in ("hf", "nvfp4"):
        assert logprobs_of(export(run, format, tmp_path / format)) == trained


def test_a_bf16_model_is_quantised_with_a_warning(qwen, tmp_path, capfd):
    output = export(qwen, "nvfp4", tmp_path / "export", "precision.recipe=bf16")
    assert logprobs_of(output) == logprobs_of(qwen, "precision.recipe=nvfp4")
    assert "will score differently" in capfd.readouterr().err


def test_an_nvfp4_export_turns_back_into_bf16(qwen, tmp_path):
    packed = export(qwen, "nvfp4", tmp_path / "packed")
    output = export(packed, "hf", tmp_path / "unpacked")
    assert "quantization_config" not in read_json(output / "config.json")
    found, original = (read_tensors(f)[f"{EXPERT}.up_proj.weight"].float() for f in (output, qwen))
    assert 0.05 < (found - original).norm() / original.norm() < 0.12


def test_gate_and_up_share_the_larger_of_their_global_scales(qwen, tmp_path):
    gate, up = (torch.full((32, 64), value, dtype=torch.bfloat16) for value in (0.01, 0.1))
    edit_tensors(qwen, {f"{EXPERT}.gate_proj.weight": gate, f"{EXPERT}.up_proj.weight": up})
    tensors = read_tensors(export(qwen, "nvfp4", tmp_path / "export"))
    for projection in ("gate", "up"):
        assert tensors[f"{EXPERT}.{projection}_proj.weight_scale_2"] == up.max().float() / (6 * 448)


def test_unreached_experts_are_counted_and_get_a_usable_scale(qwen, tmp_path, capfd):
    # With a zero router every token picks experts 0 and 1.
    edit_tensors(qwen, {"model.layers.0.mlp.gate.weight": torch.zeros(4, 64)})
    tensors = read_tensors(export(qwen, "nvfp4", tmp_path / "export"))
    assert "never reached 2 of 8 experts" in capfd.readouterr().err
    scales = torch.stack([value for name, value in tensors.items() if "input_scale" in name])
    assert len(scales) == 2 * 4 * 3 and scales.isfinite().all() and (scales > 0).all()


def test_a_diverged_model_is_refused(qwen, tmp_path):
    edit_tensors(qwen, {"model.layers.1.input_layernorm.weight": torch.full((64,), torch.nan)})
    with pytest.raises(UserError, match=r"layer 1 .* diverged"):
        export(qwen, "nvfp4", tmp_path / "export")
    assert list(tmp_path.iterdir()) == [qwen]


@pytest.mark.parametrize(
    ("format", "name", "value", "ours"),
    [
        ("hf", "model.norm.weight", torch.inf, "final_layernorm"),
        ("hf", f"{EXPERT}.up_proj.weight", torch.nan, "0.mlp.gate_up"),
        ("nvfp4", f"{EXPERT}.up_proj.weight", torch.nan, "0.mlp.gate_up"),
        ("nvfp4", f"{EXPERT}.down_proj.weight", -torch.inf, "0.mlp.down"),
        ("nvfp4", "lm_head.weight", torch.nan, "output_layer"),
    ],
)
def test_one_value_that_is_not_finite_is_never_exported(qwen, tmp_path, format, name, value, ours):
    tensor = read_tensors(qwen)[name]
    tensor.view(-1)[5] = value
    edit_tensors(qwen, {name: tensor})
    with pytest.raises(UserError, match=rf"{ours}\.weight .*not finite"):
        export(qwen, format, tmp_path / "export", "precision.recipe=nvfp4-w4a16")
    assert list(tmp_path.iterdir()) == [qwen]


def test_a_model_with_no_nvfp4_layer_is_refused(qwen, tmp_path):
    with pytest.raises(UserError, match="--format hf"):
        export(qwen, "nvfp4", tmp_path / "export", "precision.bf16_first_layers=2")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{EXPERT}.down_proj.weight_scale", None, r"lacks .*down_proj\.weight_scale"),
        (f"{EXPERT}.up_proj.weight_scale_2", torch.tensor(1.0), "differs from its gate's"),
        ("model.layers.0.self_attn.q_proj.weight_scale_2", torch.tensor(1.0), "only for experts"),
    ],
)
def test_nvfp4_tensors_that_cannot_be_used_are_refused(qwen, tmp_path, name, tensor, message):
    output = export(qwen, "nvfp4", tmp_path / "export")
    edit_tensors(output, {name: tensor})
    with pytest.raises(UserError, match=message):
        logprobs_of(output)
