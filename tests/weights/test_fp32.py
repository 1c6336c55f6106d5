"""The weights that Qwen3.5 stores in FP32 stay in FP32, in training, checkpoints and exports."""

import pytest
import torch

from megatron_fp4 import train
from tests.support.exports import export
from tests.support.hf_models import (
    edit_tensors,
    load,
    logprobs_of,
    read_tensors,
    save_hf_model,
    store_in_fp32,
)
from tests.support.numbers import assert_same_tensors
from tests.support.resuming import assert_same_run, saved_tensors
from tests.support.runs import tiny_config

HF_NAMES = {
    "decoder.layers.0.self_attention.log_rate.weight": "model.layers.0.linear_attn.A_log",
    "decoder.layers.0.self_attention.gated_norm.weight": "model.layers.0.linear_attn.norm.weight",
}
# Exports under this recipe need no calibration.
W4A16 = "precision.recipe=nvfp4-w4a16"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return store_in_fp32(save_hf_model(tmp_path_factory.mktemp("model"), "qwen3.5"))


def fp32_tensors(folder):
    tensors = read_tensors(folder).items()
    return {name: t for name, t in tensors if t.dtype == torch.float32 and t.ndim}


def test_the_forward_uses_the_fp32_values(model, tmp_path):
    rounded = save_hf_model(tmp_path, "qwen3.5")
    edit_tensors(rounded, {name: t.bfloat16() for name, t in fp32_tensors(model).items()})
    assert logprobs_of(model) != logprobs_of(rounded)
    assert {p.dtype for p in load(rounded)[0].parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("format", ["hf", "nvfp4"])
def test_an_export_has_the_fp32_tensors_as_they_were_stored(model, format, tmp_path):
    assert set(fp32_tensors(model)) == set(HF_NAMES.values())
    output = export(model, format, tmp_path / "export", W4A16)
    assert_same_tensors(fp32_tensors(output), fp32_tensors(model))


def test_a_run_trains_saves_resumes_and_exports_them_in_fp32(model, tmp_path):
    def run(name, steps, *overrides):
        settings = (f"model.path={model}", W4A16, "optim.lr=1e-5", "rollout.max_new_tokens=2")
        train(
            tiny_config(*settings, f"run.dir={tmp_path / name}", f"run.steps={steps}", *overrides)
        )
        return tmp_path / name

    run("resumed", 1, "optim.offload=true")
    assert_same_run(run("resumed", 2), run("unbroken", 2), 2)
    saved, start = saved_tensors(tmp_path / "resumed", 2), fp32_tensors(model)
    exported = fp32_tensors(export(tmp_path / "resumed", "hf", tmp_path / "export"))
    for name, hf_name in HF_NAMES.items():
        assert torch.equal(saved[name], saved[f"optimizer.state.param.{name}"])
        assert torch.equal(saved[name], exported[hf_name])
        # Two updates move a weight by about 2e-5, where rounding to BF16 would move it by 1e-3.
        assert 0 < (saved[name] - start[hf_name]).abs().max() < 1e-4


def test_the_load_names_other_fp32_tensors_that_it_rounds(model, tmp_path, capfd):
    load(model)
    assert "Rounded" not in capfd.readouterr().err
    edit_tensors(save_hf_model(tmp_path, "qwen"), {"model.norm.weight": torch.rand(64)})
    load(tmp_path)
    assert "Rounded model.norm.weight from F32 to BF16." in capfd.readouterr().err
