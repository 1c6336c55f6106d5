"""Count the bytes that one rank of a pipeline stage holds in each phase of a training step."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from megatron_fp4.config.learner import OFFLOAD_CHUNK
from megatron_fp4.config.recompute import Levels, Recompute
from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.families.dtypes import BF16, DTYPE_BYTES, FP32, NVFP4
from megatron_fp4.families.lora import Factors, adapters_for
from megatron_fp4.families.parameters import Parameter, Sharding
from megatron_fp4.plan.activations import Forward, LayerKind
from megatron_fp4.plan.card import update_limit
from megatron_fp4.plan.drafter import DrafterMemory, drafter_shape
from megatron_fp4.plan.recompute import AUTO_SHARE, Activations
from megatron_fp4.plan.reference import reference_config
from megatron_fp4.plan.residence import Residence, residences
from megatron_fp4.plan.sizes import GIB, RankSizes
from megatron_fp4_kernels.runtime.sizes import KEY_SEGMENT, cdiv, round_up

_CUBLAS_WORKSPACE_BYTES = 32 << 20
_DRAFT_TABLE_BYTES = 32 << 20
# An FP32 master weight and Adam's two moments.
_OPTIMIZER_BYTES_PER_ELEMENT = 3 * FP32
# Allowances of host memory: for a rank's Python, torch and CUDA, and for each of its workers.
_RANK_BYTES = 2.5 * GIB  # tools/bench_save.py measures this.
_WORKER_BYTES = GIB / 8
# Every rank holds the ids and log-probs of the whole step. tools/bench_merge.py measures this.
_ROLLOUT_BYTES_PER_TOKEN = 12

Bytes = dict[str, float]
# The name of the reference model's part.
REFERENCE = "KL reference"


class Stage:
    """The memory of one rank of pipeline stage `index`. A `Bytes` maps a part's name to its size.

    page_bytes: the size of one KV page, over the stage's layers.
    slots_bytes: the size of the recurrent state of a full decode batch, over the stage's layers.
    adapted: the stage's weights that have LoRA adapters.
    reference: the same stage of the reference model, if the run has one.
    drafter: the bytes of the learned drafter, if the run trains one.
    """

    def __init__(
        self,
        sizes: RankSizes,
        index: int,
        residence: dict[str, Residence],
        adapters: Mapping[str, Factors],
        reference: "Stage | None" = None,
        drafter: DrafterShape | None = None,
    ) -> None:
        architecture = sizes.architecture
        config = sizes.config
        self.sizes = sizes
        self.config = config
        self.index = index
        self.is_first = index == 0
        self.is_last = index == config.parallel.pp - 1
        layers = architecture.stage_layers(index, config.parallel.pp)
        self.layers = [
            LayerKind(
                architecture.stack[layer].mlp.sizes,
                architecture.recipe(layer, config.precision),
                architecture.mixers[layer],
            )
            for layer in layers
        ]
        drafts = architecture.limit_drafts(config.rollout.draft_tokens)
        caches = [
            layer.mixer.cache_layout(sizes.tp, config.precision.kv_cache, drafts)
            for layer in self.layers
        ]
        self.drafter = DrafterMemory(drafter, sizes, index) if drafter else None
        self.page_bytes = sum(cache.page_bytes for cache in caches)
        self.page_bytes += self.drafter.page_bytes if self.drafter else 0
        self.slots_bytes = sizes.requests * sum(cache.slot_bytes for cache in caches)
        self.parameters = list(architecture.stage_parameters(index, config.parallel.pp))
        self.packed = [p for p in self.parameters if architecture.is_packed(p, config.precision)]
        self.adapted = [p for p in self.parameters if p.name in adapters]
        self.factors = [factor for p in self.adapted for factor in adapters[p.name]]
        whole = [p for p in self.parameters if residence[p.name] is Residence.TRAINED]
        self.trained = whole + self.factors
        self.on_card = [p for p in self.parameters if residence[p.name].is_on_card]
        self.on_host = [p for p in self.parameters if residence[p.name] is Residence.HOST]
        self.reference = reference

    @cached_property
    def resident(self) -> Bytes:
        """The parts that stay on the GPU for the whole run."""
        architecture = self.sizes.architecture
        rope_table = FP32 * architecture.max_positions * architecture.attention.rope.dims
        return {
            "BF16 weights": self._bytes(self.on_card),
            "NVFP4 experts": NVFP4 * self._elements(self.packed),
            **({"LoRA adapters": self._bytes(self.factors)} if self.factors else {}),
            "master weights and Adam": 0 if self.config.optim.offload else self._optimizer_bytes,
            "tables and buffers": rope_table + _CUBLAS_WORKSPACE_BYTES,
            **({"drafter": self.drafter.resident} if self.drafter else {}),
        }

    def gathered_bytes(self, rollout_ep: int) -> float:
        """Return the bytes of the experts that a rank gathers to sample at a smaller EP size."""
        shards = self.config.parallel.ep // rollout_ep
        return shards * self._expert_operand_bytes if shards > 1 else 0

    def update(self, card_bytes: int | None) -> Bytes:
        """Return the GPU's parts at the peak of the update, which may be the reference's pass."""
        backward = self._backward(card_bytes)
        if (reference := self.reference) is None:
            return backward
        forward = reference._forward(self._micro_batch_tokens)
        layer = max(
            forward.saved_by_mlp(kind) + forward.layer_scratch(kind) + forward.hidden
            for kind in set(reference.layers)
        )
        own_pass = self.resident | {REFERENCE: reference._weight_bytes, "temporaries": layer}
        return max(backward, own_pass, key=lambda parts: sum(parts.values()))

    def in_flight(self, micro_batches: int) -> int:
        """Return how many of an update's micro-batches the 1F1B schedule keeps here at once."""
        return min(self.config.parallel.pp - self.index, micro_batches)

    def recompute_levels(self, card_bytes: int | None, tokens: int, in_flight: int) -> Levels:
        """Return what each layer recomputes, with `in_flight` micro-batches of `tokens` tokens."""
        setting = self.config.learner.recompute
        if setting != "auto" or card_bytes is None:
            return (Recompute.LAYER if setting is True else Recompute.NOTHING,) * len(self.layers)
        free = update_limit(card_bytes) - sum(self._held_in_backward.values())
        return self._activations(tokens, in_flight, tokens).choose(AUTO_SHARE * free)

    def planned_levels(self, card_bytes: int | None) -> Levels:
        """Return what each layer recomputes in the largest micro-batch that the config allows."""
        return self.recompute_levels(card_bytes, self._micro_batch_tokens, self._planned_in_flight)

    def _backward(self, card_bytes: int | None) -> Bytes:
        """Return the GPU's parts at the peak of the policy's forward and backward."""
        in_flight, levels = self._planned_in_flight, self.planned_levels(card_bytes)
        sampled = self._sequences * self.config.rollout.max_new_tokens
        layers = self._activations(self._micro_batch_tokens, in_flight, sampled)
        forward, saved = layers.forward, layers.saved(levels)
        candidates = [(in_flight * saved, layers.scratch(levels))]
        if self.is_first:  # The embedding's backward runs after its micro-batch is freed.
            candidates.append(((in_flight - 1) * saved, forward.embedding_scratch()))
        if self.config.optim.offload:
            candidates.append(
                (0, _OPTIMIZER_BYTES_PER_ELEMENT * min(OFFLOAD_CHUNK, self._elements(self.trained)))
            )
        if self.adapted:  # A merge holds one weight in BF16, and its new codes.
            candidates.append((0, (BF16 + NVFP4) * max(map(self.sizes.elements, self.adapted))))
        if self.drafter:
            candidates.append((0, self.drafter.update_scratch(self._micro_batch_tokens)))
        activations, temporaries = max(candidates, key=sum)
        return self._held_in_backward | {
            "saved activations": activations,
            "temporaries": temporaries,
        }

    @cached_property
    def _held_in_backward(self) -> Bytes:
        """The parts that stay on the GPU through all of an update's micro-batches."""
        held = self.resident | {"FP32 gradients": FP32 * self._elements(self.trained)}
        if (reference := self.reference) is not None:
            held[REFERENCE] = reference._bytes([reference.sizes.architecture.head]) * self.is_last
        return held

    def _activations(self, tokens: int, in_flight: int, max_sampled_tokens: int) -> Activations:
        forward = self._forward(tokens)
        theirs = self.reference._forward(tokens) if self.reference else None
        head = forward.head_scratch(max_sampled_tokens, theirs) if self.is_last else 0
        return Activations(forward, self.layers, in_flight, head)

    def rollout(self, rollout_ep: int, pages: int) -> Bytes:
        """Return the GPU's parts at the peak of a rollout whose KV cache has `pages` pages."""
        sizes = self.sizes
        architecture = sizes.architecture
        tokens = min(self.config.rollout.max_batch_tokens, sizes.requests * sizes.prompt_tokens)
        prefill = Forward(sizes, tokens, rollout_ep)
        layer = max(
            prefill.saved_by_mlp(kind) + prefill.layer_scratch(kind) + prefill.hidden
            for kind in set(self.layers)
        )
        # Decode attention keeps a partial output, maximum and sum for each head and key segment.
        segments = sizes.requests * cdiv(sizes.sequence_tokens, KEY_SEGMENT)
        partials = FP32 * segments * (architecture.heads // sizes.tp) * (architecture.head_dim + 2)
        # Under TP, the logits are all-gathered and then copied into vocabulary order.
        copies = 1 if sizes.tp == 1 else 2 + 1 / sizes.tp
        logits = copies * FP32 * sizes.requests * sizes.vocabulary * sizes.tp * self.is_last
        drafts = _DRAFT_TABLE_BYTES if self.config.rollout.draft_tokens else 0
        if self.drafter:
            layer += self.drafter.input_bytes(tokens)
        return self.resident | {
            **({"delta-net states": self.slots_bytes} if self.slots_bytes else {}),
            "gathered experts": self.gathered_bytes(rollout_ep),
            "KV cache": pages * self.page_bytes,
            "temporaries": max(layer, logits) + partials + drafts,
        }

    def host(self, rank: int) -> Bytes:
        """Return the peak host memory of rank `rank` of this stage.

        A save copies one tensor at a time to the host. It first frees the backup of `run.rollback`,
        so only the larger of the two counts.
        """
        writes_experts = rank < self.config.parallel.ep  # The first replica saves the weights.
        offloaded = self._optimizer_bytes if self.config.optim.offload else 0
        rollback = self.config.run.rollback
        if rollback is None:
            rollback = self.config.algorithm.minibatches > 1
        backup = self._bytes(self.trained) + self._optimizer_bytes if rollback else 0
        workers = self.config.reward.workers * (1 + self.config.rollout.has_episodes)
        tokens, drafter = self.sizes.responses * self.sizes.sequence_tokens, self.drafter
        return {
            "processes": _RANK_BYTES + workers * _WORKER_BYTES + tokens * _ROLLOUT_BYTES_PER_TOKEN,
            "master weights and Adam": offloaded,
            "frozen experts": self._bytes(self.on_host) if writes_experts else 0,
            **({"LoRA base": self._bytes(self.adapted)} if self.adapted else {}),
            "saving": max(self._largest_saved_bytes, backup),
            **({REFERENCE: self._reference_host_bytes(self.reference)} if self.reference else {}),
            **({"drafter": drafter.host_bytes(self._micro_batch_tokens)} if drafter else {}),
        }

    def _reference_host_bytes(self, reference: "Stage") -> float:
        """Return the bytes of the reference's weights, and of its hidden states in an update.

        The starting model reads the adapters' base wherever it computes in BF16.
        """
        packed = {parameter.name for parameter in reference.packed}
        in_bf16 = [parameter for parameter in self.adapted if parameter.name not in packed]
        shared = 0 if self.config.reference.path else self._bytes(in_bf16)
        states = reference._forward(self._sequences * self.sizes.sequence_tokens).hidden
        return reference._weight_bytes - shared + states * self.is_last

    @property
    def _sequences(self) -> int:
        """The number of a replica's sequences in one update."""
        return cdiv(self.sizes.responses, self.config.algorithm.minibatches * self.sizes.replicas)

    @property
    def _micro_batch_tokens(self) -> int:
        length = self.sizes.sequence_tokens - 1
        # Sequences may be shorter than the longest, so they can fill a micro-batch exactly.
        return max(min(self.config.learner.micro_batch_tokens, self._sequences * length), length)

    @property
    def _planned_in_flight(self) -> int:
        tokens = self._sequences * (self.sizes.sequence_tokens - 1)
        return self.in_flight(cdiv(tokens, self._micro_batch_tokens))

    def _forward(self, tokens: int) -> Forward:
        layout = self.config.parallel
        return Forward(self.sizes, round_up(tokens, layout.tp), layout.ep)

    @cached_property
    def _weight_bytes(self) -> float:
        """The bytes of all the weights that a forward reads."""
        return self._operand_bytes(self.parameters)

    @cached_property
    def _optimizer_bytes(self) -> float:
        """This rank's shard of the optimizer state, which data-parallel ranks split evenly."""
        dense, experts = map(self._elements, _dense_and_experts(self.trained))
        return _OPTIMIZER_BYTES_PER_ELEMENT * (
            dense / self.sizes.replicas + experts / self.sizes.expert_replicas
        )

    @cached_property
    def _largest_saved_bytes(self) -> int:
        """The largest tensor that a rank may save: a weight, or an FP32 state of a trained one."""
        weights = (self._bytes([parameter]) for parameter in self.parameters)
        states = (FP32 * self.sizes.elements(parameter) for parameter in self.trained)
        return max(*weights, *states)

    @cached_property
    def _expert_operand_bytes(self) -> float:
        _, experts = _dense_and_experts(self.parameters)
        return self._operand_bytes(experts)

    def _operand_bytes(self, parameters: list[Parameter]) -> float:
        """Return the bytes that a forward reads of `parameters`: the NVFP4 copy, if one exists."""
        names = {parameter.name for parameter in parameters}
        packed = [parameter for parameter in self.packed if parameter.name in names]
        return self._bytes(parameters) - self._bytes(packed) + NVFP4 * self._elements(packed)

    def _bytes(self, parameters: Iterable[Parameter]) -> int:
        return sum(DTYPE_BYTES[p.dtype] * self.sizes.elements(p) for p in parameters)

    def _elements(self, parameters: Iterable[Parameter]) -> int:
        return sum(map(self.sizes.elements, parameters))


def stages_of(
    architecture: Architecture,
    config: Config,
    ranks: int,
    trainable: bool,
    reference: Architecture | None = None,
) -> list[Stage]:
    """Return the pipeline stages of a job of `ranks` ranks, which may have a `reference` model."""
    config = config.upper_bound
    sizes = RankSizes(architecture, config, ranks)
    residence = residences(architecture, config, trainable)
    frozen: Sequence[Stage | None] = [None] * config.parallel.pp
    if reference is not None:
        frozen = stages_of(reference, reference_config(reference, config, ranks), ranks, False)
    drafter = None
    if trainable and config.trains_drafter:
        drafter = drafter_shape(config.rollout.drafter, architecture)
    adapters = adapters_for(architecture, config) if trainable else {}
    return [
        Stage(sizes, index, residence, adapters, theirs, drafter)
        for index, theirs in enumerate(frozen)
    ]


def _dense_and_experts(parameters: list[Parameter]) -> tuple[list[Parameter], list[Parameter]]:
    return (
        [parameter for parameter in parameters if parameter.sharding is not Sharding.EXPERT],
        [parameter for parameter in parameters if parameter.sharding is Sharding.EXPERT],
    )
