"""Choose the weights that get a LoRA adapter, and describe each adapter's two factors."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.parameters import Kind, Parameter, Shape, Sharding, frozen_names


class Factors(NamedTuple):
    """The adapter of a weight [N, K] adds a multiple of `b` [N, rank] times `a` [rank, K].

    A layer's experts share the factor on the side of the hidden state: `a` in the gate and up
    projection, and `b` in the down projection. The other factor has a first axis of experts.
    """

    a: Parameter
    b: Parameter


def factors_of(parameter: Parameter, rank: int) -> Factors:
    """Describe the factors of `parameter`. Their axis of length `rank` is never sharded."""
    *experts, rows, columns = parameter.shape

    def factor(name: str, shape: Shape, *, is_shared: bool) -> Parameter:
        return Parameter(
            f"{parameter.name.removesuffix('.weight')}.lora.{name}.weight",
            shape if is_shared else (*experts, *shape),
            Kind.PROJECTION,
            forms=(),
            sharding=Sharding.REPLICATED if is_shared else parameter.sharding,
            layer=parameter.layer,
        )

    shares_b = bool(experts) and parameter.name.endswith(".down.weight")
    return Factors(
        factor("a", (rank, columns), is_shared=not shares_b),
        factor("b", (rows, rank), is_shared=shares_b),
    )


def adapters_for(architecture: Architecture, config: Config) -> dict[str, Factors]:
    """Return the factors of each weight that `config` adapts, by the weight's name."""
    rank, table = config.lora.rank, architecture.parameters.values()
    if not rank:
        return {}
    projections = [p for p in table if p.kind is Kind.PROJECTION and p.adaptable]
    matched = {
        name for pattern in config.lora.targets for name in _matches(pattern, projections)
    } - frozen_names(table, config.learner.freeze)
    targets = [parameter for parameter in projections if parameter.name in matched]
    if not targets:
        raise UserError("learner.freeze matches all of lora.targets. Leave some to train.")
    if rank > (largest := max(min(parameter.shape[-2:]) for parameter in targets)):
        raise UserError(
            f"lora.rank={rank} is above the rank of every target's whole matrix. Use at most "
            f"{largest}, or lora.rank=0 to train whole weights."
        )
    return {parameter.name: factors_of(parameter, rank) for parameter in targets}


def _matches(pattern: str, projections: list[Parameter]) -> list[str]:
    if names := [p.name for p in projections if fnmatchcase(p.name, pattern)]:
        return names
    examples = dict.fromkeys(
        "*." + p.name.removeprefix(f"decoder.layers.{p.layer}.") for p in projections
    )
    raise UserError(
        f"The lora.targets pattern {pattern!r} matches no projection. Use shell-style patterns, "
        f"such as decoder.layers.0.* or {', '.join(examples)}."
    )
