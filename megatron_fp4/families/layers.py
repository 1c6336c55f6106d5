"""The description of a decoder layer, which is a mixer followed by an MLP.

A mixer is the part of a layer that moves information between tokens: attention or a delta-net.
Callers ask it the following, and do not branch on its type. Bytes are for one of `tp` ranks.

cache_layout(tp, kv_cache, drafts): the tensors that the sampler caches, and their bytes, when
`precision.kv_cache` is `kv_cache` and a decode step verifies up to `drafts` draft tokens.
shares_prefixes: whether a sequence can continue from another sequence's cached prefix.
limit_drafts(drafts): how many of these draft tokens one decode step can verify.
decode_bytes(tp, kv_cache, sequences, tokens): the cache bytes that a decode step reads for a batch
of `sequences`, which have `tokens` distinct cached tokens in all.
multiplications(context): a token's multiply-adds outside the projections, on all ranks, when
`context` tokens precede it.
projected_width: the elements of its projection matrices, divided by the hidden size.
saved_bytes(tp), backward_scratch_bytes(tp): for each token of a micro-batch, the activations saved
for the backward, and the backward's temporaries.
projected_bytes(tp), mixed_bytes(tp): for each token, the results of its input projections, and
those of attention or the recurrence. Its other activations are cheap to recompute from these.
check(), supports_tp(tp), head_counts: whether the kernels can run its shape, whether TP can shard
it, and a phrase that names its heads in an error message.
parameters(hidden_size, hf_layer): its rows of the parameter table.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from megatron_fp4.families.attention import Attention
from megatron_fp4.families.delta_net import DeltaNet
from megatron_fp4.families.hf_config import HFConfig
from megatron_fp4.families.mlp import BF16MLP, MLP, DenseMLP, MixtureOfExperts
from megatron_fp4.families.parameters import Kind, Parameter, one_tensor

Mixer = Attention | DeltaNet


@dataclass(frozen=True)
class Layer:
    """A pre-norm decoder layer."""

    mixer: Mixer
    mlp: MLP

    def bf16_elements(self, hidden_size: int) -> int:
        """Return the number of matrix elements outside the experts. These always stay in BF16."""
        mlp = self.mlp.sizes
        return hidden_size * (self.mixer.projected_width + mlp.router_rows + 3 * mlp.bf16_width)

    def parameters(self, index: int, hidden_size: int, hf: str) -> Iterator[Parameter]:
        """Yield the parameters of layer `index`, whose module path in transformers is `hf`."""

        def norm(hf_name: str) -> list[Parameter]:
            return [one_tensor("weight", (hidden_size,), Kind.NORM, f"{hf}.{hf_name}.weight")]

        for module, parameters in (
            ("input_layernorm", norm("input_layernorm")),
            ("self_attention", self.mixer.parameters(hidden_size, hf)),
            ("pre_mlp_layernorm", norm("post_attention_layernorm")),
            ("mlp", self.mlp.parameters(hidden_size, hf)),
        ):
            for parameter in parameters:
                name = f"decoder.layers.{index}.{module}.{parameter.name}"
                yield replace(parameter, name=name, layer=index)


def dense_layers(hf: HFConfig, mixer: Attention) -> list[Layer]:
    return [Layer(mixer, DenseMLP(hf["intermediate_size"]))] * hf["num_hidden_layers"]


def moe_layers(
    hf: HFConfig, mixer: Attention, moe: MixtureOfExperts, dense: Container[int] = ()
) -> list[Layer]:
    """Return a stack of MoE layers, with a BF16 MLP at the indices in `dense`.

    If every index is in `dense`, the model is a dense model, whose MLPs follow the recipe.
    """
    indices = range(hf["num_hidden_layers"])
    if all(index in dense for index in indices):
        return dense_layers(hf, mixer)
    return [
        Layer(mixer, BF16MLP(hf["intermediate_size"]) if index in dense else moe)
        for index in indices
    ]
