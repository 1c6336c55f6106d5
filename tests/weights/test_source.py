"""What a model's small files decide, before any weight is downloaded."""

import json

import pytest

from megatron_fp4 import UserError, generate, load_config, score, train
from megatron_fp4.weights.source import find_model, with_hub_precision
from tests.support.exports import export
from tests.support.hf_models import edit_config, save_hf_model
from tests.support.runs import read_rows, tiny_config, write_rows

NAME = "owner/model"
PRECISION = ("precision.recipe=nvfp4-w4a16", "precision.kv_cache=fp8")
ATTENTION = ["lm_head", "model.layers.0.self_attn*", "model.layers.1.self_attn*"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    model = save_hf_model(root / "model", "qwen")
    return export(model, "nvfp4", root / "export", "model.tokenizer=bytes", *PRECISION)


def test_an_export_on_the_hub_samples_and_scores_as_its_folder_does(exported, publish, tmp_path):
    publish(exported)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt_ids": [5, 6, 7]}])
    local, hub, scored = (tmp_path / f"{name}.jsonl" for name in ("local", "hub", "scored"))
    generate(tiny_config(f"model.path={exported}"), prompts, local)
    generate(tiny_config(f"model.path={NAME}"), prompts, hub)
    score(tiny_config(f"model.path={NAME}"), local, scored)
    assert read_rows(hub) == read_rows(local) == read_rows(scored)


def test_a_given_precision_key_overrides_that_of_an_export_on_the_hub(exported, publish):
    publish(exported)
    config = with_hub_precision(tiny_config(f"model.path={NAME}", "precision.recipe=nvfp4"))
    assert (config.precision.recipe, config.precision.kv_cache) == ("nvfp4", "fp8")


def test_a_run_from_an_export_on_the_hub_keeps_its_precision_and_resumes_without_the_hub(
    exported, publish, tmp_path
):
    run = tmp_path / "run"
    for steps, on_the_hub in ((1, exported), (2, tmp_path / "deleted")):
        publish(on_the_hub)
        train(tiny_config(f"model.path={NAME}", f"run.dir={run}", f"run.steps={steps}"))
        saved = load_config(run / f"checkpoints/step-{steps:06d}/config.yaml")
        assert saved.precision == tiny_config(*PRECISION).precision


def declare(folder, **quantization):
    settings = {"producer": {"name": "modelopt"}, "quantization": quantization}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


def architecture(path):
    return find_model(tiny_config(f"model.path={path}").model).architecture


@pytest.mark.parametrize(
    ("algorithm", "excluded", "named"),
    [
        ("FP8", ATTENTION, r"modelopt \(FP8\)"),
        ("MIXED_PRECISION", [], "MIXED_PRECISION"),
        ("NVFP4", ["lm_head"], r"model\.layers\.0\.self_attn\.q_proj in NVFP4"),
        ("NVFP4", ATTENTION[:2], r"model\.layers\.1\.self_attn\.q_proj in NVFP4"),
        ("NVFP4", ["*.q_proj", "*.k_proj", "*.v_proj"], r"0\.self_attn\.o_proj in NVFP4"),
    ],
)
def test_quantisation_that_only_hf_quant_config_declares_is_refused_before_the_download(
    algorithm, excluded, named, publish, tmp_path
):
    model = save_hf_model(tmp_path / "model", "qwen")
    cache = publish(declare(model, quant_algo=algorithm, exclude_modules=excluded))
    with pytest.raises(UserError, match=named):
        train(tiny_config(f"model.path={NAME}", f"run.dir={tmp_path / 'run'}"))
    assert not list(cache.glob("*.safetensors"))


def test_nvfp4_outside_the_routed_experts_is_refused_when_config_json_declares_it(tmp_path):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}
    edit_config(save_hf_model(tmp_path, "qwen2-moe"), quantization_config=settings)
    with pytest.raises(UserError, match=r"0\.mlp\.shared_expert\.gate_proj in NVFP4"):
        architecture(tmp_path)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("qwen", {"quant_algo": "NVFP4", "exclude_modules": ATTENTION}),
        ("llama", {"quant_algo": "W4A16_NVFP4", "exclude_modules": ["self_attn"]}),
        ("qwen", {"quant_algo": None, "kv_cache_quant_algo": "FP8", "exclude_modules": []}),
    ],
)
def test_nvfp4_experts_or_mlps_and_a_quantised_kv_cache_are_accepted(
    family, quantization, tmp_path
):
    assert architecture(declare(save_hf_model(tmp_path, family), **quantization)).layers == 2
