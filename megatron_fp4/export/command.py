"""Export `model.path`: load it, calibrate if the format needs it, and stream it into a folder."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from itertools import chain
from pathlib import Path
from typing import Literal

from torch import Tensor

from megatron_fp4.config.loading import RUN_CONFIG, load_config
from megatron_fp4.config.recipes import RECIPES, RecipeName
from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.export.calibrate import calibrate
from megatron_fp4.export.description import describe
from megatron_fp4.export.drafter import export_drafter
from megatron_fp4.export.folder import new_folder
from megatron_fp4.export.gather import gather_weights
from megatron_fp4.export.responses import (
    check_task_is_known,
    read_prompts,
    sample_texts,
    with_run_settings,
)
from megatron_fp4.export.servers import serving_commands
from megatron_fp4.export.vision import find_vision_tower
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.registry import architecture_of, without_vision
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.tasks.mix import Shares
from megatron_fp4.tasks.task import open_task
from megatron_fp4.terminal import progress, say, warn
from megatron_fp4.weights.drafter import DRAFTER, saved_drafter
from megatron_fp4.weights.finite import first_non_finite
from megatron_fp4.weights.hf.files import write_safetensors
from megatron_fp4.weights.hf.writer import hf_tensors
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import ModelSource, find_model


def export_model(
    config: Config,
    format: Literal["hf", "nvfp4"],
    output: Path,
    calibration_rows: int,
    calibration_tokens: int | None = None,
) -> None:
    """Write `model.path` to `output`. Every rank must call this, and only rank 0 writes.

    Calibration samples `calibration_rows` responses, each cut at `calibration_tokens`.
    """
    source, is_nvfp4 = find_model(config.model), format == "nvfp4"
    if is_nvfp4 and not RECIPES[config.precision.recipe].fp4_weights:
        warn("The model is set to compute in BF16, so its NVFP4 export will score differently.")
        config = _with_recipe(config, "nvfp4")
    layers = _nvfp4_layers(source, config) if is_nvfp4 else []
    calibrates = is_nvfp4 and RECIPES[config.precision.recipe].fp4_activations
    run = _run_config(source)
    if calibrates:
        check_task_is_known(config, source, run)
    config = with_run_settings(config, run)

    with new_folder(output) if world.rank() == 0 else nullcontext() as staging:
        if calibrates:
            policy, scales = _load_and_calibrate(
                source, config, layers, calibration_rows, calibration_tokens
            )
        else:
            policy = _load_finite(source, config if is_nvfp4 else _with_recipe(config, "bf16"))
            scales = {}
        if staging is None:
            list(gather_weights(policy))  # Iterating sends this rank's shards to rank 0.
        else:
            size = _write(staging, source, config, policy, layers, scales)
            if run is not None and (drafter := saved_drafter(source)):
                export_drafter(drafter, staging, output, run.rollout.draft_tokens)
    world.barrier()  # No rank may exit before rank 0 has renamed the finished folder.
    if world.rank() == 0:
        say(f"Wrote the {format} export to {output} ({size / 1e6:,.1f} MB of weights)")
        if saved_drafter(source):
            say(f"The run's drafter is in {output / DRAFTER}, in the format of `speculators`.")
        folder = output.expanduser().absolute()
        for line in serving_commands(folder, source.architecture, config, is_nvfp4=is_nvfp4):
            say(line)


def _run_config(source: ModelSource) -> Config | None:
    """Return the config of the run that saved `source`, or None if it is no checkpoint."""
    if source.folder is None or not source.is_checkpoint:
        return None
    return load_config(source.folder / RUN_CONFIG)


def _load_and_calibrate(
    source: ModelSource, config: Config, nvfp4_layers: list[int], rows: int, max_tokens: int | None
) -> tuple[Policy, Mapping[str, float]]:
    """Return the model to write, and its experts' static input scales."""
    # Calibrate `naive-nvfp4` as `nvfp4`: its codes are the same, but its activations depend on the
    # layout.
    config = _with_recipe(config, "nvfp4")
    shares = Counter(Shares(config.task_weights, rows, config.run.seed).order(1))
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(open_task(own, source, name, grades=False))
            for name, own in config.task_configs.items()
            if shares[name]
        ]
        prompts = [read_prompts(task, shares[task.name]) for task in tasks]
        policy = _load_finite(source, config)
        texts = [
            text
            for task, own in zip(tasks, prompts, strict=True)
            for text in sample_texts(task, policy, own, max_tokens)
        ]
    calibration = calibrate(policy, nvfp4_layers, texts, config.learner.micro_batch_tokens)
    if not source.architecture.is_dense:
        experts = len(nvfp4_layers) * source.architecture.experts
        say(
            f"Calibration never reached {calibration.unreached:,} of {experts:,} experts. "
            "Every expert takes the input scales of its layer."
        )
    return policy, calibration.input_scales


def _load_finite(source: ModelSource, config: Config) -> Policy:
    policy = load_policy(source, config, trainable=False)
    if parameter := first_non_finite(policy):
        place = "" if parameter.layer is None else f" in layer {parameter.layer}"
        raise UserError(
            f"The weight {parameter.name}{place} is not finite, so the model has diverged. "
            "Export an earlier checkpoint."
        )
    return policy


def _write(
    folder: Path,
    source: ModelSource,
    config: Config,
    policy: Policy,
    nvfp4_layers: list[int],
    input_scales: Mapping[str, float],
) -> int:
    """Write every file on rank 0, and return the weights' size. The other ranks send theirs."""
    tower = find_vision_tower(source, config.lora.base)
    hf = source.hf_config if tower else without_vision(source.hf_config)
    describe(folder, source, hf, config, nvfp4_layers)
    tensors = _tensors(policy, architecture_of(hf), input_scales, as_modelopt=bool(nvfp4_layers))
    if tower:
        tower.copy_processor_to(folder)
        tensors = chain(tensors, tower.tensors())
    return write_safetensors(folder, tensors)


def _tensors(
    policy: Policy, exported: Architecture, input_scales: Mapping[str, float], *, as_modelopt: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the policy's tensors, under the names that they have in the `exported` model."""
    count = len(exported.parameters)
    with progress("exporting", count) as show:
        for done, (gathered, values) in enumerate(gather_weights(policy), 1):
            parameter = exported.parameters[gathered.name]
            form = parameter.modelopt_form if as_modelopt else parameter.published_form
            yield from hf_tensors(parameter, form, values, input_scales.get(parameter.name))
            show(done / count)


def _nvfp4_layers(source: ModelSource, config: Config) -> list[int]:
    model = source.architecture
    count = model.layers
    if layers := [i for i in range(count) if model.recipe(i, config.precision).fp4_weights]:
        return layers
    raise UserError(
        f"precision.bf16_first_layers and precision.bf16_last_layers keep all {count} layers in "
        "BF16, so nothing would be in NVFP4. Lower them, or use --format hf."
    )


def _with_recipe(config: Config, recipe: RecipeName) -> Config:
    precision = config.precision.model_copy(update={"recipe": recipe})
    return config.model_copy(update={"precision": precision})
