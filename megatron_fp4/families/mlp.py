"""Describe a layer's MLP: routed experts, a dense model's MLP, or an MLP that stays in BF16."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_fp4.errors import UserError
from megatron_fp4.families.parameters import (
    HFParts,
    Kind,
    Parameter,
    Shape,
    Sharding,
    one_tensor,
    stored_whole,
)

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class MLPSizes(NamedTuple):
    """The sizes of any kind of MLP, for counting its bytes and multiplications.

    A token goes through `top_k` of the `experts`, which follow the recipe. It also goes through a
    router with `router_rows` outputs and an MLP of width `bf16_width`, which both stay in BF16.
    """

    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    router_rows: int = 0
    bf16_width: int = 0

    def touched_experts(self, tokens: float) -> float:
        """Return the expected number of experts that `tokens` tokens reach under even routing."""
        return self.experts and self.experts * (1 - (1 - self.top_k / self.experts) ** tokens)


@dataclass(frozen=True)
class BF16MLP:
    """A SwiGLU MLP that is never quantised: a shared expert, or an MoE model's dense layer."""

    width: int
    hf_module: str = "mlp"

    @property
    def sizes(self) -> MLPSizes:
        return MLPSizes(bf16_width=self.width)

    @property
    def bf16_modules(self) -> list[str]:
        return [f"{self.hf_module}*"]

    def check(self) -> None:
        check_multiple_of_16("MLP width", self.width)

    def parameters(self, hidden_size: int, hf_layer: str) -> Iterator[Parameter]:
        path = f"{hf_layer}.{self.hf_module}"
        for name, shape, form in _swiglu_matrices([path], _PROJECTIONS, self.width, hidden_size):
            yield Parameter(f"{name}.weight", shape, Kind.PROJECTION, (form,))


@dataclass(frozen=True)
class DenseMLP:
    """A dense model's SwiGLU MLP. It follows the recipe, as one expert that takes every token."""

    width: int

    @property
    def sizes(self) -> MLPSizes:
        return MLPSizes(experts=1, top_k=1, expert_width=self.width)

    @property
    def bf16_modules(self) -> list[str]:
        return []

    def check(self) -> None:
        check_multiple_of_16("MLP width", self.width)

    def parameters(self, hidden_size: int, hf_layer: str) -> Iterator[Parameter]:
        path = f"{hf_layer}.mlp"
        for name, shape, form in _swiglu_matrices([path], _PROJECTIONS, self.width, hidden_size):
            yield _stacked_experts(name, (1, *shape), (form,))


@dataclass(frozen=True)
class SigmoidScores:
    """Group-limited sigmoid routing, as in DeepSeek-V3.

    A correction bias is added to the scores when experts are selected, but not to their weights.
    The experts form `groups` equal groups, each ranked by the sum of its two best scores, and only
    the best `top_groups` are eligible. `scale` multiplies the routing weights.
    """

    groups: int
    top_groups: int
    scale: float


@dataclass(frozen=True)
class HFExpertNames:
    """The names of a family's MoE tensors in Hugging Face checkpoints.

    module: the MoE block's name within a layer.
    routers: the names that the router may have within the block. Exports use the first.
    projections: an expert's gate, up and down projections, where each expert is stored apart.
    stacks: the gate-and-up tensor and the down tensor, if published checkpoints stack the experts.
    fused_module: the block's name when transformers 5 saves the experts stacked, if not `module`.
    shared_gate: the shared expert's gate.
    """

    module: str = "mlp"
    routers: tuple[str, ...] = ("gate", "router")
    projections: tuple[str, str, str] = _PROJECTIONS
    stacks: tuple[str, str] | None = None
    fused_module: str | None = None
    shared_gate: str = "shared_expert_gate"


@dataclass(frozen=True)
class MixtureOfExperts:
    """A router, its SwiGLU experts, and optionally a `shared` expert that takes every token.

    renormalize: whether the selected experts' weights are scaled to sum to 1.
    sigmoid: the settings of a sigmoid router, or None for a softmax router.
    gated_shared: whether a learned sigmoid gate scales the shared expert's output.
    """

    experts: int
    top_k: int
    width: int
    renormalize: bool
    sigmoid: SigmoidScores | None = None
    shared: BF16MLP | None = None
    gated_shared: bool = False
    hf: HFExpertNames = HFExpertNames()

    @property
    def sizes(self) -> MLPSizes:
        shared_width = self.shared.width if self.shared else 0
        return MLPSizes(self.experts, self.top_k, self.width, self.experts, shared_width)

    @property
    def bf16_modules(self) -> list[str]:
        modules = [f"{self.hf.module}.{self.hf.routers[0]}"]
        if self.gated_shared:
            modules.append(f"{self.hf.module}.{self.hf.shared_gate}")
        return modules + (self.shared.bf16_modules if self.shared else [])

    def check(self) -> None:
        check_multiple_of_16("expert width", self.width)
        if self.shared:
            check_multiple_of_16("shared expert's width", self.shared.width)
        if self.top_k > self.experts:
            raise UserError(f"top_k is {self.top_k}. Use at most the {self.experts} experts.")
        if self.sigmoid:
            groups, kept = self.sigmoid.groups, self.sigmoid.top_groups
            size, left_over = divmod(self.experts, groups)
            if left_over or size < 2 or kept > groups or kept * size < self.top_k:
                raise UserError(
                    f"n_group={groups} and topk_group={kept} do not suit {self.experts} experts. "
                    f"Use equal groups of two or more, and keep enough for top_k={self.top_k}."
                )

    def parameters(self, hidden_size: int, hf_layer: str) -> Iterator[Parameter]:
        names = self.hf
        block = f"{hf_layer}.{names.module}"
        fused = f"{hf_layer}.{names.fused_module or names.module}"
        routers = [f"{path}.{router}" for path in (block, fused) for router in names.routers]
        weights = dict.fromkeys(f"{router}.weight" for router in routers)
        yield one_tensor("router.weight", (self.experts, hidden_size), Kind.ROUTER, *weights)
        if self.sigmoid:
            stored = f"{routers[0]}.e_score_correction_bias"
            bias = one_tensor("correction_bias.weight", (self.experts,), Kind.BIAS, stored)
            yield replace(bias, trainable=False, dtype="float32")

        paths = [f"{block}.experts.{expert}" for expert in range(self.experts)]
        matrices = _swiglu_matrices(paths, names.projections, self.width, hidden_size)
        for index, (name, matrix, per_expert) in enumerate(matrices):
            shape = (self.experts, *matrix)
            own = stored_whole(shape, f"{block}.{names.stacks[index]}") if names.stacks else ()
            forms = (*own, per_expert, *stored_whole(shape, f"{fused}.experts.{name}_proj"))
            yield _stacked_experts(name, shape, forms)

        for parameter in self.shared.parameters(hidden_size, hf_layer) if self.shared else ():
            yield replace(parameter, name=f"shared.{parameter.name}")
        if self.gated_shared:
            stored = f"{block}.{names.shared_gate}.weight"
            yield one_tensor("shared_gate.weight", (1, hidden_size), Kind.ROUTER, stored)


# Every MLP has `sizes`, `check`, `parameters` and `bf16_modules`. The last lists the modules that
# an NVFP4 export excludes from quantisation.
MLP = MixtureOfExperts | DenseMLP | BF16MLP


def check_multiple_of_16(name: str, size: int) -> None:
    if size % 16 or size <= 0:
        below = max(size // 16 * 16, 16)
        raise UserError(
            f"The {name} is {size}, but the kernels work in NVFP4's blocks of 16. "
            f"Use a multiple of 16, such as {below} or {below + 16}."
        )


def _swiglu_matrices(
    paths: list[str], projections: tuple[str, str, str], width: int, hidden_size: int
) -> Iterator[tuple[str, Shape, HFParts]]:
    """Yield the fused gate-and-up matrix, and then the down matrix.

    Each comes as our name for it, its shape in one MLP, and its Hugging Face tensors in all the
    MLPs at `paths`.
    """
    for name, parts, (rows, columns) in (
        ("gate_up", projections[:2], (width, hidden_size)),
        ("down", projections[2:], (hidden_size, width)),
    ):
        tensors = (f"{path}.{part}.weight" for path in paths for part in parts)
        yield name, (len(parts) * rows, columns), HFParts(dict.fromkeys(tensors, (rows, columns)))


def _stacked_experts(name: str, shape: Shape, forms: tuple[HFParts, ...]) -> Parameter:
    return Parameter(
        f"{name}.weight", shape, Kind.PROJECTION, forms, Sharding.EXPERT, quantized=True
    )
