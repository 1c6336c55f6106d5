"""The Typer application, and the arguments that all its commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_fp4.api import warn_if_run_is_unused
from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.config.loading import load_config
from megatron_fp4.config.schema import Config

app = typer.Typer(
    help="GRPO on NVFP4 mixture-of-experts models, with sampler and learner equal bit for bit.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.yaml] [KEY=VALUE]...",
        help="A config file and overrides such as run.steps=10. Every key has a default.",
        show_default=False,
    ),
]


def path_option(help: str) -> Any:
    """Declare a path option that expands `~`, which a shell does not do in `--output=~/x`."""
    return typer.Option(help=help, callback=lambda value: value and value.expanduser())


def read_settings(settings: list[str] | None) -> Config:
    """Build the config from a command's arguments: an optional file, and then overrides."""
    words = list(settings or [])
    first = words[0] if words else "="
    has_file = not ("=" in first or first.startswith("--")) or Path(first).is_file()
    return load_config(words.pop(0) if has_file else None, words)


def start_up(settings: list[str] | None) -> Config:
    """Build the config and then import Megatron, so that a typo is reported without the wait."""
    config = read_settings(settings)
    import_megatron()
    return config


def start_up_for_model(settings: list[str] | None) -> Config:
    """Do `start_up` for a command that loads `model.path` and never the run in `run.dir`."""
    config = start_up(settings)
    import megatron_fp4.parallel.world  # noqa: F401  # With this, one rank downloads for all.
    from megatron_fp4.weights.source import with_hub_precision

    warn_if_run_is_unused(config)
    return with_hub_precision(config)
