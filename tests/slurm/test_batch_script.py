"""slurm/train.sbatch on a real cluster. With REQUIRE_SLURM set, as in CI, it is never skipped."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.runs import ROOT, TINY, environment, read_rows
from tests.support.waiting import wait_until

NAMESPACES = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
GATED_REWARD = """
import pathlib, time

def reward(data_source, solution_str, ground_truth, extra_info):
    while not pathlib.Path(__file__).with_name("gate open").exists():
        time.sleep(0.05)
    return len(solution_str)
"""
# A stand-in for srun with Pyxis, under which the image's variables replace the job's.
PYXIS = """#!/usr/bin/env bash
for word; do
    if [[ $word == --container-* ]]; then echo "$word"; else words+=("$word"); fi
done
export PYTHONPATH=${0%/*}/image HF_HOME=/image HF_HUB_CACHE=/image
exec SRUN "${words[@]}"
"""
# A stand-in for the image's Python, which prints the variables that reach it.
SHOW_VARIABLES = "#!/usr/bin/env bash\nenv | grep -E '^(PYTHONPATH|HF_)'"


class Cluster:
    def __init__(self, state, process):
        self.state, self.process = state, process

    def run(self, *command, cwd=None, **variables):
        inside = ("nsenter", f"--net=/proc/{self.process.pid}/ns/net")
        settings = environment(SLURM_CONF=str(self.state / "slurm.conf"), **variables)
        settings = {name: value for name, value in settings.items() if value is not None}
        result = subprocess.run(
            [*inside, *map(str, command)], env=settings, cwd=cwd, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()


class Job:
    """A three-step run whose first step lasts until `open_gate`. Every path has a space in it."""

    def __init__(self, cluster, folder, *options, **variables):
        self.cluster, self.folder, self.run_dir = cluster, folder, folder / "the run"
        folder.mkdir()
        (folder / "the code").symlink_to(ROOT)
        (folder / "the reward.py").write_text(GATED_REWARD)
        (folder / "the config.yaml").write_text("run: {steps: 3}\nreward: {timeout_s: 900}")
        self.id = cluster.run(
            *("sbatch", "--parsable", "--time=120", "--output=the log", *options),
            *(ROOT / "slurm/train.sbatch", "the run", "the config.yaml", *TINY),
            f"reward.function={folder}/the reward.py:reward",
            cwd=folder,
            **{
                "MEGATRON_FP4_DIR": str(folder / "the code"),
                "PYTHON": sys.executable,
                "RANKS_PER_NODE": "1",
                "CUDA_VISIBLE_DEVICES": "",
                "OMP_NUM_THREADS": "1",
                "GLOO_SOCKET_IFNAME": None,  # This network has no interface but loopback.
            }
            | variables,
        )

    def log(self):
        path = self.folder / "the log"
        return path.read_text() if path.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.cluster.run("scontrol", "show", "job", self.id))[
            1
        ]

    def has_ended(self):
        time.sleep(0.25)  # Poll slowly, since each query starts a process.
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait_for(self, text):
        wait_until(lambda: self.has_ended() or text in self.log(), self.log)
        assert text in self.log()

    def set_time_limit(self, minutes):
        self.cluster.run("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def open_gate(self):
        (self.folder / "gate open").touch()

    def steps(self):
        return [row["step"] for row in read_rows(self.run_dir / "metrics.jsonl")]


def missing_requirement():
    for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"):
        if shutil.which(program) is None:
            return f"needs {program}; .ci/run names the Debian packages"
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        return "needs root, to give the cluster a network of its own"
    return None


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := missing_requirement():
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    state = tmp_path_factory.mktemp("slurm")
    command = [*NAMESPACES, "bash", Path(__file__).with_name("cluster.sh"), state]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        wait_until(lambda: (state / "started").exists() or process.poll() is not None)
        assert process.poll() is None, "the cluster did not start"
        cluster = Cluster(state, process)
        wait_until(lambda: cluster.run("sinfo", "-h", "-t", "idle", "-o", "%D") == "2")
        yield cluster


@pytest.fixture(scope="module")
def jobs(cluster, tmp_path_factory):
    """Two jobs that share node n1, each warned by Slurm itself during its first step."""
    root = tmp_path_factory.mktemp("jobs")
    jobs = (
        Job(cluster, root / "two nodes", "--nodes=2", "--mem=2000"),
        Job(cluster, root / "one node", "--nodelist=n1", "--mem=2000", MAX_REQUEUES="0"),
    )
    for job in jobs:
        job.wait_for("requeued 0 times")
        job.set_time_limit(20)  # Inside the script's 30 minutes of warning.
    for job in jobs:
        job.wait_for("The time limit is near")
        job.set_time_limit(120)
    for job in jobs:
        job.wait_for("Kernels:")  # Both jobs are past their rendezvous, and both are still on n1.
    for job in jobs:
        job.open_gate()
    for job in jobs:
        wait_until(job.has_ended, job.log)
    return jobs


def test_two_nodes_train_save_at_the_warning_requeue_and_finish(jobs):
    job = jobs[0]
    assert (job.field("JobState"), job.field("Restarts")) == ("COMPLETED", "1"), job.log()
    assert job.steps() == [1, 2, 3]
    first, last = sorted((job.run_dir / "checkpoints").iterdir())
    assert (first.name, last.name) == ("step-000001", "step-000003")
    assert len(list(last.glob("tensors/*.distcp"))) == 2
    assert not (job.run_dir / "stop").exists()
    assert "Gloo listens on lo." in job.log()


def test_a_job_on_the_same_node_saves_but_is_not_requeued_past_its_cap(jobs):
    job = jobs[1]
    assert (job.field("JobState"), job.field("Restarts")) == ("FAILED", "0"), job.log()
    assert "MAX_REQUEUES=0 is used up" in job.log()
    assert job.steps() == [1]
    assert (job.run_dir / "checkpoints/step-000001").is_dir()


def finished(job):
    wait_until(job.has_ended, job.log)
    return job


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def test_an_exclusive_job_gets_all_of_its_nodes_memory(cluster, tmp_path):
    show_grant = '#!/bin/sh\nscontrol --details show job "$SLURM_JOB_ID"'
    python = script(tmp_path / "python", show_grant)
    job = finished(Job(cluster, tmp_path / "job", "--exclusive", PYTHON=python))
    assert re.search(r" Mem=(\d+)", job.log())[1] == "4000"


@pytest.mark.parametrize("is_mounted", [False, True], ids=["by default", "by the user"])
def test_in_a_container_our_code_comes_first_and_the_cache_is_mounted(
    cluster, tmp_path, is_mounted
):
    script(tmp_path / "srun", PYXIS.replace("SRUN", shutil.which("srun")))
    cache = tmp_path / "the cache" / "huggingface"
    job = Job(
        cluster,
        tmp_path / "job",
        CONTAINER_IMAGE="image.sqsh",
        CONTAINER_MOUNTS=f"/scratch:{cache}:ro" if is_mounted else None,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        PYTHON=script(tmp_path / "python", SHOW_VARIABLES),
        XDG_CACHE_HOME=str(cache.parent),
        HF_HOME=None,
        HF_HUB_CACHE=None,
    )
    seen = dict(line.split("=", 1) for line in finished(job).log().splitlines() if "=" in line)
    code = job.folder / "the code"
    assert seen["PYTHONPATH"] == f"{code}:{code}/kernels:{tmp_path}/image"
    assert (seen["HF_HOME"], seen["HF_HUB_CACHE"]) == (str(cache), f"{cache}/hub")
    mounts = [mount for mount in seen["--container-mounts"].split(",") if str(cache) in mount]
    assert mounts == [f"/scratch:{cache}:ro" if is_mounted else f"{cache}:{cache}"]
    assert cache.is_dir() != is_mounted


def test_a_job_that_was_granted_gpus_and_sees_none_fails_and_trains_nothing(cluster, tmp_path):
    # This cluster has no GPUs to grant, so the task is told of some that do not exist.
    grant = f'#!/bin/sh\nSLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=99 exec {sys.executable} "$@"'
    job = Job(cluster, tmp_path / "job", PYTHON=script(tmp_path / "python", grant))
    job.open_gate()
    assert finished(job).field("JobState") == "FAILED"
    assert "error: Slurm granted GPUs (SLURM_GPUS_ON_NODE=8), but torch" in job.log()
    assert re.search(r"exitcode *: 2\b", job.log())
    assert not (job.run_dir / "metrics.jsonl").exists()
