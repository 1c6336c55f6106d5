"""What the rollout benchmarks share: timing steady-state decode, and its bandwidth bounds."""

import re
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.errors import UserError
from megatron_fp4.families.dtypes import BF16, NVFP4
from megatron_fp4.model.hooks import observed
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.decode_plan import MAX_STEPS, MIN_STEPS
from megatron_fp4_kernels.runtime.sizes import cdiv
from tools.benchmarks import measure
from tools.benchmarks.measure import Row

_TIMED_DECODES = 2


class Workload(NamedTuple):
    """`batch` responses in groups of `group_size`, to random prompts of `context` tokens."""

    batch: int
    context: int
    group_size: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*)(?:/([1-9]\d*))?)?", text)):
            raise UserError(
                f"Cannot read the size {text!r}. Write it as 64, 64x8192 or 64x8192/16."
            )
        return cls(int(match[1]), int(match[2] or 900), int(match[3] or 1))

    def requests(self, vocab_size: int) -> list[Request]:
        size = (cdiv(self.batch, self.group_size), self.context)
        prompts = np.random.default_rng(0).integers(vocab_size, size=size).tolist()
        return [Request(prompts[seed // self.group_size], seed) for seed in range(self.batch)]


class _Snapshot(NamedTuple):
    """The clock and the counters after one multi-step decode."""

    seconds: float
    generated: int
    sent_bytes: np.ndarray


@dataclass
class Decode:
    """Measurements of a full batch's decode, after its graph is captured and before any row ends.

    generated: a response's mean length half-way through the timed steps.
    touched: for each layer, how many of this rank's experts had a row in one step.
    sent_bytes: the bytes that one step sends in dispatch, and in combine.
    """

    rollouts: list[Rollout]
    step_seconds: float
    prefill_seconds: float
    generated: float
    touched: list[int]
    sent_bytes: np.ndarray


def time_decode(
    new_sampler: Callable[[RolloutConfig], Sampler],
    config: RolloutConfig,
    requests: list[Request],
    profile: bool,
) -> Decode:
    """Time a few multi-step decodes. With `profile`, one more follows under the profiler."""
    chunks = sum(len(request.prompt_ids) for request in requests) // config.max_batch_tokens + 2
    # The decodes have 1, 1, 2 and 4 times MIN_STEPS. The second and third are timed.
    tokens = chunks + 5 * MIN_STEPS + profile * MAX_STEPS
    sampler = new_sampler(config.model_copy(update={"max_new_tokens": tokens}))
    snapshots: list[_Snapshot] = []
    offsets: dict[int, torch.Tensor] = {}
    batch = 0

    def record_rows(layer: int, *arguments: Any) -> None:
        if len(snapshots) == 1 and not torch.cuda.is_current_stream_capturing():
            offsets[layer] = arguments[-1].offsets

    def record_progress(_: float) -> None:
        nonlocal batch
        generated = [seq.sampled_tokens for seq in sampler.scheduler.admitted.values()]
        if generated and min(generated) > 0:
            batch = batch or len(generated)
            traffic = sampler.policy.traffic
            sent = np.array((traffic.dispatch_bytes, traffic.combine_bytes))
            snapshots.append(_Snapshot(time.perf_counter(), sum(generated), sent))
        if profile and len(snapshots) == _TIMED_DECODES + 2:
            profiler.enter_context(measure.profiled(f"{MAX_STEPS} steps of {batch}"))
        else:
            profiler.close()

    with ExitStack() as observers, ExitStack() as profiler:
        for layer, operators in sampler.policy.operators.items():
            observers.enter_context(observed(operators, "gate_up", partial(record_rows, layer)))
        start = time.perf_counter()
        rollouts = sampler.generate(requests, on_progress=record_progress)
    if batch * world.data_parallel_size() < len(requests) or sampler.counts.evictions:
        raise UserError(
            f"Only {batch} responses decode at a time. Choose a smaller batch or context."
        )
    first, last = snapshots[1], snapshots[_TIMED_DECODES + 1]
    steps = (last.generated - first.generated) / batch
    return Decode(
        rollouts,
        step_seconds=(last.seconds - first.seconds) / steps,
        prefill_seconds=snapshots[0].seconds - start,
        generated=(first.generated + last.generated) / (2 * batch),
        touched=[int(rows.diff().count_nonzero()) for rows in offsets.values()],
        sent_bytes=(last.sent_bytes - first.sent_bytes) / steps,
    )


def describe(policy: Policy, workload: Workload, decode: Decode, bandwidth: float) -> Row:
    """Compare a step's time with two bounds that the memory `bandwidth` sets.

    The "floor" is the time to read each byte that the step needs once: the touched experts, the
    other weights and the cache. The "BF16 limit" is that time if all of those were in BF16.
    """
    model = policy.architecture
    expert = 3 * model.hidden_size * model.expert_width
    is_packed = [block.down.packed is not None for block in policy.moe_blocks.values()]
    experts = sum(
        count * expert * (NVFP4 if packed else BF16)
        for count, packed in zip(decode.touched, is_packed, strict=True)
    )
    others = sum(
        module.weight.nbytes
        for name, module in policy.named_weights()
        if not model.parameters[name].quantized
        and (model.tie_embeddings or not name.startswith("embedding"))
    )
    keys = (
        cdiv(workload.batch, workload.group_size) * workload.context
        + workload.batch * decode.generated
    )
    tp, replicas = policy.config.tensor_model_parallel_size, world.data_parallel_size()

    def cache_bytes(kv_cache: str) -> float:
        mixers = (model.mixers[layer] for layer in policy.operators)
        return sum(m.decode_bytes(tp, kv_cache, workload.batch, keys) for m in mixers) / replicas

    floor = (experts + others + cache_bytes(policy.precision.kv_cache)) / bandwidth
    bf16_limit = (BF16 * sum(decode.touched) * expert + others + cache_bytes("bf16")) / bandwidth
    return {
        "workload": f"{workload.batch} × {workload.context}"
        + f" / {workload.group_size}" * (workload.group_size > 1),
        "step ms": 1e3 * decode.step_seconds,
        "tokens/s": workload.batch / decode.step_seconds,
        "floor ms": 1e3 * floor,
        "share of floor": floor / decode.step_seconds,
        "BF16 limit ms": 1e3 * bf16_limit,
        "against it": bf16_limit / decode.step_seconds,
        "experts touched": statistics.fmean(decode.touched),
    }
