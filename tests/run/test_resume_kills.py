"""Kills runs with SIGKILL. Run as a module, this file imports once and forks each run."""

import gc
import itertools
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest

from megatron_fp4.model.specs import transformer_config
from megatron_fp4.run import lock
from megatron_fp4.training.algorithms.grpo import GRPO, train
from megatron_fp4.training.trainer import open_run
from megatron_fp4.weights.checkpoint.folder import list_checkpoints, verify
from megatron_fp4.weights.source import find_model
from tests.support.resuming import assert_same_run, checkpoint_names
from tests.support.runs import run_module, tiny_config

KILLS = 20
# A start, a step and its save touch the folder about this many times.
FILE_OPERATIONS = 90


def config_of(run_dir, steps=1000):
    saving = ("run.save_every=1", "run.keep_checkpoints=1", f"run.steps={steps}")
    return tiny_config(f"run.dir={run_dir}", "rollout.max_new_tokens=2", *saving)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def on_file_operations(run_dir, react):
    """Call `react` with the path, just before anything in `run_dir` is opened or changed."""

    def hook(event, arguments):
        if event.startswith(("open", "os.", "shutil.")) and str(run_dir) in str(arguments[:1]):
            react(str(arguments[0]))

    sys.addaudithook(hook)


def killed_at_file(run_dir, ending):
    on_file_operations(run_dir, lambda path: path.endswith(ending) and die())
    train(config_of(run_dir))


def killed_at_operation(run_dir, number):
    count = itertools.count()
    on_file_operations(run_dir, lambda path: next(count) == number and die())
    train(config_of(run_dir))


def killed_after_delay(run_dir, seconds):
    """The delay starts at the first logged step, so that the kill lands in training."""
    timer = threading.Timer(seconds, die)

    def start_timer(path):
        if path.endswith("samples.jsonl") and timer.ident is None:
            timer.start()

    on_file_operations(run_dir, start_timer)
    train(config_of(run_dir))


def interrupted_twice(run_dir):
    with open_run(config_of(run_dir), GRPO):
        signal.raise_signal(signal.SIGINT)
        (run_dir / "survived one").touch()
        signal.raise_signal(signal.SIGINT)


def in_a_fork(function, *arguments):
    if (child := os.fork()) == 0:
        function(*arguments)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def state_after_kill(run_dir, exit_code):
    checkpoints, log = list_checkpoints(run_dir), run_dir / "metrics.jsonl"
    for folder in checkpoints:
        verify(folder)
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return {
        "exit_code": exit_code,
        "saved": int(checkpoints[-1].name.removeprefix("step-")) if checkpoints else 0,
        "logged": [json.loads(line)["step"] for line in lines],
        "folders": checkpoint_names(run_dir),
    }


def warm_up(config):
    """Do the late imports that every fork would repeat, without starting a thread."""
    from transformers import AutoTokenizer, Qwen3MoeConfig  # noqa: F401

    transformer_config(find_model(config.model).architecture, config)
    gc.freeze()


def run_all(root):
    warm_up(config_of(root))
    lock.HEARTBEAT_SECONDS = 0.05  # After each kill, the next job waits for two heartbeats.
    run_dir, rng = root / "killed", random.Random(0)
    plan = [(killed_at_file, f"step-00000{step}.unfinished/manifest.json") for step in (1, 2)]
    for _ in range(KILLS // 2):
        plan.append((killed_at_operation, rng.randrange(FILE_OPERATIONS)))
        plan.append((killed_after_delay, rng.uniform(0, 0.2)))
    kills = [state_after_kill(run_dir, in_a_fork(victim, run_dir, when)) for victim, when in plan]
    steps = kills[-1]["saved"] + 1
    for folder in (run_dir, root / "unbroken"):
        assert in_a_fork(train, config_of(folder, steps)) == 0
    interrupted = in_a_fork(interrupted_twice, root / "interrupted")
    print(json.dumps({"kills": kills, "steps": steps, "interrupted": interrupted}))


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    root = tmp_path_factory.mktemp("kills")
    # Neither CUDA nor a pool of threads survives a fork.
    alone = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = run_module("tests.run.test_resume_kills", root, **alone)
    return json.loads(result.stdout.splitlines()[-1]) | {"root": root}


def test_a_kill_during_the_second_save_leaves_the_only_checkpoint_whole(outcome):
    assert outcome["kills"][1]["folders"] == ["step-000001", "step-000002.unfinished"]


def test_no_kill_loses_a_saved_step_or_logs_one_twice(outcome):
    kills = outcome["kills"]
    assert [kill["exit_code"] for kill in kills] == [-signal.SIGKILL] * (KILLS + 2)
    assert (saved := [kill["saved"] for kill in kills]) == sorted(saved)
    for kill in kills:
        steps = list(range(1, kill["saved"] + 2))
        assert kill["logged"] in (steps, steps[:-1])


def test_a_run_that_was_killed_many_times_equals_an_uninterrupted_one(outcome):
    root, steps = outcome["root"], outcome["steps"]
    assert_same_run(root / "killed", root / "unbroken", steps)
    assert checkpoint_names(root / "killed") == [f"step-{steps:06d}"]


def test_a_second_ctrl_c_aborts(outcome):
    assert (outcome["root"] / "interrupted/survived one").exists()
    assert outcome["interrupted"] == -signal.SIGINT


if __name__ == "__main__":
    run_all(Path(sys.argv[1]))
