"""The one model object that both samples and learns."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.model.dense import DenseNetwork
from megatron_fp4.model.experts import ExpertProjection
from megatron_fp4.model.head import head_logprobs, padded_vocabulary
from megatron_fp4.model.operators import operators_for
from megatron_fp4.model.routed_experts import RoutedExperts
from megatron_fp4.model.specs import layer_spec, transformer_config
from megatron_fp4.model.token_layout import TokenLayout
from megatron_fp4.model.weight_modules import RMSNorm
from megatron_fp4.parallel.experts import ExpertNetwork
from megatron_fp4.parallel.tensor import gather_columns, gather_tokens, own_tokens
from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.gemm.linear import linear_forward


class Policy(GPTModel):
    """This rank's share of the model, with weights that are not filled yet.

    `operators` holds the operators of each local layer, by its index in the whole model.
    `rollout_ep` is the EP size at which it samples.
    """

    def __init__(self, architecture: Architecture, config: Config) -> None:
        stage = parallel_state.get_pipeline_model_parallel_rank()
        layers = architecture.stage_layers(stage, config.parallel.pp)
        transport = Transport(parallel_state.get_expert_model_parallel_group())
        network = DenseNetwork(transport) if architecture.is_dense else ExpertNetwork(transport)
        operators = {
            index: operators_for(
                architecture.recipe(index, config.precision),
                config.precision.kv_cache,
                routed=not architecture.is_dense,
                zero_centered=architecture.zero_centered_norms,
            )
            for index in layers
        }
        specs = [
            layer_spec(architecture, config.precision, index, layers.start, ops, network)
            for index, ops in operators.items()
        ]
        final_norm = partial(RMSNorm, zero_centered=architecture.zero_centered_norms)
        super().__init__(
            transformer_config(architecture, config),
            TransformerBlockSubmodules(specs, final_norm),
            vocab_size=padded_vocabulary(architecture.vocab_size, config.parallel.tp),
            max_sequence_length=architecture.max_positions,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=architecture.tie_embeddings,
            position_embedding_type="none",
        )
        # The embedding then adds just its tokens' rows to `main_grad`. Megatron's head, which
        # never runs, would have asked for apex if this had been set before.
        self.config.gradient_accumulation_fusion = True
        self.architecture = architecture
        self.precision = config.precision
        self.operators = operators
        self.network = network
        self.first_layer = layers.start
        self.rollout_ep = config.parallel.ep

    def hidden_states(self, tokens: Tensor, layout: TokenLayout) -> Tensor:
        """Run this stage on `tokens` [tokens] int64; the result is [tokens / TP, 1, H] BF16."""
        embedded = None
        if self.pre_process:
            embedded = self.embedding(tokens[None], None)
            if self.architecture.embedding_multiplier != 1:
                embedded = embedded * self.architecture.embedding_multiplier
            # Recompute and the pipeline drop the gradients of layers whose input needs none.
            needs_gradient = self.config.recompute_granularity or not self.post_process
            if needs_gradient and torch.is_grad_enabled() and not embedded.requires_grad:
                embedded = embedded.detach().requires_grad_()
        padding = layout.padding
        return self(
            tokens[None],
            position_ids=None,
            attention_mask=None,
            decoder_input=embedded,
            packed_seq_params=layout,
            padding_mask=None if padding is None else own_tokens(padding, self.pg_collection.tp),
            runtime_gather_output=True,
            output_processor=lambda hidden_states, **_: hidden_states,
        )

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """The raw logits of tokens `rows`, [rows, padded vocabulary] FP32, for sampling."""
        own = linear_forward(self._select(hidden, rows), self.head_weight, torch.float32)
        return gather_columns(own, self.pg_collection.tp)

    def logprobs(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """The log-probs of `targets` after tokens `rows`, and the entropies there: [rows] FP32."""
        return head_logprobs(
            self._select(hidden, rows),
            self.head_weight,
            targets,
            self.architecture.logit_scale(temperature),
            self.architecture.vocab_size,
            self.pg_collection.tp,
        )

    @property
    def head_weight(self) -> Tensor:
        if self.share_embeddings_and_output_weights:
            return self.shared_embedding_or_output_weight()
        return self.output_layer.weight

    def named_weights(self) -> Iterator[tuple[str, nn.Module]]:
        """Each module that holds a `weight`, by that weight's name in the parameter table."""
        for name, module in self.named_modules():
            if isinstance(getattr(module, "weight", None), nn.Parameter):
                if self.architecture.tie_embeddings and name == "output_layer":
                    name = "embedding.word_embeddings"
                name = re.sub(r"\d+", lambda index: str(int(index[0]) + self.first_layer), name)
                yield f"{name}.weight", module

    @property
    def moe_blocks(self) -> dict[int, RoutedExperts]:
        """The local MLPs that follow the recipe, by their layer's index in the whole model."""
        blocks = enumerate((layer.mlp for layer in self.decoder.layers), self.first_layer)
        return {index: block for index, block in blocks if isinstance(block, RoutedExperts)}

    def requantize(self) -> None:
        """Make the packed experts follow their parameters. Frozen ones cannot have moved."""
        for module in self.modules():
            if isinstance(module, ExpertProjection) and module.weight.requires_grad:
                module.requantize()

    def _select(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return gather_tokens(hidden.squeeze(1), self.pg_collection.tp).index_select(0, rows)
