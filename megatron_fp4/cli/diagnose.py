"""The `align` and `doctor` commands."""

import gc
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from megatron_fp4.cli.arguments import Settings, app, path_option, start_up
from megatron_fp4.config.schema import Config
from megatron_fp4.errors import MismatchError, UserError
from megatron_fp4.terminal import printable, say

SwitchName = Literal["scale-domain", "rounding", "accumulation", "composition"]


@app.command()
def align(
    report: Annotated[Path, path_option("The folder for report.json and report.html.")],
    settings: Settings = None,
    input: Annotated[
        Path | None,
        path_option("Rollouts with log-probs, from `generate`, the guard, vLLM or SGLang."),
    ] = None,
    switch: Annotated[
        SwitchName | None, typer.Option(help="Make the sampler differ in this one way.")
    ] = None,
    from_layer: Annotated[
        int | None, typer.Option(help="The first layer that the switch changes. Default: 0.")
    ] = None,
) -> None:
    """Compare sampler and learner, and locate a difference. Exits 0 when equal, 3 when not."""
    if switch and input:
        raise UserError("--switch changes our sampler, but --input replaces it. Give only one.")
    if from_layer is not None and not switch:
        raise UserError("--from-layer says where a switch starts. Name one with --switch.")
    config = _heaviest_task(start_up(settings))
    from megatron_fp4.diagnostics.align.command import HTML_REPORT, align
    from megatron_fp4.diagnostics.align.switches import Switch
    from megatron_fp4.weights.source import with_hub_precision

    config = with_hub_precision(config)
    result = align(config, report, input, Switch(switch, from_layer or 0) if switch else None)
    _show(f"{result.summary()}\n\nThe report is {report / HTML_REPORT}")
    if not result.comparison.equal:
        raise MismatchError(result.verdict())


@app.command()
def doctor(
    settings: Settings = None,
    run: Annotated[
        Path | None,
        path_option("A finished run's folder, for its time split. Default: run.dir."),
    ] = None,
    quantization: Annotated[
        bool, typer.Option("--quantization", help="Add each layer's NVFP4 error, and the KL.")
    ] = False,
) -> None:
    """Check that a config is ready for NVFP4 on this machine, and estimate the gain."""
    config = _heaviest_task(start_up(settings))
    from megatron_fp4.diagnostics.doctor.command import examine
    from megatron_fp4.diagnostics.doctor.machine import machine_report
    from megatron_fp4.diagnostics.doctor.quantization import quantization_report
    from megatron_fp4.weights.source import with_hub_precision

    _show(f"{machine_report(config)}\n")
    config = with_hub_precision(config)
    if quantization:
        _show(f"{quantization_report(config).summary()}\n")
        gc.collect()  # Free that report's model before the next one is loaded.
    _show(examine(config, run))


def _heaviest_task(config: Config) -> Config:
    name = max(weights := config.task_weights, key=weights.__getitem__)
    if name:
        say(f"Sampling tasks.{name}, which has the largest weight.")
    return config.task_configs[name]


def _show(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(printable(text), flush=True)
