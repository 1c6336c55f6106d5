"""A model's shape and constants, its parameter table, and the recipes and layouts it allows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from megatron_fp4.config.model import ParallelConfig, PrecisionConfig
from megatron_fp4.config.recipes import RECIPES, Recipe
from megatron_fp4.errors import UserError
from megatron_fp4.families.attention import Attention
from megatron_fp4.families.delta_net import DeltaNet
from megatron_fp4.families.hf_config import HFConfig, require
from megatron_fp4.families.layers import Layer
from megatron_fp4.families.mlp import MixtureOfExperts, MLPSizes, check_multiple_of_16
from megatron_fp4.families.parameters import Kind, Parameter, Sharding, one_tensor, stored_whole

_SIZES = (
    "layers", "hidden_size", "heads", "kv_heads", "head_dim", "experts", "top_k", "expert_width",
    "vocab_size", "max_positions", "tie_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class Architecture:
    """One model: the description of each layer in its `stack`, and what lies round them.

    Its attention layers all have one shape, and so have its experts.

    zero_centered_norms: whether the gains of its layer, query and key norms are stored less 1.
    hf_roots: the paths that transformers may give the decoder. Exports use the first.
    mtp_prefixes, vision_prefixes: these begin the names of its multi-token prediction tensors and
        of its vision tower's, which are not loaded.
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
        """Read the keys that all families share. `options` are the fields that a family sets."""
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
        """The mixer of the layers that have attention."""
        return next(layer.mixer for layer in self.stack if isinstance(layer.mixer, Attention))

    def delta_nets(self, layers: Iterable[int]) -> list[DeltaNet]:
        """The mixers of those of `layers` that carry a state in place of a KV cache."""
        return [m for index in layers if isinstance(m := self.stack[index].mixer, DeltaNet)]

    @cached_property
    def attention_layers(self) -> int:
        return sum(isinstance(layer.mixer, Attention) for layer in self.stack)

    @property
    def has_delta_nets(self) -> bool:
        return self.attention_layers < self.layers

    @property
    def shares_prefixes(self) -> bool:
        """Whether a sequence can continue another's prefix. Delta-nets keep no state for that."""
        return not self.has_delta_nets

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
    def qkv_rows(self) -> int:
        return self.attention.qkv_rows

    @property
    def max_positions(self) -> int:
        return self.attention.rope.max_positions

    @cached_property
    def is_dense(self) -> bool:
        return not any(isinstance(layer.mlp, MixtureOfExperts) for layer in self.stack)

    @cached_property
    def mlp_sizes(self) -> MLPSizes:
        """Those of the layers that follow the recipe. A dense model's MLP counts as one expert."""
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
        """The matrix elements of all layers, outside the experts."""
        return sum(layer.bf16_elements(self.hidden_size) for layer in self.stack)

    def differences(self, other: Self) -> list[str]:
        """A phrase for each size in which this model is not like `other`."""
        phrases = [
            f"{key}={getattr(self, key)}, not {getattr(other, key)}"
            for key in _SIZES
            if getattr(self, key) != getattr(other, key)
        ]
        return phrases or ["other options in its config.json"] * (self != other)

    def hf_layer(self, index: int) -> str:
        """The path of layer `index` in transformers."""
        return f"{self.hf_roots[0]}.layers.{index}"

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The parameter table, by name and in the order of the forward."""
        table: list[Parameter] = []
        for index, layer in enumerate(self.stack):
            table += layer.parameters(index, self.hidden_size, self.hf_layer(index))
        name, shape = "decoder.final_layernorm.weight", (self.hidden_size,)
        table.append(one_tensor(name, shape, Kind.NORM, f"{self.hf_roots[0]}.norm.weight"))
        table = [self.embedding, *map(self._as_stored, table)]
        if not self.tie_embeddings:
            table.append(self.head)
        return {parameter.name: parameter for parameter in table}

    @cached_property
    def embedding(self) -> Parameter:
        name = "embedding.word_embeddings.weight"
        stored = f"{self.hf_roots[0]}.embed_tokens.weight"
        return self._as_stored(self._vocabulary_matrix(name, Kind.EMBEDDING, stored))

    @cached_property
    def head(self) -> Parameter:
        """The LM head, which is in the table only if it is not tied to the embedding."""
        return self._vocabulary_matrix("output_layer.weight", Kind.HEAD, "lm_head.weight")

    def _as_stored(self, parameter: Parameter) -> Parameter:
        """`parameter` with its forms under the other roots too, and with its kind of gain."""
        first, *others = self.hf_roots
        moved = (form.moved(first, root) for root in others for form in parameter.forms)
        is_centered = self.zero_centered_norms and parameter.name.endswith("layernorm.weight")
        kind = Kind.CENTERED_NORM if is_centered else parameter.kind
        return replace(parameter, forms=(*parameter.forms, *moved), kind=kind)

    def _vocabulary_matrix(self, name: str, kind: Kind, hf_name: str) -> Parameter:
        shape = (self.vocab_size, self.hidden_size)
        return Parameter(name, shape, kind, stored_whole(shape, hf_name), Sharding.VOCABULARY)

    def stage_layers(self, stage: int, stages: int) -> range:
        """The layers of pipeline stage `stage` of `stages`.

        Layers that are left over go to the stages from the second on, since the first holds the
        embedding and the most micro-batches, and the last holds the head.
        """
        count, left_over = divmod(self.layers, stages)
        first = stage * count + min(max(stage - 1, 0), left_over)
        return range(first, first + count + (0 < stage <= left_over))

    def stage_parameters(self, stage: int, stages: int) -> Iterator[Parameter]:
        """The parameters of a pipeline stage. The last has its own copy of a tied embedding."""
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
        """What layer `index` computes in. An MoE model's dense layers stay in BF16."""
        if self.stack[index].mlp.sizes.experts:
            return precision.layer_recipe(index, self.layers)
        return precision.bf16_recipe

    def is_packed(self, parameter: Parameter, precision: PrecisionConfig) -> bool:
        """Whether `parameter` has an NVFP4 copy under `precision`."""
        if parameter.layer is None or not parameter.quantized:
            return False
        return self.recipe(parameter.layer, precision).fp4_weights

    def logit_scale(self, temperature: float) -> float:
        """What multiplies the raw logits. Greedy decoding reports log-probs at temperature 1."""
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
        """Refuse a layout that does not divide the model or the `ranks`, with the valid sizes."""

        def splits_heads(tp: int) -> bool:
            return all(layer.mixer.splits(tp) for layer in self.stack)

        heads = f"{self.heads} query and {self.kv_heads} KV heads"
        for mixer in set(self.delta_nets(range(self.layers))):
            heads += (
                f", and the delta-net's {mixer.key_heads} key and {mixer.value_heads} value heads"
            )
        _check_size("tp", layout.tp, heads, splits_heads, self.heads)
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
        _check_size("tp", layout.tp, launch, lambda n: stage % n == 0 and splits_heads(n), stage)
        _check_size("ep", layout.ep, launch, _divides(stage, self.experts), stage)


def _divides(*counts: int) -> Callable[[int], bool]:
    return lambda size: all(count % size == 0 for count in counts)


def _check_size(key: str, size: int, what: str, fits: Callable[[int], bool], most: int) -> None:
    valid = [n for n in range(1, most + 1) if fits(n)]
    if size not in valid:
        sizes = ", ".join(map(str, valid))
        raise UserError(f"parallel.{key}={size} does not divide {what}. Valid sizes: {sizes}.")
