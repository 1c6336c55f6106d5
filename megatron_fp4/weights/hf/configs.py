"""A model folder's JSON files, and ModelOpt's settings in them. This imports no torch."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.hf_config import HFConfig
from megatron_fp4.families.parameters import Parameter

MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
QUANTIZATION_CONFIG = "hf_quant_config.json"
# The ModelOpt release whose format we write. vLLM refuses any other producer name.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
_W4A4 = "NVFP4"
_W4A16 = "W4A16_NVFP4"
NVFP4_ALGORITHMS = (_W4A4, _W4A16)


def read_json(path: Path) -> HFConfig:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {path} ({error}). Set model.path to a Hugging Face model or a run.dir."
        ) from error


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def quantization_configs(
    excluded: list[str], fp4_activations: bool, block: int
) -> tuple[HFConfig, HFConfig]:
    """Return the contents of hf_quant_config.json, and `quantization_config` for config.json.

    Both state the same settings, since some servers read one and some the other.
    """
    algorithm = {"quant_algo": _W4A4 if fp4_activations else _W4A16, "group_size": block}
    quantization = {**algorithm, "kv_cache_quant_algo": None, "exclude_modules": excluded}

    fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": block}
    operands = ["input_activations", "weights"] if fp4_activations else ["weights"]
    group = {**dict.fromkeys(operands, fp4), "targets": ["Linear"]}
    return {"producer": _PRODUCER, "quantization": quantization}, {
        "config_groups": {"group_0": group},
        "ignore": excluded,
        **algorithm,
        "producer": _PRODUCER,
        "quant_method": "modelopt",
    }


def excluded_modules(architecture: Architecture, nvfp4_layers: Container[int]) -> list[str]:
    """Return ModelOpt's patterns for the modules that are not in NVFP4.

    vLLM also matches a pattern as a substring, and treats `name*` as `name`. So a whole layer is
    written `model.layers.1.*`: without the last dot, it would match layers 10 to 19 too.
    """
    excluded = [_module_of(architecture.head), _module_of(architecture.embedding)]
    excluded += [f"{prefix}*" for prefix in architecture.vision_prefixes]
    for index, layer in enumerate(architecture.stack):
        in_bf16 = [f"{layer.mixer.hf_module}*", *layer.mlp.bf16_modules]
        modules = in_bf16 if index in nvfp4_layers else ["*"]
        excluded += [f"{architecture.hf_layer(index)}.{module}" for module in modules]
    return sorted(excluded)


def _module_of(parameter: Parameter) -> str:
    (name,) = parameter.published_form.shapes
    return name.removesuffix(".weight")
