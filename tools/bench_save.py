"""Compare a run's peak host memory over two saves with `plan`, with and without `run.rollback`.

`python tools/bench_save.py [KEY=VALUE]...` trains four steps of random weights in each case, in two
concurrent processes. On a GPU the model is one of Qwen3-30B-A3B's layers with 32 experts, and the
runs take 9 GiB in `$TMPDIR`. On a CPU the model is small, and the host also holds what a GPU
would, so only the column of what a save adds can be compared with `plan`.
"""

import argparse
import resource
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import psutil

from megatron_fp4 import load_config
from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.plan.sizes import GIB

REWARD = Path(__file__).parent / "benchmarks/reward.py"
RUN = (
    "run.steps=4 run.save_every=2 run.keep_checkpoints=1 rollout.prompts_per_step=2 "
    "rollout.group_size=4 rollout.max_new_tokens=4 data.max_prompt_tokens=32 model.layers=1"
)
ON_GPU = (
    "model.hidden_size=2048 model.heads=32 model.kv_heads=4 model.head_dim=128 model.experts=32 "
    "model.top_k=8 model.expert_width=768"
)
ON_CPU = "model.hidden_size=256 model.experts=32 model.expert_width=256"


class HostMemory:
    """Samples the resident memory of this process and its workers in a background thread."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._workers = self._process.children(recursive=True)
        self.peak = self.now()
        threading.Thread(target=self._sample, daemon=True).start()

    def workers(self) -> int:
        total = 0
        for worker in self._workers:
            with suppress(psutil.NoSuchProcess):
                total += worker.memory_info().rss
        return total

    def now(self) -> int:
        return self._process.memory_info().rss + self.workers()

    def peak_since_start(self) -> int:
        """Return the kernel's record of this process's peak, plus what the workers hold now."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + self.workers()

    def _sample(self) -> None:
        while True:
            self.peak = max(self.peak, self.now())
            time.sleep(0.02)


def measure(overrides: list[str]) -> None:
    """Train with two saves, and print the memory at each."""
    import_megatron()
    import torch

    from megatron_fp4.parallel import world
    from megatron_fp4.training.algorithms.grpo import GRPO
    from megatron_fp4.training.trainer import open_run

    shape = ON_GPU if torch.cuda.is_available() else ON_CPU
    config = load_config(None, [*f"{RUN} {shape}".split(), *overrides])
    report = partial(print, f"run.rollback={config.run.rollback}, in GiB:", flush=True)
    with open_run(config, GRPO) as run:
        algorithm, memory = GRPO(run), HostMemory()
        peak = 0
        for step in run.steps():
            result = algorithm.step(step)
            peak, before, start = max(peak, memory.peak), memory.now(), time.perf_counter()
            memory.peak = before
            run.finish_step(step, result)
            if step == 1:
                report(
                    f"after step 1: {memory.now() / GIB:.2f} held, "
                    f"of which the workers {memory.workers() / GIB:.2f}"
                )
            if run.checkpointer.saved.step == step:
                size = sum(file.stat().st_size for file in config.run.dir.rglob("*.distcp"))
                report(
                    f"save of {size / GIB:.2f} in {time.perf_counter() - start:.1f} s: "
                    f"{before / GIB:.2f} held before, {(memory.peak - before) / GIB:.2f} added "
                    f"at its peak, {memory.now() / GIB:.2f} held after"
                )
        peak = max(peak, memory.peak, memory.peak_since_start())
        plan = plan_memory(run.learner.policy.architecture, config, Cluster())
    world.leave()
    parts = ", ".join(f"{part} {size / GIB:.2f}" for part, size in plan.host.items() if size)
    report(f"plan {plan.host_bytes / GIB:.2f}: {parts}")
    report(f"peak {peak / GIB:.2f}, which is {peak / plan.host_bytes:.0%} of the plan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    overrides = [f"reward.function={REWARD}:checksum", *parser.parse_args().overrides]
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        cases = [
            [*overrides, f"run.rollback={rollback}", f"run.dir={folder}/{rollback}"]
            for rollback in ("false", "true")
        ]
        list(pool.map(measure, cases))


if __name__ == "__main__":
    main()
