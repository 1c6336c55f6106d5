"""Run each kind of layer through training, resuming, `align`, `plan` and both exports."""

from fnmatch import fnmatchcase

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron_fp4 import UserError, train
from megatron_fp4.diagnostics.align.command import align
from megatron_fp4.diagnostics.align.divergence import Location
from megatron_fp4.diagnostics.align.switches import Switch
from megatron_fp4.plan.memory import Cluster, plan_memory
from tests.support import planted
from tests.support.exports import export
from tests.support.hf_models import (
    FAMILIES,
    edit_tensors,
    load,
    logprobs_of,
    random_hf_model,
    read_json,
    read_tensors,
    save_hf_model,
)
from tests.support.models import projections
from tests.support.numbers import assert_same_tensors
from tests.support.resuming import assert_same_run
from tests.support.runs import read_rows, tiny_config, write_rows


@pytest.mark.parametrize("family", FAMILIES)
def test_the_hf_export_loads_in_transformers_with_equal_tensors(family, tmp_path):
    output = export(save_hf_model(tmp_path / "model", family), "hf", tmp_path / "export")
    assert_same_tensors(read_tensors(output), read_tensors(tmp_path / "model"))
    model, problems = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(problems.values()), problems
    assert_same_tensors(model.state_dict(), random_hf_model(family).state_dict())


@pytest.mark.parametrize("family", ["glm", "qwen2-moe", "mixtral", "llama", "qwen3.5"])
def test_the_nvfp4_export_excludes_what_is_in_bf16_and_imports_with_the_same_bits(family, tmp_path):
    model = save_hf_model(tmp_path / "model", family)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Calibrate on this."}])
    output = export(model, "nvfp4", tmp_path / "export", f"data.train={prompts}")
    excluded = read_json(output / "config.json")["quantization_config"]["ignore"]
    matrices = {
        n: t for n, t in read_tensors(output).items() if n.endswith("weight") and t.ndim > 1
    }
    for name, tensor in matrices.items():
        module = name.removesuffix(".weight")
        is_excluded = any(fnmatchcase(module, entry) or entry in module for entry in excluded)
        follows_recipe = (".mlp." if family == "llama" else ".experts.") in name
        assert follows_recipe == (tensor.dtype == torch.uint8) == (not is_excluded), name
    assert logprobs_of(output) == logprobs_of(model)
    assert logprobs_of(output) != logprobs_of(model, "precision.recipe=bf16")


def test_mtp_weights_are_skipped_with_a_message_and_an_export_declares_no_mtp_layers(
    tmp_path, capfd
):
    model = save_hf_model(tmp_path / "model", "glm-air")
    edit_tensors(model, {"model.layers.2.eh_proj.weight": torch.zeros(64, 128)})
    output = export(model, "hf", tmp_path / "export")
    assert "Skipped 1 tensor of multi-token prediction" in capfd.readouterr().err
    assert AutoModelForCausalLM.from_pretrained(output).config.num_mtp_layers == 0

    edit_tensors(model, {"model.layers.3.eh_proj.weight": torch.zeros(64, 128)})
    with pytest.raises(UserError, match=r"unused tensor model\.layers\.3\."):
        load(model)


@pytest.mark.parametrize("family", ["glm", "llama", "qwen3.5"])
def test_training_has_no_mismatch_and_resumes_bit_for_bit(family, tmp_path):
    model = save_hf_model(tmp_path / "model", family)
    for folder, steps in (("unbroken", 2), ("resumed", 1), ("resumed", 2)):
        run = (f"run.dir={tmp_path / folder}", f"run.steps={steps}", "optim.weight_decay=0.1")
        train(tiny_config(f"model.path={model}", *run))
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", 2)
    rows = read_rows(tmp_path / "resumed/metrics.jsonl")
    assert [row["mismatch/max_abs"] for row in rows] == [0.0, 0.0]

    before, after = map(read_tensors, (model, export(tmp_path / "resumed", "hf", tmp_path / "hf")))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    kept = {name for name in before if "correction_bias" in name}
    assert {name for name in unchanged if ".experts." not in name} == kept


@pytest.mark.parametrize(
    ("family", "layer", "own_roles"),
    [
        ("glm", 2, {"router", "bf16_down", "add_shared"}),
        ("olmoe", 1, {"router", "qk_norm"}),
        ("llama", 1, set()),
        ("qwen3.5", 0, {"router", "bf16_down", "add_shared", "delta_rule"}),
    ],
)
def test_align_taps_each_familys_operators_and_locates_a_switch(family, layer, own_roles, tmp_path):
    policy, config = load(save_hf_model(tmp_path, family), "rollout.max_new_tokens=2")
    _, trace = planted.run(policy, config, Switch("accumulation", layer))
    assert trace.first_difference == Location(layer, "down")
    compared = {role for role, count in trace.layers[layer].operators.items() if count.compared}
    assert compared & {"router", "qk_norm", "bf16_down", "add_shared", "delta_rule"} == own_roles


def test_the_align_report_shows_both_dense_and_moe_layers(tmp_path):
    config = tiny_config(f"model.path={save_hf_model(tmp_path / 'model', 'glm-air')}")
    align(config, tmp_path, switch=Switch("rounding"))
    report = read_json(tmp_path / "report.json")
    assert report["first_difference"] == {"layer": 1, "operator": "expert_input"}
    assert (tmp_path / "report.html").read_text().count("<th>bf16_gate_up</th>") == 1


@pytest.mark.parametrize("family", ["glm", "qwen2-moe", "llama", "qwen3.5"])
def test_plan_counts_the_weights_that_the_model_holds(family, tmp_path):
    policy, config = load(save_hf_model(tmp_path, family, vocab_size=256), trainable=True)
    (stage,) = plan_memory(policy.architecture, config, Cluster()).stages
    weights = list(policy.parameters())
    assert stage.update["BF16 weights"] == sum(weight.nbytes for weight in weights)
    assert stage.update["FP32 gradients"] == sum(4 * w.numel() for w in weights if w.requires_grad)
    assert (
        stage.update["NVFP4 experts"] == sum(p.weight.numel() for p in projections(policy)) * 9 / 16
    )
