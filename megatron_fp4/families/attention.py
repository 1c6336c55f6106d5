"""The description of an attention mixer. layers.py explains the interface of a mixer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from megatron_fp4.errors import UserError
from megatron_fp4.families.cache_layout import PAGE_TOKENS, CacheLayout, CacheTensor
from megatron_fp4.families.dtypes import BF16, FP32
from megatron_fp4.families.hf_config import HFConfig, require
from megatron_fp4.families.parameters import HFParts, Kind, Parameter, Shape, Sharding, one_tensor
from megatron_fp4.families.rope import Rope, read_rope

_HEAD_SIZES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention with RoPE.

    scale: the softmax scale, which multiplies the attention scores.
    qk_norm: whether queries and keys get an RMSNorm, over `each_head` or over `all_heads`.
    output_gate: whether the query projection also gives a gate, whose sigmoid multiplies the
        attention output.
    hf_module: the module's name within a layer in transformers.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    qk_norm: Literal["each_head", "all_heads"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False
    hf_module: str = "self_attn"

    shares_prefixes: ClassVar[bool] = True

    @classmethod
    def from_hf(cls, hf: HFConfig, *, partial_rope: bool = False, **options: Any) -> Self:
        """Read the config keys that all families share. `options` set the other fields."""
        require(hf, use_sliding_window=False)
        for kind in hf.get("layer_types") or ():
            require({"layer_types": kind}, layer_types="full_attention")
        heads = hf["num_attention_heads"]
        head_dim = hf.get("head_dim") or hf["hidden_size"] // heads
        return cls(
            heads,
            hf.get("num_key_value_heads") or heads,
            head_dim,
            rope=read_rope(hf, head_dim, may_be_partial=partial_rope),
            **{"scale": head_dim**-0.5} | options,
        )

    @property
    def q_heads_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def query_slots(self) -> int:
        """The number of query heads and gate heads that belong to one KV head."""
        return self.q_heads_per_kv * (1 + self.output_gate)

    @property
    def qkv_rows(self) -> int:
        """The output width of the fused QKV projection."""
        return (self.heads * (1 + self.output_gate) + 2 * self.kv_heads) * self.head_dim

    @property
    def projected_width(self) -> int:
        """The QKV projection's output width plus the output projection's input width."""
        return self.qkv_rows + self.heads * self.head_dim

    @property
    def head_counts(self) -> str:
        return f"{self.heads} query and {self.kv_heads} KV heads"

    def local_kv_heads(self, tp: int) -> int:
        """Return the KV heads on each of `tp` ranks. With too few, ranks replicate a head."""
        return max(self.kv_heads // tp, 1)

    def cache_layout(self, tp: int, kv_cache: str, drafts: int = 0) -> CacheLayout:
        """Return a page's keys and values. FP8 adds a scale for each token's key and value."""
        heads = self.local_kv_heads(tp)
        shape = (heads, PAGE_TOKENS, self.head_dim)
        if kv_cache == "bf16":
            return CacheLayout(page=(CacheTensor(shape, "bfloat16"),) * 2)
        codes = CacheTensor(shape, "float8_e4m3fn")
        return CacheLayout(page=(codes, codes, CacheTensor((heads, 2, PAGE_TOKENS), "float32")))

    def limit_drafts(self, drafts: int) -> int:
        return drafts

    def decode_bytes(self, tp: int, kv_cache: str, sequences: float, tokens: float) -> float:
        """A decode step reads the keys and values of all cached `tokens`."""
        return tokens * self.cache_layout(tp, kv_cache).page_bytes / PAGE_TOKENS

    def multiplications(self, context: float) -> float:
        """A token computes a score and a weighted value for each head and earlier token."""
        return 2 * self.heads * self.head_dim * context

    def saved_bytes(self, tp: int) -> float:
        """The backward needs Q, K, V, their norms' inputs, the output and its log-sum-exp."""
        heads = self.heads // tp
        output = heads * self.head_dim
        qkv = output + 2 * self.local_kv_heads(tp) * self.head_dim
        before_norm = {None: 0, "each_head": qkv, "all_heads": sum(self.norm_widths)}[self.qk_norm]
        # TP saves the output again after its all-to-all. A gate saves itself and the product.
        outputs = 1 + (tp > 1) + 2 * self.output_gate
        return BF16 * (before_norm + qkv + outputs * output) + FP32 * heads

    def projected_bytes(self, tp: int) -> float:
        return BF16 * self.qkv_rows / tp

    def mixed_bytes(self, tp: int) -> float:
        return (BF16 * self.head_dim + FP32) * self.heads / tp

    def backward_scratch_bytes(self, tp: int) -> float:
        """Attention's backward is not counted, since the MLP's sets the layer's peak."""
        return 0

    def supports_tp(self, tp: int) -> bool:
        """Return whether `tp` ranks can shard the heads and keep GEMM rows 16-byte aligned."""
        nested = self.kv_heads % tp == 0 or tp % self.kv_heads == 0
        return nested and self.heads % tp == 0 and self.qkv_rows % (8 * tp) == 0

    @property
    def norm_widths(self) -> tuple[int, int]:
        """The lengths of the query norm's and the key norm's weights."""
        if self.qk_norm == "all_heads":
            return self.heads * self.head_dim, self.kv_heads * self.head_dim
        return self.head_dim, self.head_dim

    def check(self) -> None:
        """Refuse a shape that the kernels cannot run."""
        if self.head_dim not in _HEAD_SIZES:
            raise UserError(f"The head size is {self.head_dim}. Use one of {_HEAD_SIZES}.")
        if self.heads % self.kv_heads or self.q_heads_per_kv > 64:
            raise UserError(
                f"{self.heads} query heads cannot share {self.kv_heads} KV heads. "
                "Give each KV head the same number, at most 64."
            )

    def parameters(self, hidden_size: int, hf_layer: str) -> Iterator[Parameter]:
        hf = f"{hf_layer}.{self.hf_module}"
        yield self._qkv("linear_qkv.weight", Kind.PROJECTION, hf, "weight", (hidden_size,))
        if self.qkv_bias:
            yield self._qkv("qkv_bias.weight", Kind.BIAS, hf, "bias", ())
        if self.qk_norm:
            for part, width in zip("qk", self.norm_widths, strict=True):
                name = f"{part}_layernorm.weight"
                yield one_tensor(name, (width,), Kind.NORM, f"{hf}.{part}_norm.weight")
        shape = (hidden_size, self.heads * self.head_dim)
        yield one_tensor("linear_proj.weight", shape, Kind.PROJECTION, f"{hf}.o_proj.weight")
        if self.output_bias:
            yield one_tensor("proj_bias.weight", (hidden_size,), Kind.BIAS, f"{hf}.o_proj.bias")

    def _qkv(self, name: str, kind: Kind, hf: str, hf_name: str, row: Shape) -> Parameter:
        """Describe a fused QKV weight or bias, interleaved by KV head as Megatron's is."""
        heads = {"q": self.heads * (1 + self.output_gate), "k": self.kv_heads, "v": self.kv_heads}
        shapes = {
            f"{hf}.{part}_proj.{hf_name}": (count * self.head_dim, *row)
            for part, count in heads.items()
        }
        form = HFParts(shapes, groups=self.kv_heads)
        return Parameter(name, (self.qkv_rows, *row), kind, (form,), Sharding.TENSOR)


def biases(hf: HFConfig) -> dict[str, bool]:
    """Return the bias options of a family whose `attention_bias` covers all four projections."""
    return dict.fromkeys(("qkv_bias", "output_bias"), bool(hf.get("attention_bias")))
