"""Argument parsing and printing. Commands import torch only when they run, so `--help` is quick."""

from megatron_fp4.cli.entry import main

__all__ = ["main"]
