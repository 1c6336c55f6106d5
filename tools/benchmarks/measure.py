"""Model shapes, timers, the profiler, and the mismatch check that goes with every measurement."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import ArrayLike
from torch.autograd import DeviceType

from megatron_fp4 import Config, load_config
from megatron_fp4.errors import MismatchError
from megatron_fp4.learner.forward import score
from megatron_fp4.model.policy import Policy
from megatron_fp4.rollouts.gap import logprob_gaps
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.terminal import say
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import find_model

Row = dict[str, str | float]
RECIPES = ("nvfp4", "bf16")
QWEN3_30B_A3B = (
    "model.layers=48",
    "model.hidden_size=2048",
    "model.heads=32",
    "model.kv_heads=4",
    "model.head_dim=128",
    "model.experts=128",
    "model.top_k=8",
    "model.expert_width=768",
    "model.vocab_size=151936",
    "rollout.ignore_eos=true",
)
GLM_4_5_AIR = (
    "model.family=glm4_moe",
    "model.hf_overrides={attention_bias: true, max_position_embeddings: 131072}",
    "model.layers=46",
    "model.hidden_size=4096",
    "model.heads=96",
    "model.kv_heads=8",
    "model.head_dim=128",
    "model.experts=128",
    "model.top_k=8",
    "model.expert_width=1408",
    "model.vocab_size=151552",
)
QWEN3_5_35B_A3B = (
    "model.family=qwen3_5_moe_text",
    "model.layers=40",
    "model.hidden_size=2048",
    "model.heads=16",
    "model.kv_heads=2",
    "model.head_dim=256",
    "model.experts=256",
    "model.top_k=8",
    "model.expert_width=512",
    "model.vocab_size=248320",
)


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return str(value)


def format_range(values: Iterable[float]) -> str:
    """Format several runs' values as "lowest to highest"."""
    ordered = sorted(map(float, values))
    return " to ".join(dict.fromkeys(map(format_cell, (ordered[0], ordered[-1]))))


def seconds(work: Callable[[], object]) -> float:
    """Return the wall time of `work`, including the GPU work that it queues."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def graph_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    """Return the median time of `work` in a CUDA graph, which excludes the host's launch time."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    return statistics.median(seconds(graph.replay) for _ in range(7)) / repeats


def read_bandwidth() -> float:
    """Return the most bytes a second that the card reads. Decode only reads, which beats a copy."""
    source = torch.randn(1 << 30, device="cuda")
    sums = source.new_empty(len(source) // 4096)

    def rate(block: int) -> float:
        read = partial(_sum_blocks[(len(source) // block,)], source, sums, block, num_warps=8)
        times = [seconds(lambda: [read() for _ in range(10)]) for _ in range(5)]
        return 10 * source.nbytes / min(times)

    return max(map(rate, (4096, 16384)))


@triton.jit
def _sum_blocks(source: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(source + block * BLOCK + tl.arange(0, BLOCK))))


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float:
    return torch.cuda.max_memory_allocated() / 2**30


def checked_mismatch(
    policy: Policy, rollouts: Sequence[Rollout], learned: Sequence[ArrayLike]
) -> float:
    """Return the largest log-prob gap, and raise if an aligned recipe has one."""
    largest = float(np.abs(logprob_gaps(rollouts, learned)).max())
    if policy.precision.aligned and largest != 0:
        raise MismatchError(f"Sampler and learner differ by {largest}, so the timing is invalid.")
    return largest


def scored_mismatch(policy: Policy, rollouts: Sequence[Rollout]) -> float:
    """Score `rollouts` with the learner's forward, and return `checked_mismatch`."""
    return checked_mismatch(policy, rollouts, score(policy, rollouts, 1.0, 8192).logprobs)


def sampling_model(*overrides: str) -> tuple[Policy, Config]:
    """Load a frozen model with random weights, of Qwen3-30B-A3B's shape unless overridden."""
    release_memory()
    config = load_config(None, [*QWEN3_30B_A3B, *overrides])
    return load_policy(find_model(config.model), config, trainable=False), config


@dataclass
class Profile:
    """The time during which any kernel ran, which is set when the profiler stops."""

    seconds: float = 0.0


@contextmanager
def profiled(title: str) -> Iterator[Profile]:
    """Print the GPU time of the enclosed work, by kernel.

    Under PDL a kernel starts early and waits for its inputs, so its time counts only from the end
    of the previous kernel.
    """
    result = Profile()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield result
        torch.cuda.synchronize()
    on_gpu = (event for event in profile.events() if event.device_type == DeviceType.CUDA)
    durations: dict[str, list[float]] = defaultdict(list)
    now = 0.0
    for event in sorted(on_gpu, key=lambda event: event.time_range.end):
        name = event.name.replace("at::native::", "")
        durations[name].append(event.time_range.end - max(event.time_range.start, now))
        now = event.time_range.end
    result.seconds = sum(map(sum, durations.values())) / 1e6
    say(f"{title}: {1e3 * result.seconds:.1f} ms in kernels")
    for name, micros in sorted(durations.items(), key=lambda item: -sum(item[1]))[:32]:
        mean = statistics.fmean(micros)
        say(f"{sum(micros) / 1e3:8.2f} ms {len(micros):6} × {mean:7.1f} µs {name[:70]}")
