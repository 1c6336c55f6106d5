"""Search for the layouts and memory options that fit a cluster. None changes a log-prob."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

from megatron_fp4.config.model import ParallelConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.plan.advice import SUGGESTED_RANK
from megatron_fp4.plan.memory import Cluster, MemoryPlan, plan_memory
from megatron_fp4.plan.reference import UnsuitableReferenceLayout
from megatron_fp4.plan.rollout_ep import USEFUL_CACHE_SHARE, UnsuitableRolloutEP

MAX_NODES = 256
_MAX_STAGES = 16


@dataclass(frozen=True)
class Candidate:
    """A config that fits, and its plan.

    full_sequences: how many full-length sequences the whole job can decode at a time.
    """

    config: Config
    plan: MemoryPlan
    full_sequences: int

    @property
    def overrides(self) -> list[str]:
        """The command-line overrides that turn the searched config into this one."""
        layout = self.config.parallel
        values = {
            "parallel.tp": layout.tp,
            "parallel.ep": layout.ep,
            "parallel.pp": layout.pp,
            "learner.recompute": self.config.learner.recompute,
            "optim.offload": self.config.optim.offload,
        }
        return [f"{key}={str(value).lower()}" for key, value in values.items()]


def search(
    architecture: Architecture,
    config: Config,
    cluster: Cluster,
    reference: Architecture | None = None,
) -> list[Candidate]:
    """Return each layout that fits, with its best memory options, the likely fastest first.

    The order is a heuristic. Rollouts take most of a step, so layouts whose KV cache is near the
    largest come first. Ties go to fewer pipeline stages, and then to less communication.
    """
    candidates = list(_fitting(architecture, config, cluster, reference))
    useful = USEFUL_CACHE_SHARE * max(
        (candidate.full_sequences for candidate in candidates), default=0
    )

    def cost(candidate: Candidate) -> tuple[float, ...]:
        config = candidate.config
        return (
            max(useful - candidate.full_sequences, 0),
            config.parallel.pp,
            config.parallel.tp,
            candidate.plan.rollout_ep,
            max(fmean(stage.recompute) for stage in candidate.plan.stages),
            config.optim.offload,
            -candidate.full_sequences,
            config.parallel.ep,
        )

    best: dict[ParallelConfig, Candidate] = {}
    for candidate in sorted(candidates, key=cost):
        best.setdefault(candidate.config.parallel, candidate)
    return list(best.values())


def nodes_that_fit(
    architecture: Architecture,
    config: Config,
    cluster: Cluster,
    reference: Architecture | None = None,
) -> int | None:
    """Return a small node count, above the cluster's, on which some layout fits.

    The count doubles until a layout fits, and then the counts that the last doubling skipped are
    tried. The result is None if even MAX_NODES are too few.
    """

    def fits(nodes: int) -> bool:
        return any(_fitting(architecture, config, replace(cluster, nodes=nodes), reference))

    too_few = cluster.nodes
    while too_few < MAX_NODES:
        enough = min(2 * too_few, MAX_NODES)
        if fits(enough):
            return next(filter(fits, range(too_few + 1, enough)), enough)
        too_few = enough
    return None


def fits_with_lora(
    architecture: Architecture, config: Config, cluster: Cluster, reference: Architecture | None
) -> bool:
    """Return whether some layout would fit if adapters were trained, and not whole weights."""
    lora = config.lora.model_copy(update={"rank": SUGGESTED_RANK})
    try:
        return any(
            _fitting(architecture, config.model_copy(update={"lora": lora}), cluster, reference)
        )
    except UserError:  # The config leaves no weight that an adapter could train.
        return False


def _fitting(
    architecture: Architecture, config: Config, cluster: Cluster, reference: Architecture | None
) -> Iterator[Candidate]:
    """Yield every combination of layout and offload that fits, under `learner.recompute=auto`."""
    for layout in _layouts(architecture, cluster):
        for offload in (False, True):
            changes = {
                "parallel": layout,
                "learner": config.learner.model_copy(update={"recompute": "auto"}),
                "optim": config.optim.model_copy(update={"offload": offload}),
            }
            changed = config.model_copy(update=changes)
            try:
                plan = plan_memory(architecture, changed, cluster, reference)
            except (UnsuitableRolloutEP, UnsuitableReferenceLayout):
                continue
            if plan.fits:
                replicas = cluster.ranks // (layout.tp * layout.pp)
                yield Candidate(changed, plan, replicas * min(plan.cached_sequences, plan.requests))


def _layouts(architecture: Architecture, cluster: Cluster) -> Iterator[ParallelConfig]:
    """Yield the valid layouts whose TP groups stay within a node."""
    sizes = [size for size in range(1, cluster.ranks + 1) if cluster.ranks % size == 0]
    for tp, ep, pp in product(sizes, repeat=3):
        if cluster.gpus_per_node % tp or architecture.experts % ep or pp > _MAX_STAGES:
            continue
        layout = ParallelConfig(tp=tp, ep=ep, pp=pp)
        try:
            architecture.check_layout(layout, cluster.ranks)
        except UserError:
            continue
        yield layout
