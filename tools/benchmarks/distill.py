"""Updates with a BF16 reference model, against a GRPO update of the same tokens."""

import statistics
from argparse import Namespace
from collections.abc import Iterator

import torch

from megatron_fp4 import Config, load_config
from megatron_fp4.learner.forward import Scores
from megatron_fp4.learner.loss import Example, distillation_loss, policy_loss
from megatron_fp4.learner.reference import Reference
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.plan.sizes import GIB
from megatron_fp4.rollouts.record import Request
from megatron_fp4.sampler import Sampler
from megatron_fp4.weights.load import load_reference
from megatron_fp4.weights.source import find_model
from tools.benchmarks import measure
from tools.benchmarks.measure import QWEN3_30B_A3B, Row, format_range
from tools.benchmarks.updates import NO_CLIPPING, Updates

# All 128 experts and the whole vocabulary, and 262,144 sampled tokens in an update.
WORKLOAD = (
    "model.layers=4",
    "data.max_prompt_tokens=1",
    "rollout.prompts_per_step=256",
    "rollout.group_size=1",
    "rollout.max_new_tokens=1024",
)
GRPO, DISTILL, PENALTY = "GRPO", "distill", "GRPO with kl_coef"


def run(arguments: Namespace) -> Iterator[Row]:
    settings = [*QWEN3_30B_A3B, *WORKLOAD, *NO_CLIPPING, *arguments.overrides]
    config = load_config(None, settings)
    workload = _Workload(config)
    configs = {GRPO: config, DISTILL: config}
    configs[PENALTY] = load_config(None, [*settings, "algorithm.kl_coef=0.01"])
    seconds: dict[str, list[float]] = {name: [] for name in configs}
    peaks, mismatches = {}, {}
    # The first round compiles kernels and pins host memory. It steps at a rate of zero, so that
    # each kind of update can be checked against the sampler.
    for rate in (0.0, *[config.optim.lr] * arguments.runs):
        for name, own in configs.items():
            torch.cuda.reset_peak_memory_stats()
            time, scores = workload.update(name, own, rate)
            peaks[name] = measure.peak_gib()
            if name not in mismatches:
                policy, rollouts = workload.updates.policy, workload.rollouts
                mismatches[name] = measure.checked_mismatch(policy, rollouts, scores.logprobs)
            else:
                seconds[name].append(time)
    if arguments.profile:
        with measure.profiled(DISTILL):
            workload.update(DISTILL, config, config.optim.lr)

    model = workload.updates.policy.architecture
    for name, own in configs.items():
        plan = plan_memory(model, own, Cluster(), None if name == GRPO else model)
        yield {
            "update": name,
            "tokens": scores.tokens,
            "seconds": format_range(seconds[name]),
            "× GRPO": statistics.median(seconds[name]) / statistics.median(seconds[GRPO]),
            "peak GiB": peaks[name],
            "above GRPO": peaks[name] - peaks[GRPO],
            "planned GiB": plan.update_bytes / GIB,
            "mismatch": mismatches[name],
        }


class _Workload:
    """A learner with random weights, those weights in BF16 as its reference, and its samples."""

    def __init__(self, config: Config) -> None:
        self.updates = updates = Updates(config)
        policy = updates.policy
        self.reference = Reference(load_reference(find_model(config.model), config, policy), policy)
        requests = [
            Request(updates.random_ids(config.data.max_prompt_tokens).tolist(), seed)
            for seed in range(config.rollout.prompts_per_step * config.rollout.group_size)
        ]
        self.rollouts = Sampler(policy, config.rollout, ()).generate(requests)
        self.examples = [Example(rollout, updates.generator.normal()) for rollout in self.rollouts]
        measure.release_memory()

    def update(self, name: str, config: Config, rate: float) -> tuple[float, Scores]:
        """Time a whole update: the reference's copies and forward, the backward and the step."""
        learner, scores = self.updates.learner, []
        if name == DISTILL:
            loss = distillation_loss(self.rollouts, config.distill.reverse_weight)
        else:
            loss = policy_loss(self.examples, config.algorithm, config.rollout.max_new_tokens)
        reference = None if name == GRPO else self.reference

        def work() -> None:
            scores.append(learner.backward(self.rollouts, 1.0, loss, reference))
            learner.step(rate)

        return measure.seconds(work), scores[0]
