"""Predict a job's peak memory on each GPU and on a host."""

from dataclasses import dataclass

from megatron_fp4.config.recompute import Levels
from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.plan.advice import Phase
from megatron_fp4.plan.card import rollout_limit, update_limit
from megatron_fp4.plan.rollout_ep import cache_pages, choose_for_stages
from megatron_fp4.plan.stage import stages_of

Parts = dict[str, int]


@dataclass(frozen=True)
class Cluster:
    """The machines of a job. `card_bytes` or `host_bytes` is None where there is no limit."""

    nodes: int = 1
    gpus_per_node: int = 1
    card_bytes: int | None = None
    host_bytes: int | None = None

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True)
class StagePlan:
    """The bytes on each GPU of a pipeline stage, by part, at the peak of each phase.

    recompute: what each of its layers recomputes in the largest micro-batch.
    """

    update: Parts
    rollout: Parts
    recompute: Levels


@dataclass(frozen=True)
class MemoryPlan:
    """A job's predicted memory, in bytes. A limit of None means that there is no limit.

    `update_bytes` and `rollout_bytes` predict `torch.cuda.max_memory_allocated` on the fullest
    rank.

    sequence_tokens: the full length of a sequence, prompt included.
    requests: the largest decode batch of a replica.
    cached_sequences: how many full-length sequences a replica's KV cache holds.
    host: the parts of the fullest node's host memory.
    """

    stages: list[StagePlan]
    update_limit: int | None
    rollout_limit: int | None
    sequence_tokens: int
    requests: int
    cached_sequences: int
    rollout_ep: int
    host: Parts
    host_limit: int | None

    @property
    def update_bytes(self) -> int:
        return max(sum(stage.update.values()) for stage in self.stages)

    @property
    def rollout_bytes(self) -> int:
        return max(sum(stage.rollout.values()) for stage in self.stages)

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    @property
    def excesses(self) -> dict[Phase, tuple[int, int]]:
        """The bytes needed and the bytes allowed, for each phase that exceeds its limit."""
        needs: dict[Phase, tuple[int, int | None]] = {
            "update": (self.update_bytes, self.update_limit),
            "rollout": (self.rollout_bytes, self.rollout_limit),
            "host": (self.host_bytes, self.host_limit),
        }
        return {
            name: (needed, limit)
            for name, (needed, limit) in needs.items()
            if limit is not None and needed > limit
        }

    @property
    def peaks_in_reference(self) -> bool:
        """Whether the update's peak is in the reference's forward, before there are gradients."""
        fullest = max(self.stages, key=lambda stage: sum(stage.update.values()))
        return "FP32 gradients" not in fullest.update

    @property
    def fits(self) -> bool:
        return self.cached_sequences > 0 and not self.excesses


def plan_memory(
    architecture: Architecture,
    config: Config,
    cluster: Cluster,
    reference: Architecture | None = None,
) -> MemoryPlan:
    """Predict a training job's memory. An invalid layout raises `UserError`.

    `reference` is the job's reference model. A config that uses one has by default its own model.
    """
    reference = reference or (architecture if config.uses_reference else None)
    architecture.check(config.precision)
    architecture.check_layout(config.parallel, cluster.ranks)
    card = cluster.card_bytes
    stages = stages_of(architecture, config, cluster.ranks, trainable=True, reference=reference)
    sizes = stages[0].sizes
    rollout_ep = choose_for_stages(stages, card)
    pages = cache_pages(stages, rollout_ep, card)

    # Megatron gives each pipeline stage a consecutive range of ranks.
    per_stage = cluster.ranks // len(stages)
    nodes: list[dict[str, float]] = [{} for _ in range(cluster.nodes)]
    for rank in range(cluster.ranks):
        node = nodes[rank // cluster.gpus_per_node]
        for part, size in stages[rank // per_stage].host(rank % per_stage).items():
            node[part] = node.get(part, 0) + size

    return MemoryPlan(
        stages=[
            StagePlan(
                _rounded(stage.update(card)),
                _rounded(stage.rollout(rollout_ep, pages)),
                stage.planned_levels(card),
            )
            for stage in stages
        ],
        update_limit=card and update_limit(card),
        rollout_limit=card and rollout_limit(card),
        sequence_tokens=sizes.sequence_tokens,
        requests=sizes.requests,
        cached_sequences=pages // sizes.pages_per_request,
        rollout_ep=rollout_ep,
        host=_rounded(max(nodes, key=lambda node: sum(node.values()))),
        host_limit=cluster.host_bytes,
    )


def _rounded(parts: dict[str, float]) -> Parts:
    return {name: round(size) for name, size in parts.items()}
