"""The description of a gated delta-net mixer. layers.py explains the interface of a mixer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from megatron_fp4.errors import UserError
from megatron_fp4.families.cache_layout import CacheLayout, CacheTensor
from megatron_fp4.families.dtypes import BF16, FP32
from megatron_fp4.families.parameters import (
    HFParts,
    Kind,
    Parameter,
    Shape,
    Sharding,
    one_tensor,
    stored_whole,
)
from megatron_fp4_kernels.runtime.sizes import DELTA_BACKWARD_CHUNK, DELTA_CHUNK

_HEAD_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention by the gated delta rule, after a causal convolution over `taps` tokens."""

    key_heads: int
    value_heads: int
    head_dim: int
    taps: int
    hf_module: str = "linear_attn"

    # Only a sequence's latest state is kept, so no other sequence can start from its prefix.
    shares_prefixes: ClassVar[bool] = False

    @property
    def values_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def value_width(self) -> int:
        return self.value_heads * self.head_dim

    @property
    def qkv_rows(self) -> int:
        """The output width of the fused QKV projection."""
        return 2 * self.key_heads * self.head_dim + self.value_width

    @property
    def projected_width(self) -> int:
        """The input projections' output widths plus the output projection's input width."""
        return self.qkv_rows + 2 * self.value_width + 2 * self.value_heads

    @property
    def state_elements(self) -> int:
        """The size of the recurrent state, a [head_dim, head_dim] matrix for each value head."""
        return self.value_width * self.head_dim

    @property
    def head_counts(self) -> str:
        return f"the delta-net's {self.key_heads} key and {self.value_heads} value heads"

    def cache_layout(self, tp: int, kv_cache: str, drafts: int = 0) -> CacheLayout:
        """Return a slot's four ring buffers, which the kernels' `StateCache` documents."""
        qkv = (self.key_heads // tp, 2 + self.values_per_key, self.head_dim)
        heads, rows = self.value_heads // tp, DELTA_CHUNK + drafts
        convolution_inputs = CacheTensor((self.taps + drafts, *qkv), "bfloat16")
        chunk_qkv = CacheTensor((rows, *qkv), "bfloat16")
        chunk_gates = CacheTensor((rows, heads, 2), "float32")
        states = CacheTensor((2, heads, self.head_dim, self.head_dim), "float32")
        return CacheLayout(slot=(convolution_inputs, chunk_qkv, chunk_gates, states))

    def limit_drafts(self, drafts: int) -> int:
        """A slot holds two states, so a decode step may cross only one chunk boundary."""
        return min(drafts, DELTA_CHUNK - 1)

    def decode_bytes(self, tp: int, kv_cache: str, sequences: float, tokens: float) -> float:
        """Any decode step must read one FP32 state for each sequence."""
        return sequences * FP32 * self.state_elements / tp

    def multiplications(self, context: float) -> float:
        """A token reads the state with its key, updates it, and reads it with its query."""
        return 3 * self.state_elements

    def saved_bytes(self, tp: int) -> float:
        """The backward needs QKV before and after the convolution, and the gated norm's rows."""
        return (
            BF16 * (2 * self.qkv_rows + 3 * self.value_width) + 4 * FP32 * self.value_heads
        ) / tp

    def projected_bytes(self, tp: int) -> float:
        return BF16 * (self.qkv_rows + self.value_width) / tp

    def mixed_bytes(self, tp: int) -> float:
        return (BF16 * self.value_width + 4 * FP32 * self.value_heads) / tp

    def backward_scratch_bytes(self, tp: int) -> float:
        """The backward holds each chunk's state, its gradient, and two chunk × chunk matrices."""
        states = 2 * self.state_elements / DELTA_BACKWARD_CHUNK
        matrices = 2 * self.value_heads * DELTA_BACKWARD_CHUNK
        return BF16 * (states + matrices + 6 * self.value_width + self.qkv_rows) / tp

    def supports_tp(self, tp: int) -> bool:
        """Return whether `tp` ranks can shard the heads.

        Each rank needs an even number of value heads, so that a row of gates is 16-byte aligned.
        """
        return self.key_heads % tp == 0 and self.value_heads % (2 * tp) == 0

    def check(self) -> None:
        """Refuse a shape that the kernels cannot run."""
        if self.head_dim not in _HEAD_SIZES:
            raise UserError(
                f"The delta-net's head size is {self.head_dim}. Use one of {_HEAD_SIZES}."
            )
        if self.value_heads % self.key_heads or self.value_heads % 2:
            raise UserError(
                f"The delta-net has {self.value_heads} value heads. "
                f"Use an even multiple of its {self.key_heads} key heads."
            )

    def parameters(self, hidden_size: int, hf_layer: str) -> Iterator[Parameter]:
        hf, heads = f"{hf_layer}.{self.hf_module}", self.value_heads

        def sharded(name: str, shape: Shape, kind: Kind, *forms: HFParts) -> Parameter:
            return Parameter(f"{name}.weight", shape, kind, forms, Sharding.TENSOR)

        # Transformers stores all queries, then all keys, then all values. We interleave them by key
        # head, so that TP can shard the rows.
        sections = (self.key_heads * self.head_dim,) * 2 + (self.value_width,)
        for name, hf_name, row in (
            ("linear_qkv", "in_proj_qkv", (hidden_size,)),
            ("convolution", "conv1d", (1, self.taps)),
        ):
            shape = (self.qkv_rows, *row)
            form = HFParts({f"{hf}.{hf_name}.weight": shape}, self.key_heads, sections)
            yield replace(sharded(name, shape, Kind.PROJECTION, form), adaptable=len(row) == 1)
        pairs: dict[str, Shape] = {f"{hf}.in_proj_{p}.weight": (heads, hidden_size) for p in "ba"}
        # Like a router, this gives a few gates for each token, and LoRA leaves it frozen.
        gates = sharded(
            "linear_ba", (2 * heads, hidden_size), Kind.PROJECTION, HFParts(pairs, heads)
        )
        yield replace(gates, adaptable=False)
        # Published models store some of a delta-net's vectors in FP32.
        for name, hf_name in (("log_rate", "A_log"), ("step_bias", "dt_bias")):
            forms = stored_whole((heads,), f"{hf}.{hf_name}")
            yield replace(sharded(name, (heads,), Kind.BIAS, *forms), keeps_fp32=True)
        shape = (self.value_width, hidden_size)
        forms = stored_whole(shape, f"{hf}.in_proj_z.weight")
        yield sharded("linear_z", shape, Kind.PROJECTION, *forms)
        norm = one_tensor("gated_norm.weight", (self.head_dim,), Kind.NORM, f"{hf}.norm.weight")
        yield replace(norm, keeps_fp32=True)
        yield one_tensor(
            "linear_proj.weight", shape[::-1], Kind.PROJECTION, f"{hf}.out_proj.weight"
        )
