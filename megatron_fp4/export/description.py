"""Write an export's files other than its weights: the configs, tokenizer and chat template."""

from pathlib import Path

from megatron_fp4.config.loading import EXPORT_PRECISION, dump_config
from megatron_fp4.config.recipes import RECIPES
from megatron_fp4.config.schema import Config
from megatron_fp4.export.servers import matched_by_every_server
from megatron_fp4.families.hf_config import HFConfig, text_model, with_text_keys
from megatron_fp4.families.registry import architecture_of, family_of
from megatron_fp4.weights.hf.configs import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    QUANTIZATION_CONFIG,
    excluded_modules,
    quantization_configs,
    read_json,
    write_json,
)
from megatron_fp4.weights.source import ModelSource
from megatron_fp4_kernels.formats.nvfp4 import BLOCK


def describe(
    folder: Path, source: ModelSource, hf: HFConfig, config: Config, nvfp4_layers: list[int]
) -> None:
    """Write all but the weights of the model `hf`, whose `nvfp4_layers` have NVFP4 experts."""
    source.describe_in(folder)
    (folder / EXPORT_PRECISION).write_text(dump_config(config, "precision"))
    _list_every_eos_id(folder / GENERATION_CONFIG, source.eos_ids)

    hf = {key: value for key, value in hf.items() if key != "quantization_config"}
    dtype_keys = sorted(hf.keys() & {"dtype", "torch_dtype"}) or ["dtype"]
    hf |= dict.fromkeys(dtype_keys, "bfloat16")
    hf = with_text_keys(hf, dict.fromkeys(text_model(hf).keys() & family_of(hf).mtp_keys, 0))
    if nvfp4_layers:
        fp4_activations = RECIPES[config.precision.recipe].fp4_activations
        excluded = matched_by_every_server(excluded_modules(architecture_of(hf), nvfp4_layers), hf)
        older, newer = quantization_configs(excluded, fp4_activations, BLOCK)
        write_json(folder / QUANTIZATION_CONFIG, older)
        hf["quantization_config"] = newer
    write_json(folder / MODEL_CONFIG, hf)


def _list_every_eos_id(path: Path, eos_ids: tuple[int, ...]) -> None:
    """Add training's EOS ids to the generation config, so that a server stops at them too."""
    settings = read_json(path) if path.exists() else {}
    listed = settings.get("eos_token_id")
    if not set(eos_ids) <= set(listed if isinstance(listed, list) else [listed]):
        settings["eos_token_id"] = list(eos_ids)
    write_json(path, settings)
