"""Compute the metrics that a step logs."""

import math
import resource
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, pstdev

import numpy as np
import torch

from megatron_fp4.learner.forward import Scores
from megatron_fp4.learner.learner import Update
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rewards import Grade, Response
from megatron_fp4.rollouts.files import Row
from megatron_fp4.sampler import Sampler
from megatron_fp4.tasks.groups import Group, all_responses, by_task
from megatron_fp4.training.advantages import has_signal


def part_means(grades: Sequence[Grade]) -> dict[str, float]:
    """Return the mean of each named part of the reward, over the grades that have it."""
    names = sorted({name for grade in grades for name in grade.parts})
    return {f"parts/{n}": fmean(g.parts[n] for g in grades if n in g.parts) for n in names}


def episode_means(responses: Sequence[Response]) -> dict[str, float]:
    """Return the means of episodes' counts, such as their turns. Single turns give nothing."""
    counts = [response.episode.counts for response in responses if response.episode]
    return {name: fmean(count[name] for count in counts) for name in (counts[0] if counts else ())}


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Describe all the sampled groups, before any length penalty or dynamic sampling."""
    responses = all_responses(groups)
    grades = [grade for group in groups for grade in group.grades]
    rewards = [reward for group in groups for reward in group.rewards]
    lengths = [response.length for response in responses]
    waits = [response.episode.wait_seconds for response in responses if response.episode]
    return {
        "reward/mean": fmean(rewards) if rewards else math.nan,
        "reward/std": pstdev(rewards) if rewards else math.nan,
        "reward/errors": fmean(response.grade.error is not None for response in responses),
        "reward/zero_variance_groups": fmean(not has_signal(group.rewards) for group in groups),
        **{f"reward/{name}": mean for name, mean in part_means(grades).items()},
        "rollout/tokens": sum(response.sampled_tokens for response in responses),
        "rollout/length_mean": fmean(lengths),
        "rollout/length_max": max(lengths),
        "rollout/truncated": fmean(response.rollout.truncated for response in responses),
        **{f"rollout/{name}": mean for name, mean in episode_means(responses).items()},
        **({"time/episode_wait": fmean(waits)} if waits else {}),
    }


def under_task(name: str, metrics: dict[str, float]) -> dict[str, float]:
    """Put a task's `metrics` under `tasks/NAME/`. The one task of a plain config repeats none."""
    return {f"tasks/{name}/{key}": value for key, value in metrics.items()} if name else {}


def task_metrics(sampled: Sequence[Group], kept: Sequence[Group]) -> dict[str, float]:
    """Return each task's own `rollout_metrics`, and as `prompts` how many it was trained on."""
    prompts = Counter(group.task for group in kept)
    metrics: dict[str, float] = {}
    for name, groups in sorted(by_task(sampled).items()):
        own = {k: x for k, x in rollout_metrics(groups).items() if not k.startswith("time/")}
        metrics |= under_task(name, {"prompts": prompts[name], **own})
    return metrics


def update_metrics(scores: Sequence[Scores], updates: Sequence[Update]) -> dict[str, float]:
    """Combine the metrics of a step's minibatches."""
    tokens = sum(part.tokens for part in scores)
    metrics = {
        "train/loss": fmean(part.sums["loss"] for part in scores),
        "train/grad_norm": fmean(update.grad_norm for update in updates),
        "train/skipped": sum(update.skipped for update in updates),
        "train/entropy": sum(part.entropy_sum for part in scores) / tokens,
    }
    names = sorted({name for part in scores for name in part.sums})
    if "clipped" in names:
        metrics["train/clip_share"] = sum(part.sums.get("clipped", 0) for part in scores) / tokens
    for name in (name for name in names if name.startswith("loss/")):
        metrics[name] = fmean(part.sums.get(name, 0) for part in scores)
    if "kl" in scores[0].sums:
        metrics["train/kl"] = fmean(part.sums["kl"] for part in scores)
    return metrics


def machine_metrics(policy: Policy) -> dict[str, float]:
    """Return the highest peak memory of any rank, and the expert traffic since the last call."""
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    traffic = policy.traffic.take()
    ranks = np.array(world.gather((peak, traffic.dispatch_bytes, traffic.combine_bytes)))
    metrics = {"memory/peak_gib": float(ranks[:, 0].max() / 2**30)}
    if policy.dispatcher.transport.size > 1:
        metrics["network/dispatch_bytes"] = int(ranks[:, 1].sum())
        metrics["network/return_bytes"] = int(ranks[:, 2].sum())
    return metrics


def discard_metrics(sampler: Sampler) -> dict[str, float]:
    """Return the tokens that the last rollout sampled, on all replicas, for groups not needed."""
    own = sampler.counts.discarded_tokens if world.is_replica_leader() else 0
    return {"speed/discarded_tokens": sum(world.gather(own))}


def draft_metrics(sampler: Sampler) -> dict[str, float]:
    """Describe the last rollout's decode steps under the learned drafter, on all replicas."""
    counts = sampler.counts
    own = [counts.decode_steps, counts.decoded_tokens, counts.learned_hits, counts.ngram_hits]
    steps, *sums = np.sum(world.gather(np.array(own) * world.is_replica_leader()), 0).tolist()
    names = ("rollout/tokens_per_step", "drafter/acceptance", "drafter/ngram_acceptance")
    return {name: total / steps for name, total in zip(names, sums, strict=True)} if steps else {}


def sample_rows(groups: Sequence[Group]) -> list[Row]:
    """Return the best and the worst response to each task's first prompt, for samples.jsonl."""
    return [row for _, own in sorted(by_task(groups).items()) for row in _best_and_worst(own[0])]


def _best_and_worst(group: Group) -> list[Row]:
    counted = [response for response in group.responses if response.reward is not None]
    ranked = sorted(counted, key=lambda response: -(response.reward or 0.0))
    return [
        {
            **({"task": group.task} if group.task else {}),
            "prompt": r.prompt_text,
            "response": r.text,
            "gold": r.prompt.answer,
            "reward": r.reward,
        }
        for r in (*ranked[:1], *ranked[-1:])
    ]
