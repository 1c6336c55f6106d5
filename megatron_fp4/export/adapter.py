"""Export a LoRA run's adapters in PEFT's format. This reads nothing of their base."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.export.folder import new_folder
from megatron_fp4.families.lora import factors_of
from megatron_fp4.families.parameters import Parameter
from megatron_fp4.parallel import world
from megatron_fp4.terminal import say
from megatron_fp4.weights.checkpoint.folder import is_checkpoint
from megatron_fp4.weights.checkpoint.lora import LoraRecord
from megatron_fp4.weights.checkpoint.tensors import CheckpointTensors
from megatron_fp4.weights.hf.configs import write_json
from megatron_fp4.weights.hf.writer import hf_tensors
from megatron_fp4.weights.source import ModelSource, find_model

_WEIGHTS, _SETTINGS = "adapter_model.safetensors", "adapter_config.json"
# In memory, transformers holds a layer's experts as these two parameters of one module.
_GATE_UP, _DOWN = _STACKS = ("experts.gate_up_proj", "experts.down_proj")

# The path of a module in PEFT's model, and its two factors.
PeftLayer = tuple[str, Tensor, Tensor]


def export_adapter(config: Config, output: Path) -> None:
    """Write the adapters of the run in `model.path` to `output`. Only rank 0 does anything."""
    source = find_model(config.model)
    if (record := source.lora) is None:
        raise UserError(
            f"model.path={config.model.path} has no LoRA adapters. Give a run that was trained "
            "with lora.rank, or export the whole model with --format hf or nvfp4."
        )
    if (base := config.lora.base or record.base.path) is None:
        raise UserError(
            f"The adapters of model.path={config.model.path} have a random base, which PEFT could "
            "not load. Export the merged model with --format hf or nvfp4."
        )
    if world.rank() > 0:
        return
    with new_folder(output) as staging:
        _write(staging, source, record, base)
    say(f"Wrote the adapters to {output}, in PEFT's format. Their base is {base}.")
    if is_checkpoint(Path(base)):
        say(f"PEFT needs that base as a Hugging Face folder: export --format hf model.path={base}")
    if record.packed:
        say("The run computed with the quantised sum. To serve that model, use --format nvfp4.")


def _write(folder: Path, source: ModelSource, record: LoraRecord, base: str) -> None:
    assert source.folder is not None
    stored = CheckpointTensors(source.folder)
    targets = [source.architecture.parameters[name] for name in record.targets]
    stacks = {p.name: stack for p in targets if (stack := _stack_name(p))}
    tensors, modules = {}, []
    for parameter in targets:
        a, b = (stored.read(f.name, slice(None)) for f in factors_of(parameter, record.rank))
        if stack := stacks.get(parameter.name):
            has_both = stack.replace(_GATE_UP, _DOWN) in stacks.values()
            layers = [_stacked_layer(stack, parameter.shape[0], a, b, has_both)]
        else:
            layers = list(_linear_layers(parameter, a, b))
            modules += [path for path, _, _ in layers]
        for path, *factors in layers:
            for letter, factor in zip("AB", factors, strict=True):
                tensors[f"base_model.model.{path}.lora_{letter}.weight"] = (
                    factor.contiguous().clone()
                )
    save_file(tensors, folder / _WEIGHTS, {"format": "pt"})
    # safetensors creates files that only their owner can read. Follow the folder's mode.
    (folder / _WEIGHTS).chmod(folder.stat().st_mode & 0o666)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": record.rank,
        "lora_alpha": record.alpha,
        "target_modules": modules,
        "target_parameters": list(stacks.values()),
    }
    write_json(folder / _SETTINGS, settings)
    if source.has_tokenizer:
        source.tokenizer.save(folder)


def _stack_name(parameter: Parameter) -> str | None:
    """Return transformers' name for a stack of experts, or None for any other weight."""
    names = (name for form in parameter.forms for name in form.shapes)
    return next((name for name in names if name.endswith(_STACKS)), None)


def _stacked_layer(stack: str, experts: int, a: Tensor, b: Tensor, has_both: bool) -> PeftLayer:
    """PEFT has a pair of factors for each expert, so the shared one is repeated."""
    a, b = (factor.expand(experts, -1, -1) for factor in (a, b))
    # PEFT wraps the module once for each adapted parameter, and gate_up_proj's wrapper is inside.
    path = stack.rpartition(".")[0] + ".base_layer" * (has_both and stack.endswith(_GATE_UP))
    return path, a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def _linear_layers(parameter: Parameter, a: Tensor, b: Tensor) -> Iterator[PeftLayer]:
    """Split a fused projection, such as QKV, into transformers' layers. Each gets the same `a`."""
    form, rank = parameter.published_form, b.shape[-1]
    form = replace(form, shapes={name: (rows, rank) for name, (rows, _) in form.shapes.items()})
    for name, rows in hf_tensors(factors_of(parameter, rank).b, form, b, None):
        yield name.removesuffix(".weight"), a.view(rank, -1), rows
