"""The bytes that one rank of a pipeline stage holds, by part, in each phase of a step."""

from collections.abc import Iterable
from functools import cached_property

from megatron_fp4.config.learner import OFFLOAD_CHUNK
from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.parameters import Parameter, Sharding
from megatron_fp4.plan.activations import Forward, LayerKind
from megatron_fp4.plan.residence import Residence, residences
from megatron_fp4.plan.sizes import (
    BF16,
    DTYPE_BYTES,
    FP8,
    FP32,
    GIB,
    NVFP4,
    PAGE_TOKENS,
    SEGMENT_TOKENS,
    RankSizes,
    delta_state_bytes,
    most_drafts,
)
from megatron_fp4_kernels.runtime.sizes import cdiv, round_up

_CUBLAS_WORKSPACE_BYTES = 32 << 20
_DRAFT_TABLE_BYTES = 32 << 20
# A master weight and Adam's two moments.
_STATE_BYTES = 3 * FP32
# An allowance for each rank's Python, libraries, rollouts and reward workers.
_PROCESS_BYTES = 8 * GIB

Bytes = dict[str, float]


class Stage:
    """One rank of pipeline stage `index`. The methods give bytes by the name of the part."""

    def __init__(self, sizes: RankSizes, index: int, residence: dict[str, Residence]) -> None:
        architecture = sizes.architecture
        config = sizes.config
        self.sizes = sizes
        self.config = config
        self.index = index
        self.is_first = index == 0
        self.is_last = index == config.parallel.pp - 1
        layers = architecture.stage_layers(index, config.parallel.pp)
        self.delta_nets = architecture.delta_nets(layers)
        self.layers = [
            LayerKind(
                architecture.stack[layer].mlp.sizes,
                architecture.recipe(layer, config.precision),
                *architecture.delta_nets([layer]),
            )
            for layer in layers
        ]
        self.parameters = list(architecture.stage_parameters(index, config.parallel.pp))
        self.packed = [p for p in self.parameters if architecture.is_packed(p, config.precision)]
        self.trained = [p for p in self.parameters if residence[p.name] is Residence.TRAINED]
        self.on_card = [p for p in self.parameters if residence[p.name].is_on_card]
        self.on_host = [p for p in self.parameters if residence[p.name] is Residence.HOST]
        self.has_reference = (
            config.algorithm.kl_coef > 0 and Residence.TRAINED in residence.values()
        )

    @property
    def page_bytes(self) -> int:
        """One page of the KV cache, over this stage's attention layers."""
        head_dim = self.sizes.architecture.head_dim
        is_fp8 = self.config.precision.kv_cache == "fp8"
        head = FP8 * head_dim + FP32 if is_fp8 else BF16 * head_dim
        return (
            (len(self.layers) - len(self.delta_nets)) * PAGE_TOKENS * 2 * self.sizes.kv_heads * head
        )

    @property
    def request_state_bytes(self) -> int:
        """What this stage's delta-nets keep for all the requests of a batch."""
        sizes = self.sizes
        drafts = most_drafts(sizes.architecture, self.config.rollout.draft_tokens)
        return sizes.requests * sum(delta_state_bytes(m, sizes.tp, drafts) for m in self.delta_nets)

    @cached_property
    def resident(self) -> Bytes:
        """What stays on the card for the whole run."""
        architecture = self.sizes.architecture
        rope_table = FP32 * architecture.max_positions * architecture.attention.rope.dims
        return {
            "BF16 weights": self._bytes(self.on_card),
            "NVFP4 experts": NVFP4 * self._elements(self.packed),
            "master weights and Adam": 0 if self.config.optim.offload else self._state_bytes,
            "KL reference": self._operand_bytes(self.parameters) if self.has_reference else 0,
            "tables and buffers": rope_table + _CUBLAS_WORKSPACE_BYTES,
        }

    def gathered_bytes(self, rollout_ep: int) -> float:
        """The copy of its experts and others that a rank samples with, below `parallel.ep`."""
        shares = self.config.parallel.ep // rollout_ep
        return shares * self._expert_operand_bytes if shares > 1 else 0

    def update(self) -> Bytes:
        """The card at the peak of the update."""
        learner = self.config.learner
        layout = self.config.parallel
        sizes = self.sizes
        sequences = cdiv(sizes.responses, self.config.algorithm.minibatches * sizes.replicas)
        length = sizes.sequence_tokens - 1
        # Shorter sequences than the longest fill a micro-batch to its limit.
        tokens = max(min(learner.micro_batch_tokens, sequences * length), length)
        forward = Forward(sizes, round_up(tokens, layout.tp), layout.ep)
        # A stage starts a micro-batch for each stage from it on before its first backward.
        in_flight = min(layout.pp - self.index, cdiv(sequences * length, tokens))

        scratch = [
            max(forward.layer_scratch(kind), forward.backward_scratch(kind))
            + forward.saved_by_layer(kind) * learner.recompute
            for kind in set(self.layers)
        ]
        if self.is_last:
            scratch.append(forward.head_scratch(sequences * self.config.rollout.max_new_tokens))
        saved = 2 * forward.hidden + sum(
            forward.hidden if learner.recompute else forward.saved_by_layer(kind)
            for kind in self.layers
        )
        candidates = [(in_flight * saved, max(scratch))]
        if self.is_first:  # By then this micro-batch's activations are gone.
            candidates.append(((in_flight - 1) * saved, forward.embedding_scratch()))
        if self.config.optim.offload:
            candidates.append((0, _STATE_BYTES * min(OFFLOAD_CHUNK, self._elements(self.trained))))
        activations, temporaries = max(candidates, key=sum)
        return self.resident | {
            "FP32 gradients": FP32 * self._elements(self.trained),
            "saved activations": activations,
            "temporaries": temporaries,
        }

    def rollout(self, rollout_ep: int, pages: int) -> Bytes:
        """The card at the peak of a rollout whose KV cache has `pages`."""
        sizes = self.sizes
        architecture = sizes.architecture
        tokens = min(self.config.rollout.max_batch_tokens, sizes.requests * sizes.prompt_tokens)
        prefill = Forward(sizes, tokens, rollout_ep)
        layer = max(
            prefill.saved_by_mlp(kind) + prefill.layer_scratch(kind) + prefill.hidden
            for kind in set(self.layers)
        )
        # Decoding keeps a partial output, a maximum and a sum for each head and segment of keys.
        segments = sizes.requests * cdiv(sizes.sequence_tokens, SEGMENT_TOKENS)
        partials = FP32 * segments * (architecture.heads // sizes.tp) * (architecture.head_dim + 2)
        # Under TP the ranks' logits are gathered, and then put in order.
        copies = 1 if sizes.tp == 1 else 2 + 1 / sizes.tp
        logits = copies * FP32 * sizes.requests * sizes.vocabulary * sizes.tp * self.is_last
        drafts = _DRAFT_TABLE_BYTES if self.config.rollout.draft_tokens else 0
        return self.resident | {
            **({"delta-net states": self.request_state_bytes} if self.delta_nets else {}),
            "gathered experts": self.gathered_bytes(rollout_ep),
            "KV cache": pages * self.page_bytes,
            "temporaries": max(layer, logits) + partials + drafts,
        }

    def host(self, rank: int) -> Bytes:
        """The host memory of rank `rank` of this stage, at its peak.

        The first replica writes the weights, and torch's writer holds all that came from the card.
        A save drops the copy of `run.rollback` first, so only the larger of the two counts.
        """
        dense, experts = self._bytes_on_card
        writes_experts = rank < self.config.parallel.ep
        weights = dense * (rank < self.sizes.tp) + experts * writes_experts
        offloaded = self._state_bytes if self.config.optim.offload else 0
        rollback = self.config.run.rollback
        if rollback is None:
            rollback = self.config.algorithm.minibatches > 1
        backup = self._bytes(self.trained) + self._state_bytes if rollback else 0
        return {
            "processes": _PROCESS_BYTES,
            "master weights and Adam": offloaded,
            "frozen experts": self._bytes(self.on_host) if writes_experts else 0,
            "saving": max(weights + self._state_bytes - offloaded, backup),
        }

    @cached_property
    def _state_bytes(self) -> float:
        """The optimizer's state, which the ranks that hold the same rows share between them."""
        dense, experts = map(self._elements, _dense_and_experts(self.trained))
        return _STATE_BYTES * (dense / self.sizes.replicas + experts / self.sizes.expert_replicas)

    @cached_property
    def _bytes_on_card(self) -> list[int]:
        return [self._bytes(part) for part in _dense_and_experts(self.on_card)]

    @cached_property
    def _expert_operand_bytes(self) -> float:
        _, experts = _dense_and_experts(self.parameters)
        return self._operand_bytes(experts)

    def _operand_bytes(self, parameters: list[Parameter]) -> float:
        """What a forward reads of `parameters`: the packed copy, where there is one."""
        names = {parameter.name for parameter in parameters}
        packed = [parameter for parameter in self.packed if parameter.name in names]
        return self._bytes(parameters) - self._bytes(packed) + NVFP4 * self._elements(packed)

    def _bytes(self, parameters: Iterable[Parameter]) -> int:
        return sum(DTYPE_BYTES[p.dtype] * self.sizes.elements(p) for p in parameters)

    def _elements(self, parameters: Iterable[Parameter]) -> int:
        return sum(map(self.sizes.elements, parameters))


def stages_of(
    architecture: Architecture, config: Config, ranks: int, trainable: bool
) -> list[Stage]:
    """The pipeline stages of a job of `ranks` ranks."""
    sizes = RankSizes(architecture, config, ranks)
    residence = residences(architecture, config, trainable)
    return [Stage(sizes, index, residence) for index in range(config.parallel.pp)]


def _dense_and_experts(parameters: list[Parameter]) -> tuple[list[Parameter], list[Parameter]]:
    return (
        [parameter for parameter in parameters if parameter.sharding is not Sharding.EXPERT],
        [parameter for parameter in parameters if parameter.sharding is Sharding.EXPERT],
    )
