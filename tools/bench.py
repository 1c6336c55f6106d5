"""Benchmark the sampler, the learner and single layers on a GPU, each against a baseline.

    python tools/bench.py BENCHMARK [key=value ...] [--json FILE]

`rollout` and `learner` also run under torchrun, at the shape and layout that the keys give.
"""

import argparse
import importlib
import json
import sys
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.errors import MismatchError, UserError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "benchmark",
        choices=[
            "dapo",
            "drafter_cost",
            "drafter_learning",
            "experts",
            "delta_net",
            "rollout",
            "tail",
            "sharded",
            "learner",
            "prompts",
            "step",
            "distill",
        ],
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config overrides")
    parser.add_argument("--glm", action="store_true", help="GLM-4.5-Air's shape, not Qwen3-30B's")
    parser.add_argument("--qwen3-5", action="store_true", help="Qwen3.5-35B-A3B's shape")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--recipes", nargs="+", help="the recipes to run (default: all)")
    parser.add_argument(
        "--sizes",
        nargs="+",
        help="experts: rows per expert; learner: sequence lengths; prompts: prompt lengths; "
        "rollout, tail, sharded: BATCH[xCONTEXT[/GROUP_SIZE]], such as 64x8192/16",
    )
    parser.add_argument("--tokens", type=int, default=65536, help="learner: tokens in an update")
    parser.add_argument("--seed", type=int, default=1, help="dapo: the seed of the lengths")
    parser.add_argument("--runs", type=int, default=3, help="repetitions behind each range")
    parser.add_argument("--profile", action="store_true", help="print the time by kernel")
    return parser.parse_intermixed_args()


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        raise UserError("The benchmarks need a GPU.")
    import_megatron()
    from megatron_fp4.parallel import world
    from tools.benchmarks.measure import GLM_4_5_AIR, QWEN3_5_35B_A3B, format_cell, read_bandwidth

    torch.cuda.set_device(world.device())
    arguments.overrides[:0] = GLM_4_5_AIR if arguments.glm else ()
    arguments.overrides[:0] = QWEN3_5_35B_A3B if arguments.qwen3_5 else ()
    arguments.bandwidth = read_bandwidth()
    rows = list(importlib.import_module(f"tools.benchmarks.{arguments.benchmark}").run(arguments))
    world.leave()
    if world.rank() != 0:
        return
    card = f"{world.size()} × {torch.cuda.get_device_name()}"
    columns = list(dict.fromkeys(key for row in rows for key in row))
    title = f"{arguments.benchmark} on {card}, reading {arguments.bandwidth / 1e12:.2f} TB/s"
    table = Table(*columns, title=title, box=None)
    for row in rows:
        table.add_row(*(format_cell(row.get(column, "")) for column in columns))
    Console(width=max(Console().width, 200)).print(table)
    if arguments.json:
        result = {"card": card, "bytes_per_second": arguments.bandwidth, "rows": rows}
        arguments.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    try:
        main()
    except (UserError, MismatchError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 3)
