"""Apply `learner.recompute` to each micro-batch of an update."""

from collections.abc import Sequence

from megatron_fp4.config.recompute import Levels
from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.plan.recompute import describe_levels
from megatron_fp4.plan.stage import Stage, stages_of
from megatron_fp4.terminal import say


class RecomputeChooser:
    """Asks the memory plan what fits. Nothing is measured, so a stage's ranks all choose alike.

    card_bytes: the memory of the job's smallest GPU, or None for no limit.
    """

    def __init__(self, policy: Policy, config: Config) -> None:
        self.card_bytes = world.smallest_gpu_bytes()
        self._policy = policy
        self._config = config
        self._stages: dict[bool, Stage] = {}
        self._most_announced = -1

    def choose(self, tokens: Sequence[int], reference: Policy | None = None) -> list[Levels]:
        """Return the levels of each micro-batch, given its `tokens` on the fullest replica."""
        stage = self.stage(reference.architecture if reference else None)
        in_flight = stage.in_flight(len(tokens))
        # Micro-batches that are in flight together must leave room for the largest of them.
        sizes = [max(tokens[max(i - in_flight + 1, 0) : i + in_flight]) for i in range(len(tokens))]
        levels = {size: self.levels(stage, size, in_flight) for size in set(sizes)}
        self._announce(max(sizes), levels[max(sizes)])
        return [levels[size] for size in sizes]

    def levels(self, stage: Stage, tokens: int, in_flight: int) -> Levels:
        return stage.recompute_levels(self.card_bytes, tokens, in_flight)

    def stage(self, reference: Architecture | None) -> Stage:
        """Return this rank's stage of the plan. A run has at most one reference."""
        if (has_reference := reference is not None) not in self._stages:
            stages = stages_of(
                self._policy.architecture, self._config, world.size(), True, reference
            )
            self._stages[has_reference] = stages[self._policy.pg_collection.pp.rank()]
        return self._stages[has_reference]

    def _announce(self, tokens: int, levels: Levels) -> None:
        """Print the choice in the first update, and whenever a later one recomputes more."""
        is_auto = self._config.learner.recompute == "auto" and self.card_bytes is not None
        if is_auto and sum(levels) > self._most_announced:
            self._most_announced = sum(levels)
            say(f"A micro-batch of {tokens:,} tokens recomputes {describe_levels(levels)}.")
