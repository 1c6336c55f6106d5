"""Run the `align` command and write its report folder."""

import json
from contextlib import ExitStack
from pathlib import Path

from megatron_fp4.config.schema import Config
from megatron_fp4.diagnostics.align.aligner import Aligner, first_step
from megatron_fp4.diagnostics.align.engine_rows import read_engine_rows
from megatron_fp4.diagnostics.align.page import render_page
from megatron_fp4.diagnostics.align.report import Report
from megatron_fp4.diagnostics.align.switches import Switch
from megatron_fp4.errors import UserError
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.files import check_writable
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import find_model
from megatron_fp4_kernels.runtime.kernel_path import kernel_path

JSON_REPORT, HTML_REPORT = "report.json", "report.html"


def align(
    config: Config, folder: Path, input: Path | None = None, switch: Switch | None = None
) -> Report:
    """Compare sampler and learner, and write the report into `folder`. Every rank must call this.

    The verdict comes from a run without taps. A second run with taps only locates the difference.
    With `input`, the rollouts of that file take the place of our sampler's.
    """
    source = find_model(config.model)
    if switch is not None:
        switch.layers(config.precision, source.architecture)  # Refuse a bad one before loading.
    given = read_engine_rows(input, source.architecture) if input else []
    for name in (JSON_REPORT, HTML_REPORT):
        check_writable(folder / name)

    with ExitStack() as stack:
        requests, play = ([], None) if input else stack.enter_context(first_step(config, source))
        policy = load_policy(source, config, trainable=False)
        aligner = Aligner(policy, config, source.eos_ids, switch, play, source.tokenizer)
        comparison = aligner.compare(given or aligner.sample(requests))
        if given:
            trace = None if comparison.equal else aligner.trace_prompts(given)
        else:
            trace = aligner.trace(requests, comparison)

    report = Report(config, kernel_path(world.device()).value, switch, input, comparison, trace)
    if world.rank() == 0:
        _write(folder / JSON_REPORT, json.dumps(report.as_json(), indent=1) + "\n")
        _write(folder / HTML_REPORT, render_page(report, source.tokenizer))
    # When one rank exits with an error, torchrun ends the others, so all wait for the report.
    world.barrier()
    return report


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
