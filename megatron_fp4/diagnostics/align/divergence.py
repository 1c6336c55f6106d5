"""Compare what the taps recorded in the sampler and in the learner, layer by layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_fp4.diagnostics.align.taps import ROLES, Chunk, LayerRecord
from megatron_fp4.parallel import world


@dataclass(frozen=True)
class Count:
    """How many of the `compared` items differ."""

    differing: int
    compared: int

    @property
    def share(self) -> float | None:
        return self.differing / self.compared if self.compared else None


@dataclass(frozen=True)
class LayerDivergence:
    """How much one layer's outputs differ between the sampler and the learner.

    operators: for each operator role, the output rows that were compared and that differ.
    flipped_codes, flipped_scales: the fractions of the FP4 codes and block scales of the experts'
        inputs that differ. They are None if the layer quantises no activations.
    flipped_routes: the fraction of tokens whose set of experts differs, or None with no router.
    """

    layer: int
    operators: dict[str, Count]
    flipped_codes: float | None
    flipped_scales: float | None
    flipped_routes: float | None

    def flips(self) -> dict[str, float | None]:
        return {
            "FP4 codes": self.flipped_codes,
            "block scales": self.flipped_scales,
            "routes": self.flipped_routes,
        }


@dataclass(frozen=True)
class Location:
    """An operator in a layer. `layer` is None for the final norm, logits and log-softmax."""

    layer: int | None
    operator: str


def compare_layers(
    sampler: dict[int, LayerRecord], learner: dict[int, LayerRecord], layers: int
) -> list[LayerDivergence]:
    """Compare all layers. Every rank passes its own records and gets the whole model's result."""
    return [
        _compare(layer, *(_gather(side.pop(layer, {})) for side in (sampler, learner)))
        for layer in range(layers)
    ]


def first_difference(layers: list[LayerDivergence]) -> Location | None:
    """Return the first operator that differs. Its inputs were equal, so it is a cause."""
    for layer in layers:
        for role, count in layer.operators.items():
            if count.differing:
                return Location(layer.layer, role)
    return None


_Tables = dict[tuple[str, str], Chunk]


def _gather(record: LayerRecord) -> _Tables:
    """Concatenate all ranks' records of one layer."""
    chunks: LayerRecord = {}
    for part in world.gather(dict(record)):
        for name, more in part.items():
            chunks.setdefault(name, []).extend(more)
    return {
        name: (np.concatenate([k for k, _ in parts]), np.concatenate([v for _, v in parts]))
        for name, parts in chunks.items()
    }


def _compare(layer: int, sampler: _Tables, learner: _Tables) -> LayerDivergence:
    def flips(what: str) -> list[NDArray[Any]]:
        return [_xor(sampler[name], learner[name]) for name in sampler if name[0] == what]

    roles = [role for role in ROLES if ("digests", role) in sampler]
    return LayerDivergence(
        layer,
        {role: _count_rows(sampler["digests", role], learner["digests", role]) for role in roles},
        flipped_codes=_share([bits & mask for bits in flips("codes") for mask in (0x0F, 0xF0)]),
        flipped_scales=_share(flips("scales")),
        flipped_routes=_share([bits.any(1) for bits in flips("routes")]),
    )


def _count_rows(sampler: Chunk, learner: Chunk) -> Count:
    """Compare digests by key. A token may run more than once, and all its runs must agree."""
    shared = np.intersect1d(sampler[0], learner[0])
    keys, digests = (np.concatenate(pair) for pair in zip(sampler, learner, strict=True))
    _, first, same_key = np.unique(keys, return_index=True, return_inverse=True)
    differing = keys[digests != digests[first][same_key]]
    return Count(int(np.isin(shared, differing).sum()), len(shared))


def _xor(sampler: Chunk, learner: Chunk) -> NDArray[Any]:
    """Return the XOR of the two sides' values, for the keys that both have."""
    _, ours, theirs = np.intersect1d(sampler[0], learner[0], return_indices=True)
    return sampler[1][ours] ^ learner[1][theirs]


def _share(flips: list[NDArray[Any]]) -> float | None:
    """Return the fraction of nonzero elements in `flips`, or None if it is empty."""
    return Count(sum(int(np.count_nonzero(f)) for f in flips), sum(f.size for f in flips)).share
