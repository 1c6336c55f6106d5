"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from megatron_fp4.cli.arguments import Settings, app, path_option, start_up_for_model


@app.command()
def export(
    format: Annotated[
        Literal["hf", "nvfp4", "peft"],
        typer.Option(
            help="hf: BF16, for transformers. nvfp4: ModelOpt's format, for a server. "
            "peft: only a LoRA run's adapters."
        ),
    ],
    output: Annotated[Path, path_option("The folder to create. It may exist if empty.")],
    calibration_rows: Annotated[
        int, typer.Option(min=1, help="Responses to sample for nvfp4's activation scales.")
    ] = 256,
    calibration_tokens: Annotated[
        int, typer.Option(min=1, help="The most tokens in each of those responses.")
    ] = 2048,
    settings: Settings = None,
) -> None:
    """Write model.path as a Hugging Face folder, with its tokenizer."""
    config = start_up_for_model(settings)
    from megatron_fp4.export.adapter import export_adapter
    from megatron_fp4.export.command import export_model

    if format == "peft":
        export_adapter(config, output)
    else:
        export_model(config, format, output, calibration_rows, calibration_tokens)
