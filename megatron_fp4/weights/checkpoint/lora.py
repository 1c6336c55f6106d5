"""A LoRA checkpoint's lora.json: how its factors and its base make the model. It needs no torch."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from megatron_fp4.config.model import ModelConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.lora import adapters_for

LORA = "lora.json"


class LoraRecord(BaseModel, frozen=True):
    """Everything but tensors that a LoRA run's weights depend on.

    targets: the names of the weights that have an adapter.
    packed: those of them that the run began to train in NVFP4. If the base stores one as codes, its
        values are drawn from their cells, with `seed`.
    base: the base model, pinned: a folder by its absolute path, a run by one checkpoint.
    base_digest: a digest of the base's files.
    is_trained: whether the factors have had an update. Until then the model is exactly the base.
    """

    rank: int
    alpha: float
    targets: list[str]
    packed: list[str]
    seed: int
    base: ModelConfig = ModelConfig()
    base_digest: str | None = None
    is_trained: bool = False

    @classmethod
    def new(cls, architecture: Architecture, config: Config) -> Self | None:
        """Describe the adapters that `config` asks for, or return None if it asks for none."""
        if not (targets := list(adapters_for(architecture, config))):
            return None
        table = architecture.parameters
        return cls(
            rank=config.lora.rank,
            alpha=config.lora.alpha,
            targets=targets,
            packed=[n for n in targets if architecture.is_packed(table[n], config.precision)],
            seed=config.run.seed,
        )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        path = checkpoint / LORA
        return cls.model_validate(json.loads(path.read_bytes())) if path.exists() else None

    def write(self, checkpoint: Path) -> None:
        (checkpoint / LORA).write_text(json.dumps(self.model_dump(), indent=2) + "\n")
