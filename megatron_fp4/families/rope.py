"""Read RoPE's settings. A scaling is supported only if an angle depends on the position alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from megatron_fp4.errors import UserError
from megatron_fp4.families.hf_config import HFConfig, require

_LENGTH_DEPENDENT = ("dynamic", "longrope", "su")


@dataclass(frozen=True)
class Rope:
    """A rotation of a head's first `dims` values, in pairs that are `dims / 2` apart.

    max_positions: the longest sequence that the model supports.
    frequency_scales: a factor on each pair's frequency, or None for unscaled RoPE.
    amplitude: a factor on the rotated values, which is YaRN's attention factor.
    """

    base: float
    dims: int
    max_positions: int
    frequency_scales: tuple[float, ...] | None = None
    amplitude: float = 1.0


def read_rope(hf: HFConfig, head_dim: int, *, may_be_partial: bool) -> Rope:
    settings = _settings(hf)
    require(settings, mrope_section=None)
    require(hf, rope_interleaved=False)
    if not may_be_partial:
        require(settings, partial_rotary_factor=1.0)
    dims = int(head_dim * settings["partial_rotary_factor"])
    if dims % 2 or not 0 < dims <= head_dim:
        raise UserError(
            f"partial_rotary_factor={settings['partial_rotary_factor']} rotates {dims} of a "
            f"head's {head_dim} values. Only an even number of them can be rotated."
        )
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind not in _SCALINGS:
        reason = "is not supported"
        if kind in _LENGTH_DEPENDENT:
            reason = "changes with the sequence's length, so sampler and learner could not agree"
        raise UserError(f"The RoPE type {kind!r} {reason}. Use one of: {', '.join(_SCALINGS)}.")
    plain = Rope(float(settings["rope_theta"]), dims, hf["max_position_embeddings"])
    return _SCALINGS[kind](plain, settings)


def _settings(hf: HFConfig) -> HFConfig:
    """Merge RoPE's keys from every place where a config may have them, as transformers does."""

    def given(source: HFConfig, *keys: str) -> HFConfig:
        return {key: source[key] for key in keys or source if source.get(key) is not None}

    return {
        "rope_theta": 1e4,
        "partial_rotary_factor": 1.0,
        "original_max_position_embeddings": hf["max_position_embeddings"],
        **given(hf, "rope_theta", "partial_rotary_factor"),
        **given(hf.get("rope_scaling") or hf.get("rope_parameters") or {}),
        **given(hf, "original_max_position_embeddings"),
    }


def _linear(rope: Rope, settings: HFConfig) -> Rope:
    factor = settings["factor"]
    return replace(
        rope,
        max_positions=int(rope.max_positions * factor),
        frequency_scales=(1 / factor,) * (rope.dims // 2),
    )


def _llama3(rope: Rope, settings: HFConfig) -> Rope:
    """Apply Llama 3's scaling: pairs with few rotations in the original context slow down."""
    context = settings["original_max_position_embeddings"]
    few, many = settings["low_freq_factor"], settings["high_freq_factor"]
    turns = (context * rope.base ** (-d / rope.dims) / math.tau for d in range(0, rope.dims, 2))
    scales = (_blend(1 - _ramp(count, few, many), settings["factor"]) for count in turns)
    return replace(rope, frequency_scales=tuple(scales))


def _yarn(rope: Rope, settings: HFConfig) -> Rope:
    """Apply YaRN: interpolate along a ramp over the pair indices, and scale the attention up."""
    context = settings["original_max_position_embeddings"]
    factor = settings.get("factor") or rope.max_positions / context

    def pair_index(turns: float) -> float:
        return rope.dims / 2 * math.log(context / (turns * math.tau), rope.base)

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_index(settings.get("beta_fast") or 32)
    last = pair_index(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    scales = (_blend(_ramp(pair, first, last), factor) for pair in range(rope.dims // 2))
    amplitude = mscale(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = mscale(settings["mscale"]) / mscale(settings["mscale_all_dim"])
    return replace(
        rope,
        max_positions=max(rope.max_positions, int(context * factor)),
        frequency_scales=tuple(scales),
        amplitude=settings.get("attention_factor", amplitude),
    )


def _ramp(x: float, start: float, end: float) -> float:
    """Return 0 up to `start`, 1 from `end` on, and a linear ramp between them."""
    return float(x > start) if start == end else min(max((x - start) / (end - start), 0), 1)


def _blend(interpolated: float, factor: float) -> float:
    """Return a frequency scale between 1 and `1 / factor`, as `interpolated` goes from 0 to 1."""
    return 1 - interpolated + interpolated / factor


_SCALINGS: dict[str, Callable[[Rope, HFConfig], Rope]] = {
    "default": lambda rope, _: rope,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
