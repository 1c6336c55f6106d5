"""Argument parsing and printing. Each command imports its work late, so `--help` is quick."""

from megatron_fp4.cli.entry import main

__all__ = ["main"]
