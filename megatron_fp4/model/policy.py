"""The policy: the one model object that both the sampler and the learner run."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.lora import Factors
from megatron_fp4.families.parameters import Parameter, Sharding
from megatron_fp4.model.adapter import Adapter
from megatron_fp4.model.forward_context import ForwardContext, MoEContext
from megatron_fp4.model.head import HeadOutput, Teacher, head_logprobs, padded_vocabulary
from megatron_fp4.model.operators import FUSED_ROLES, operators_for
from megatron_fp4.model.routed_experts import RoutedExperts
from megatron_fp4.model.specs import layer_spec, transformer_config
from megatron_fp4.model.weight_modules import (
    ExpertProjection,
    Replicated,
    RMSNorm,
    RowSharded,
    WeightModule,
)
from megatron_fp4.parallel.dispatcher import TokenDispatcher
from megatron_fp4.parallel.tensor import gather_columns, gather_tokens, own_tokens
from megatron_fp4.parallel.traffic import Traffic
from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.gemm.linear import LinearBackward, linear_forward


class Policy(GPTModel):
    """This rank's shard of the model. `load_policy` builds one and loads its weights.

    factors: the LoRA factors of the whole model, by name. Most models have none.
    operators: the operators of each local layer, by the layer's index in the whole model.
    dispatcher: exchanges tokens within the learner's EP group.
    traffic: the bytes that the learner's and the sampler's exchanges have sent from this rank.
    rollout_ep: the sampler's EP size, unless `rollout.ep` sets another.
    """

    def __init__(
        self, architecture: Architecture, config: Config, vocab_size: int | None = None
    ) -> None:
        """A teacher is given its student's `vocab_size`, so that TP divides both heads alike."""
        stage = parallel_state.get_pipeline_model_parallel_rank()
        layers = architecture.stage_layers(stage, config.parallel.pp)
        transport = Transport(parallel_state.get_expert_model_parallel_group())
        dispatcher = TokenDispatcher(transport, Traffic())
        recipes = {index: architecture.recipe(index, config.precision) for index in layers}
        is_fp8 = config.precision.backward == "fp8"
        operators = {
            index: operators_for(
                recipe,
                config.precision.kv_cache,
                routed=not architecture.is_dense,
                zero_centered=architecture.zero_centered_norms,
                backward=LinearBackward(is_fp8 and recipe.fp4_weights, dispatcher.defer_projection),
            )
            for index, recipe in recipes.items()
        }
        specs = [
            layer_spec(architecture, config.precision, index, layers, ops)
            for index, ops in operators.items()
        ]
        final_norm = partial(RMSNorm, zero_centered=architecture.zero_centered_norms)
        super().__init__(
            transformer_config(architecture, config),
            TransformerBlockSubmodules(specs, final_norm),
            vocab_size=padded_vocabulary(vocab_size or architecture.vocab_size, config.parallel.tp),
            max_sequence_length=architecture.max_positions,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=architecture.tie_embeddings,
            position_embedding_type="none",
        )
        # With this flag the embedding's backward adds only its tokens' rows to `main_grad`. It is
        # set after construction, because Megatron's head, which never runs, would require apex.
        self.config.gradient_accumulation_fusion = True
        self.architecture = architecture
        self.factors: dict[str, Parameter] = {}
        self.precision = config.precision
        self.operators = operators
        self._unwrapped = self._fusable_operators()
        self.traffic = dispatcher.traffic
        self.dispatcher = dispatcher
        self.first_layer = layers.start
        self.rollout_ep = config.parallel.ep

    def add_adapters(self, adapters: Mapping[str, Factors], scale: float) -> None:
        """Give the named weights their LoRA adapters, whose values are then to be loaded."""
        self.factors = {factor.name: factor for pair in adapters.values() for factor in pair}
        for name, module in list(self.named_weights()):
            if name in adapters:
                a, b = (self._factor_module(factor, module) for factor in adapters[name])
                module.lora = Adapter(a, b, scale)

    def hidden_states(self, tokens: Tensor, context: ForwardContext) -> Tensor:
        """Run this pipeline stage on `tokens` [tokens] int64. Returns [tokens / TP, 1, H] BF16."""
        embedded = None
        if self.pre_process:
            embedded = self.embedding(tokens[None], None)
            if self.architecture.embedding_multiplier != 1:
                embedded = embedded * self.architecture.embedding_multiplier
            # The pipeline schedule skips the backward of layers whose input needs no gradient, as
            # is the case after a frozen embedding.
            if not self.post_process and torch.is_grad_enabled() and not embedded.requires_grad:
                embedded = embedded.detach().requires_grad_()
        padding = context.padding
        return self(
            tokens[None],
            position_ids=None,
            attention_mask=None,
            decoder_input=embedded,
            packed_seq_params=context,
            padding_mask=None if padding is None else own_tokens(padding, self.pg_collection.tp),
            runtime_gather_output=True,
            output_processor=lambda hidden_states, **_: hidden_states,
        )

    def can_fuse(self) -> bool:
        """Return whether the fused forward would compute what the layers' operators do."""
        return self.precision.aligned and self._fusable_operators() == self._unwrapped

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Return the unscaled logits at token indices `rows`: [rows, padded vocabulary] FP32."""
        local = linear_forward(self.gather_rows(hidden, rows), self.head_weight, torch.float32)
        return gather_columns(local, self.pg_collection.tp)

    def logprobs(
        self,
        hidden: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        teacher: Teacher | None = None,
    ) -> HeadOutput:
        """Return the log-probs of `targets`, the entropies, and the divergences from a `teacher`.

        `hidden` is the last stage's `hidden_states`. `rows` and `targets` are [rows] int64: the
        output at token index `rows[i]` predicts `targets[i]`.
        """
        return head_logprobs(
            self.gather_rows(hidden, rows),
            self.head_weight,
            targets,
            self.architecture.logit_scale(temperature),
            self.architecture.vocab_size,
            self.pg_collection.tp,
            teacher,
        )

    @property
    def head_weight(self) -> Tensor:
        if self.share_embeddings_and_output_weights:
            return self.shared_embedding_or_output_weight()
        return self.output_layer.weight

    @property
    def parameter_table(self) -> dict[str, Parameter]:
        """Every parameter of the whole model by name, with any LoRA factors last."""
        return self.architecture.parameters | self.factors

    def named_weights(self) -> Iterator[tuple[str, WeightModule]]:
        """Yield each local weight's module, with its name in `parameter_table`."""
        for name, module in self.named_modules():
            if isinstance(getattr(module, "weight", None), nn.Parameter):
                if not isinstance(module, WeightModule):
                    # Megatron owns the embedding and the head, and TP divides their vocabulary.
                    module = WeightModule(module.weight, self.pg_collection.tp.rank())
                if self.architecture.tie_embeddings and name == "output_layer":
                    name = "embedding.word_embeddings"
                name = re.sub(r"\d+", lambda index: str(int(index[0]) + self.first_layer), name)
                yield f"{name}.weight", module

    @property
    def moe_blocks(self) -> dict[int, RoutedExperts]:
        """The local MoE blocks, or a dense model's MLPs, by layer index in the whole model."""
        blocks = enumerate((layer.mlp for layer in self.decoder.layers), self.first_layer)
        return {index: block for index, block in blocks if isinstance(block, RoutedExperts)}

    def moe_context(self) -> MoEContext:
        """Return the context in which a forward uses the policy's own experts and EP group."""
        weights = {index: block.operands for index, block in self.moe_blocks.items()}
        return MoEContext(weights, self.dispatcher)

    def requantize(self) -> None:
        """Merge any adapters, and pack the trained weights. Call this after each optimizer step."""
        for _, module in self.named_weights():
            if module.learned[0].requires_grad:
                module.requantize()

    def gather_rows(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Return the last stage's `hidden_states` at token indices `rows`: [rows, H] BF16."""
        return gather_tokens(hidden.squeeze(1), self.pg_collection.tp).index_select(0, rows)

    def _factor_module(self, factor: Parameter, weight: WeightModule) -> WeightModule:
        if factor.sharding is Sharding.REPLICATED:
            return Replicated(*factor.shape)
        if factor.sharding is Sharding.TENSOR:
            return RowSharded(*factor.shape, group=self.pg_collection.tp)
        experts = weight.shape[0]
        shape = (experts, factor.shape[1], factor.shape[2])
        return ExpertProjection(shape, self.precision.bf16_recipe, weight.rows.start // experts)

    def _fusable_operators(self) -> list[object]:
        return [getattr(ops, role) for ops in self.operators.values() for role in FUSED_ROLES]
