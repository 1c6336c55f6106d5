"""The commands that train, sample, score and evaluate."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from megatron_fp4 import api
from megatron_fp4.cli.arguments import (
    Settings,
    app,
    path_option,
    read_settings,
    start_up,
    start_up_for_model,
)

Output = Annotated[Path, path_option("The JSONL file to write.")]


# Unknown options reach the config's reader, which knows the counterparts of slime's flags.
@app.command(context_settings={"ignore_unknown_options": True})
def train(settings: Settings = None) -> None:
    """Train with GRPO. Resumes when run.dir holds a checkpoint."""
    api.train(read_settings(settings))


@app.command()
def sft(settings: Settings = None) -> None:
    """Fine-tune on given responses, as a warm start. Resumes as `train` does."""
    config = start_up(settings)
    from megatron_fp4.training.algorithms import sft
    from megatron_fp4.weights.source import with_hub_precision

    sft.sft(with_hub_precision(config, resumes=True))


@app.command()
def distill(settings: Settings = None) -> None:
    """Distil a reference model, by default the BF16 original. Resumes as `train` does."""
    config = start_up(settings)
    from megatron_fp4.training.algorithms import distill
    from megatron_fp4.weights.source import with_hub_precision

    distill.distill(with_hub_precision(config, resumes=True))


@app.command()
def generate(
    input: Annotated[str, typer.Option(help="Prompts in any data format, or rows of prompt_ids.")],
    output: Output,
    settings: Settings = None,
) -> None:
    """Sample one response to each prompt, and write them in input order."""
    api.generate(read_settings(settings), input, output)


@app.command()
def score(
    input: Annotated[Path, path_option("JSONL rows with prompt_ids and response_ids.")],
    output: Output,
    settings: Settings = None,
) -> None:
    """Compute each response token's log-prob with the learner's forward pass."""
    api.score(read_settings(settings), input, output)


@app.command("eval")
def evaluate(
    settings: Settings = None,
    output: Annotated[
        Path | None, path_option("Also write every graded response to this JSONL file.")
    ] = None,
) -> None:
    """Print avg@k and pass@k on data.eval, as JSON."""
    config = start_up_for_model(settings)
    config.check_secrets_given(grades=True)
    from megatron_fp4.training.evaluation import evaluate_model

    metrics = evaluate_model(config, output)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(metrics, indent=2))
