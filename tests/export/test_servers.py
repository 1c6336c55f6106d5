"""An export against the rules of vLLM's and SGLang's loaders. Neither server runs here."""

import json
import shlex
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from megatron_fp4 import train
from tests.support.exports import export
from tests.support.hf_models import (
    logprobs_of,
    read_json,
    read_tensors,
    save_hf_model,
    save_multimodal_model,
)
from tests.support.runs import tiny_config
from tests.support.servers import sglang_excludes, vllm_excludes

PROCESSOR_FILES = {
    "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2},
    "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    "processor_config.json": {"processor_class": "Qwen3VLProcessor"},
}


def assert_servers_quantise_exactly_the_packed_weights(output):
    hf = read_json(output / "config.json")
    entries = hf["quantization_config"]["ignore"]
    assert read_json(output / "hf_quant_config.json")["quantization"]["exclude_modules"] == entries
    weights = {name: t for name, t in read_tensors(output).items() if "_scale" not in name}
    matrices = {name: tensor for name, tensor in weights.items() if tensor.ndim > 1}
    assert {tensor.dtype for tensor in matrices.values()} == {torch.uint8, torch.bfloat16}
    for name, tensor in matrices.items():
        is_bf16 = tensor.dtype == torch.bfloat16
        assert vllm_excludes(name, entries) == is_bf16, name
        assert sglang_excludes(name, entries, hf["model_type"]) == is_bf16, name


@pytest.mark.parametrize(
    "family", ["qwen", "granite", "mixtral", "glm-air", "qwen2-moe", "olmoe", "llama"]
)
def test_both_servers_take_exactly_the_packed_weights_for_nvfp4(family, tmp_path):
    """Layer 1 is in BF16, and its pattern must not match layer 10, which is in NVFP4."""
    model = save_hf_model(tmp_path / "model", family, num_hidden_layers=11)
    precision = ("precision.recipe=nvfp4-w4a16", "precision.bf16_first_layers=2")
    output = export(model, "nvfp4", tmp_path / "export", *precision)
    assert_servers_quantise_exactly_the_packed_weights(output)


@pytest.fixture(scope="module")
def multimodal_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multimodal")
    save_multimodal_model(original := folder / "original")
    for name, settings in PROCESSOR_FILES.items():
        (original / name).write_text(json.dumps(settings))
    settings = ("run.steps=1", "data.chat_template_args={enable_thinking: false}")
    train(tiny_config(f"model.path={original}", f"run.dir={folder / 'run'}", *settings))
    return folder / "run"


@pytest.mark.parametrize("format", ["hf", "nvfp4"])
def test_a_multimodal_export_has_its_processor_files(multimodal_run, format, tmp_path):
    output = export(multimodal_run, format, tmp_path / "export")
    assert {name: read_json(output / name) for name in PROCESSOR_FILES} == PROCESSOR_FILES
    assert AutoImageProcessor.from_pretrained(output).patch_size == 2
    if format == "nvfp4":
        assert_servers_quantise_exactly_the_packed_weights(output)


@pytest.mark.parametrize("format", ["hf", "nvfp4"])
def test_an_export_whose_vision_tower_is_gone_is_a_whole_text_model(
    multimodal_run, format, tmp_path, capfd
):
    original = multimodal_run.with_name("original")
    shutil.move(original, tmp_path / "moved")
    try:
        output = export(multimodal_run, format, tmp_path / "export")
    finally:
        shutil.move(tmp_path / "moved", original)
    assert "text model alone" in capfd.readouterr().err
    hf = read_json(output / "config.json")
    assert hf["architectures"] == ["Qwen3_5MoeForCausalLM"] and "vision_config" not in hf
    assert logprobs_of(output) == logprobs_of(multimodal_run)
    if format == "nvfp4":
        assert_servers_quantise_exactly_the_packed_weights(output)
    else:
        _, problems = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
        assert not any(problems.values()), problems


def printed_commands(capfd, output):
    """Return the commands as a shell would split them, with DIR for the export's folder."""
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("  ")]
    return [["DIR" if w == str(output) else w for w in shlex.split(line)] for line in lines]


PLAIN = ["vllm serve DIR", "sglang serve DIR"]
PER_TOKEN = [
    "vllm serve DIR --quantization-config.moe.activation nvfp4_per_token",
    "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION=1 sglang serve DIR "
    "--moe-runner-backend flashinfer_trtllm_routed",
]


@pytest.mark.parametrize(
    ("family", "format", "setting", "expected"),
    [
        ("qwen", "nvfp4", "recipe=nvfp4", PER_TOKEN + PLAIN),
        ("llama", "nvfp4", "recipe=nvfp4", PLAIN),
        ("glm-air", "hf", "recipe=bf16", PLAIN),
        ("qwen", "hf", "kv_cache=fp8", [f"{line} --kv-cache-dtype fp8_e4m3" for line in PLAIN]),
        (
            "glm-air",
            "nvfp4",
            "recipe=nvfp4-w4a16",
            [PLAIN[0], f"{PLAIN[1]} --moe-runner-backend marlin --disable-shared-experts-fusion"],
        ),
    ],
    ids=["w4a4", "dense", "bf16", "fp8 cache", "w4a16 and a shared expert"],
)
def test_an_export_prints_the_commands_that_serve_it_nearest_to_training(
    family, format, setting, expected, tmp_path, capfd
):
    model = save_hf_model(tmp_path / "model", family)
    output = export(model, format, tmp_path / "Ada's $export", f"precision.{setting}")
    assert printed_commands(capfd, output) == [line.split() for line in expected]


def test_the_commands_carry_the_runs_chat_template_arguments(multimodal_run, tmp_path, capfd):
    output = export(multimodal_run, "hf", tmp_path / "export")
    option = ["--default-chat-template-kwargs", '{"enable_thinking": false}']
    assert printed_commands(capfd, output) == [[*line.split(), *option] for line in PLAIN]
