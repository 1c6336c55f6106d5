import sys
from pathlib import Path

import pytest

from megatron_fp4.cli import main
from megatron_fp4.config.model import ParallelConfig
from megatron_fp4.parallel import world
from tests.support.gloo import assert_no_worker_is_left, count_workers
from tests.support.runs import TINY, run_module


def test_no_command_leaves_a_gloo_worker_running(tmp_path):
    output = run_module("tests.cli.test_clean_exit", tmp_path).stdout
    assert output.count("ended cleanly") == len(commands(tmp_path))


def commands(folder):
    rows, task = folder / "rows.jsonl", "task:next-digit"
    return [
        ("train", f"run.dir={folder / 'train'}", "run.steps=1", "algorithm.kl_coef=0.1"),
        ("distill", f"run.dir={folder / 'distill'}", "run.steps=1"),
        ("sft", f"run.dir={folder / 'sft'}", "run.steps=1"),
        ("eval", f"data.eval={task}"),
        ("generate", "--input", task, "--output", rows),
        ("score", "--input", rows, "--output", rows),
        ("align", "--report", folder / "report"),
        ("doctor", "--quantization"),
        ("export", "--format", "nvfp4", "--output", folder / "export", "--calibration-rows", 2),
    ]


if __name__ == "__main__":
    for command in commands(Path(sys.argv[1])):
        world.start(ParallelConfig())
        assert count_workers() > 0
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*map(str, command), *TINY])
        assert_no_worker_is_left()
        print(command[0], "ended cleanly")
