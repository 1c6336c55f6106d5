"""A model's shape and constants, its parameter table, and the recipes and layouts it supports."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from megatron_fp4.config.model import ParallelConfig, PrecisionConfig
from megatron_fp4.config.recipes import RECIPES, Recipe
from megatron_fp4.errors import UserError
from megatron_fp4.families.attention import Attention
from megatron_fp4.families.hf_config import HFConfig, require
from megatron_fp4.families.layers import Layer, Mixer
from megatron_fp4.families.mlp import MixtureOfExperts, MLPSizes, check_multiple_of_16
from megatron_fp4.families.parameters import Kind, Parameter, Sharding, one_tensor, stored_whole

_SIZES = (
    "layers", "hidden_size", "heads", "kv_heads", "head_dim", "experts", "top_k", "expert_width",
    "vocab_size", "max_positions", "tie_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class Architecture:
    """The description of a whole model: its decoder layers, embedding, final norm and LM head.

    All attention layers have the same shape, and so have all experts.

    stack: the description of each decoder layer.
    zero_centered_norms: whether the layer, query and key norms multiply by `1 + weight`.
    hf_roots: the module paths that transformers may give the decoder. Exports use the first.
    mtp_prefixes, vision_prefixes: the name prefixes of the multi-token prediction tensors and of
        the vision tower's tensors. Neither is loaded.
    """

    stack: tuple[Layer, ...]
    hidden_size: int
    vocab_size: int
    tie_embeddings: bool
    norm_eps: float
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logit_multiplier: float = 1.0
    zero_centered_norms: bool = False
    hf_roots: tuple[str, ...] = ("model",)
    mtp_prefixes: tuple[str, ...] = ()
    vision_prefixes: tuple[str, ...] = ()

    @classmethod
    def from_hf(cls, hf: HFConfig, stack: Sequence[Layer], **options: Any) -> Self:
        """Read the config keys that all families share. `options` set the other fields."""
        require(hf, hidden_act="silu")
        return cls(
            tuple(stack),
            hf["hidden_size"],
            hf["vocab_size"],
            tie_embeddings=hf.get("tie_word_embeddings", False),
            norm_eps=hf.get("rms_norm_eps", 1e-6),
            **options,
        )

    @property
    def layers(self) -> int:
        return len(self.stack)

    @cached_property
    def attention(self) -> Attention:
        """The mixer of the attention layers. Every model has at least one."""
        return next(layer.mixer for layer in self.stack if isinstance(layer.mixer, Attention))

    @cached_property
    def mixers(self) -> list[Mixer]:
        """Each layer's mixer."""
        return [layer.mixer for layer in self.stack]

    def limit_drafts(self, drafts: int) -> int:
        """Return how many of `drafts` draft tokens every layer can verify in one decode step."""
        return min(mixer.limit_drafts(drafts) for mixer in self.mixers)

    @property
    def shares_prefixes(self) -> bool:
        """Whether a sequence can continue from another's prefix, in the sampler and the learner."""
        return all(mixer.shares_prefixes for mixer in self.mixers)

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def kv_heads(self) -> int:
        return self.attention.kv_heads

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    @property
    def q_heads_per_kv(self) -> int:
        return self.attention.q_heads_per_kv

    @property
    def max_positions(self) -> int:
        return self.attention.rope.max_positions

    @cached_property
    def is_dense(self) -> bool:
        return not any(isinstance(layer.mlp, MixtureOfExperts) for layer in self.stack)

    @cached_property
    def mlp_sizes(self) -> MLPSizes:
        """The sizes of the MLPs that follow the recipe. A dense model's counts as one expert."""
        return next(layer.mlp.sizes for layer in self.stack if layer.mlp.sizes.experts)

    @property
    def experts(self) -> int:
        return self.mlp_sizes.experts

    @property
    def top_k(self) -> int:
        return self.mlp_sizes.top_k

    @property
    def expert_width(self) -> int:
        return self.mlp_sizes.expert_width

    @cached_property
    def bf16_elements(self) -> int:
        """The number of matrix elements outside the experts, over all layers."""
        return sum(layer.bf16_elements(self.hidden_size) for layer in self.stack)

    def differences(self, other: Self) -> list[str]:
        """Return a phrase for each size that differs from `other`'s, for an error message."""
        phrases = [
            f"{key}={getattr(self, key)}, not {getattr(other, key)}"
            for key in _SIZES
            if getattr(self, key) != getattr(other, key)
        ]
        return phrases or ["other options in its config.json"] * (self != other)

    def hf_layer(self, index: int) -> str:
        """Return the module path of layer `index` in transformers."""
        return f"{self.hf_roots[0]}.layers.{index}"

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The parameter table: every parameter by name, in the order that the forward uses them."""
        table: list[Parameter] = []
        for index, layer in enumerate(self.stack):
            table += layer.parameters(index, self.hidden_size, self.hf_layer(index))
        name, shape = "decoder.final_layernorm.weight", (self.hidden_size,)
        table.append(one_tensor(name, shape, Kind.NORM, f"{self.hf_roots[0]}.norm.weight"))
        table = [self.embedding, *map(self._with_family_conventions, table)]
        if not self.tie_embeddings:
            table.append(self.head)
        return {parameter.name: parameter for parameter in table}

    @cached_property
    def embedding(self) -> Parameter:
        name = "embedding.word_embeddings.weight"
        stored = f"{self.hf_roots[0]}.embed_tokens.weight"
        return self._with_family_conventions(self._vocabulary_matrix(name, Kind.EMBEDDING, stored))

    @cached_property
    def head(self) -> Parameter:
        """The LM head, which is in the table only if it is not tied to the embedding."""
        return self._vocabulary_matrix("output_layer.weight", Kind.HEAD, "lm_head.weight")

    def _with_family_conventions(self, parameter: Parameter) -> Parameter:
        """Add the tensor names under the other `hf_roots`, and mark a zero-centred norm."""
        first, *others = self.hf_roots
        moved = (form.moved(first, root) for root in others for form in parameter.forms)
        is_centered = self.zero_centered_norms and parameter.name.endswith("layernorm.weight")
        kind = Kind.CENTERED_NORM if is_centered else parameter.kind
        return replace(parameter, forms=(*parameter.forms, *moved), kind=kind)

    def _vocabulary_matrix(self, name: str, kind: Kind, hf_name: str) -> Parameter:
        shape = (self.vocab_size, self.hidden_size)
        return Parameter(name, shape, kind, stored_whole(shape, hf_name), Sharding.VOCABULARY)

    def stage_layers(self, stage: int, stages: int) -> range:
        """Return the layers of pipeline stage `stage` of `stages`.

        An uneven split gives the extra layers to the stages from the second on. The first stage
        holds the embedding and the most micro-batches in flight, and the last holds the LM head.
        """
        count, left_over = divmod(self.layers, stages)
        first = stage * count + min(max(stage - 1, 0), left_over)
        return range(first, first + count + (0 < stage <= left_over))

    def stage_parameters(self, stage: int, stages: int) -> Iterator[Parameter]:
        """Yield a pipeline stage's parameters. The last stage has a copy of a tied embedding."""
        layers = self.stage_layers(stage, stages)
        is_last = stage == stages - 1
        for parameter in self.parameters.values():
            if parameter is self.embedding:
                is_here = stage == 0 or (is_last and self.tie_embeddings)
            else:
                is_here = is_last if parameter.layer is None else parameter.layer in layers
            if is_here:
                yield parameter

    def recipe(self, index: int, precision: PrecisionConfig) -> Recipe:
        """Return the recipe of layer `index`. An MoE model's dense layers stay in BF16."""
        if self.stack[index].mlp.sizes.experts:
            return precision.layer_recipe(index, self.layers)
        return precision.bf16_recipe

    def is_packed(self, parameter: Parameter, precision: PrecisionConfig) -> bool:
        """Return whether `parameter` has an NVFP4 copy under `precision`."""
        if parameter.layer is None or not parameter.quantized:
            return False
        return self.recipe(parameter.layer, precision).fp4_weights

    def logit_scale(self, temperature: float) -> float:
        """Return the factor on the raw logits. Greedy decoding has log-probs at temperature 1."""
        return self.logit_multiplier / (temperature or 1.0)

    def check(self, precision: PrecisionConfig) -> None:
        """Refuse a shape that the kernels cannot run, or a `precision` that does not suit it."""
        check_multiple_of_16("hidden size", self.hidden_size)
        for layer in dict.fromkeys(self.stack):
            layer.mixer.check()
            layer.mlp.check()
        kept = precision.bf16_first_layers + precision.bf16_last_layers
        if kept > self.layers and RECIPES[precision.recipe].fp4_weights:
            raise UserError(
                f"precision.bf16_first_layers and precision.bf16_last_layers add up to {kept}. "
                f"Keep at most the model's {self.layers} layers in BF16."
            )

    def check_layout(self, layout: ParallelConfig, ranks: int) -> None:
        """Refuse a layout that does not divide the model or the `ranks`, and list valid sizes."""

        def supports_tp(tp: int) -> bool:
            return all(mixer.supports_tp(tp) for mixer in self.mixers)

        heads = ", and ".join(m.head_counts for m in dict.fromkeys([self.attention, *self.mixers]))
        _check_size("tp", layout.tp, heads, supports_tp, self.heads)
        experts = (
            "a dense model, which has no experts" if self.is_dense else f"{self.experts} experts"
        )
        _check_size("ep", layout.ep, experts, _divides(self.experts), self.experts)
        launch = f"the job's {ranks} rank{'s' * (ranks > 1)} (torchrun starts more)"
        divided = f"{self.layers} layers" if layout.pp > self.layers else launch
        _check_size("pp", layout.pp, divided, _divides(ranks), min(self.layers, ranks))
        stage = ranks // layout.pp
        if layout.pp > 1:
            launch = f"the {stage} rank{'s' * (stage > 1)} of a pipeline stage"
        _check_size("tp", layout.tp, launch, lambda n: stage % n == 0 and supports_tp(n), stage)
        _check_size("ep", layout.ep, launch, _divides(stage, self.experts), stage)


def _divides(*counts: int) -> Callable[[int], bool]:
    return lambda size: all(count % size == 0 for count in counts)


def _check_size(key: str, size: int, what: str, fits: Callable[[int], bool], largest: int) -> None:
    valid = [n for n in range(1, largest + 1) if fits(n)]
    if size not in valid:
        sizes = ", ".join(map(str, valid))
        raise UserError(f"parallel.{key}={size} does not divide {what}. Valid sizes: {sizes}.")
