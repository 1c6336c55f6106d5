"""Choose what each layer recomputes, so that a micro-batch's activations fit."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from megatron_fp4.config.recompute import Levels, Recompute
from megatron_fp4.plan.activations import Forward, LayerKind

# `auto` fills this share of the free memory. Uneven routing gives some ranks more than is planned.
AUTO_SHARE = 0.9

_NAMES = {
    Recompute.ROWWISE: "norms and SwiGLU",
    Recompute.QKV: "QKV",
    Recompute.GATE_UP: "gate_up",
    Recompute.LAYER: "everything",
}


@dataclass(frozen=True)
class Activations:
    """The activations of a pipeline stage's `layers` in an update.

    in_flight: how many micro-batches of the size of `forward` the stage holds at once.
    head_scratch: the LM head's temporaries, or 0 on a stage that has none.
    """

    forward: Forward
    layers: Sequence[LayerKind]
    in_flight: int
    head_scratch: float

    def saved(self, levels: Levels) -> float:
        """Return the bytes that one micro-batch keeps for its backward."""
        kept = sum(kept[level] for kept, level in zip(self._kept, levels, strict=True))
        return 2 * self.forward.hidden + kept

    def scratch(self, levels: Levels) -> float:
        """Return the temporaries at the peak, which is in the head or in the last layer.

        A layer holds what it recomputes during its own forward and backward. An earlier layer may
        recompute more than the last, but does so when the later ones hold nothing.
        """
        return max(self.head_scratch, *(scratch[levels[-1]] for scratch in self._scratch))

    def choose(self, room: float) -> Levels:
        """Return the cheapest levels that need at most `room` bytes, or else the highest.

        Every layer reaches a level before any goes on to the next, and the first layers go first.
        """
        count = len(self.layers)
        # Under an unaligned recipe, a quantiser that is run again may see another batch.
        is_aligned = self.forward.rank.config.precision.aligned
        ladder = list(Recompute) if is_aligned else [Recompute.NOTHING, Recompute.LAYER]

        def levels_after(steps: int) -> Levels:
            rung, ahead = divmod(steps, count)
            return tuple(ladder[rung + (layer < ahead)] for layer in range(count))

        def fits(steps: int) -> bool:
            levels = levels_after(steps)
            return self.in_flight * self.saved(levels) + self.scratch(levels) <= room

        return levels_after(bisect_left(range(count * (len(ladder) - 1)), True, key=fits))

    @cached_property
    def _kept(self) -> list[list[float]]:
        """The bytes that each layer keeps at each level."""
        by_kind = {
            kind: [self.forward.saved_by_layer(kind, level) for level in Recompute]
            for kind in set(self.layers)
        }
        return [by_kind[kind] for kind in self.layers]

    @cached_property
    def _scratch(self) -> list[list[float]]:
        """The temporaries of each kind of layer at each level, with what it recomputes."""
        forward, found = self.forward, []
        for kind, kept in dict(zip(self.layers, self._kept, strict=True)).items():
            own = max(forward.layer_scratch(kind), forward.backward_scratch(kind))
            found.append([own + kept[Recompute.NOTHING] - size for size in kept])
        return found


def describe_levels(levels: Levels) -> str:
    """Say what is recomputed, such as "norms and SwiGLU in 48 of 48 layers, QKV in 12"."""
    if min(levels) == Recompute.LAYER:
        return "every layer's whole forward"
    counts = {name: sum(own >= level for own in levels) for level, name in _NAMES.items()}
    parts = [f"{name} in {count}" for name, count in counts.items() if count]
    return ", ".join([f"{parts[0]} of {len(levels)} layers", *parts[1:]]) if parts else "nothing"
