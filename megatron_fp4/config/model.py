"""The `model`, `precision` and `parallel` sections."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from megatron_fp4.config.recipes import RECIPES, Recipe, RecipeName
from megatron_fp4.config.section import Count, CountOrZero, Positive, Section
from megatron_fp4.redaction import redact


class ModelConfig(Section):
    path: str | None = None
    """A hub name, a Hugging Face folder or a `run.dir`. Without it the model is random."""
    tokenizer: str | None = None
    """`bytes`, `digits`, a hub name or a folder. Default: the model's own, or `bytes`."""
    hf_overrides: dict[str, Any] = {}
    """Keys that replace those of the model's `config.json`, such as `rope_scaling`."""
    family: str | None = None
    """The [family](families.md) of a random model, by its config name. Default: Qwen3-MoE."""
    layers: Count = 2
    """Layers of a random model."""
    hidden_size: Count = 128
    """Hidden size of a random model."""
    heads: Count = 4
    """Query heads of a random model."""
    kv_heads: Count = 2
    """Key and value heads of a random model."""
    head_dim: Count = 32
    """Head size of a random model."""
    experts: Count = 8
    """Experts in each layer of a random model."""
    top_k: Count = 2
    """Experts that a random model routes each token to."""
    expert_width: Count = 64
    """Intermediate size of a random model's experts, or of its MLP if it is dense."""
    vocab_size: Count | None = None
    """Vocabulary size of a random model. Default: the tokenizer's."""
    tie_embeddings: bool = False
    """Tie a random model's LM head to its embedding."""
    init_std: Positive = 0.02
    """Standard deviation of a random model's weight matrices."""
    embedding_std: Positive = 1.0
    """Standard deviation of a random model's untied embedding. A small one collapses routing."""

    @field_validator("hf_overrides")
    @classmethod
    def _drop_secrets(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        """No model reads a secret, and these keys are written to every config.json."""
        return {
            key: value for key, value in overrides.items() if redact({key: value}) == {key: value}
        }


class PrecisionConfig(Section):
    recipe: RecipeName = "nvfp4"
    """Precision of the experts or dense MLPs: `nvfp4`, `nvfp4-w4a16`, `bf16` or `naive-nvfp4`."""
    bf16_first_layers: CountOrZero = 0
    """Keep the experts of the first N layers in BF16."""
    bf16_last_layers: CountOrZero = 0
    """Keep the experts of the last N layers in BF16."""
    backward: Literal["dequantized", "original", "fp8"] = "dequantized"
    """The [backward's operands](numerics.md#backward): `dequantized`, `original` or `fp8`."""
    kv_cache: Literal["bf16", "fp8"] = "bf16"
    """The KV cache's dtype, `bf16` or `fp8`. The learner rounds keys and values the same way."""

    @model_validator(mode="after")
    def _check_fp8_backward(self) -> Self:
        if self.backward == "fp8" and not RECIPES[self.recipe].fp4_weights:
            raise ValueError(
                f"precision.backward=fp8 needs 4-bit weights, which {self.recipe} does not have"
            )
        return self

    @field_validator("recipe", mode="before")
    @classmethod
    def _refuse_benchmark_baselines(cls, name: Any) -> Any:
        if name in ("te-bf16", "te-nvfp4"):
            raise ValueError(
                "this baseline needs Transformer Engine and has no sampler, so it runs only in "
                f"`tools/bench.py learner --recipes {name}`"
            )
        return name

    @property
    def aligned(self) -> bool:
        """Whether the sampler's and the learner's log-probs must be equal bit for bit."""
        return RECIPES[self.recipe].aligned

    @property
    def bf16_recipe(self) -> Recipe:
        """The recipe of the layers that stay in BF16."""
        return Recipe(fp4_weights=False, fp4_activations=False, aligned=self.aligned)

    def layer_recipe(self, index: int, layers: int) -> Recipe:
        """Return the recipe of layer `index`, counted from 0, in a model of `layers` layers."""
        if self.bf16_first_layers <= index < layers - self.bf16_last_layers:
            return RECIPES[self.recipe]
        return self.bf16_recipe


class ParallelConfig(Section):
    tp: Count = 1
    """Tensor parallel size. Sequence parallelism is always on with it."""
    ep: Count = 1
    """Expert parallel size. EP reuses the TP and DP ranks, so it needs no more GPUs."""
    pp: Count = 1
    """Pipeline parallel size."""
