"""Small models and configs, and ways to run the product in other processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from megatron_fp4 import load_config
from megatron_fp4.rollouts.record import Request
from megatron_fp4.seeds import derive_seed
from tests.support.forked_ranks import fork_ranks

ROOT = Path(__file__).parents[2]
# Weights large enough that every operator and every route matters to the log-probs.
TINY = (
    "model.hidden_size=64",
    "model.head_dim=16",
    "model.experts=4",
    "model.expert_width=32",
    "model.init_std=0.15",
    "rollout.max_new_tokens=6",
    "rollout.prompts_per_step=3",
    "rollout.group_size=4",
    "data.max_prompt_tokens=32",
    f"reward.function={ROOT}/tests/support/rewards.py:checksum",
    "reward.workers=1",
    "optim.lr=1e-2",
    "eval.at_start=false",
)


def tiny_config(*overrides):
    return load_config(None, [*TINY, *map(str, overrides)])


def random_requests(lengths, copies=1, vocabulary=256):
    generator = np.random.default_rng(0)
    prompts = [generator.integers(vocabulary, size=length).tolist() for length in lengths]
    return [
        Request(ids, derive_seed(row, copy))
        for row, ids in enumerate(prompts)
        for copy in range(copies)
    ]


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def environment(**extra):
    inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return inherited | loopback | {"PYTHONPATH": os.pathsep.join(paths)} | extra


def run_module(module, *arguments, check=True, **extra_environment):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(
        command, env=environment(**extra_environment), capture_output=True, text=True, timeout=900
    )
    assert not check or result.returncode == 0, result.stderr[-6000:]
    return result


def run_cli(*arguments, **options):
    return run_module("megatron_fp4", *arguments, **options)


def run_ranks(ranks, module, *arguments, **options):
    """Run `module` on `ranks` ranks. Forking them is quicker, but gives them one hash seed.

    torchrun is used instead on a GPU, since CUDA does not survive a fork, and with environment
    variables in `options`, since an import may need to see them.
    """
    if options or torch.cuda.is_available():
        return torchrun(ranks, module, *arguments, **options)
    command = ["tests.support.one_card", module, *arguments]
    result = fork_ranks(ranks, command, environment(OMP_NUM_THREADS="1"), timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    return result


def torchrun(ranks, module, *arguments, **options):
    """Run `module` under torchrun, on loopback. Ranks may outnumber the GPUs."""
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    launch = (*rendezvous, f"--nproc-per-node={ranks}", "-m", "tests.support.one_card", module)
    return run_module("torch.distributed.run", *launch, *arguments, OMP_NUM_THREADS="1", **options)
