"""Random weights that are the same at every parallel layout."""

import torch
from torch import Tensor

from megatron_fp4.config.model import ModelConfig
from megatron_fp4.families.parameters import Kind, Parameter, Shape, Sharding
from megatron_fp4.parallel import world
from megatron_fp4.seeds import derive_seed


class RandomWeights:
    """Norm gains are one and biases zero. Every other matrix is drawn from its own seed."""

    def __init__(self, config: ModelConfig, seed: int) -> None:
        self.config = config
        self.seed = seed

    def read(self, parameter: Parameter, rows: slice) -> Tensor:
        dtype = getattr(torch, parameter.dtype)
        if parameter.kind is Kind.NORM:
            return torch.ones(parameter.shape, dtype=dtype)[rows]
        if parameter.kind in (Kind.BIAS, Kind.CENTERED_NORM):
            return torch.zeros(parameter.shape, dtype=dtype)[rows]
        if parameter.sharding is Sharding.EXPERT:
            experts = range(parameter.shape[0])[rows]
            return torch.stack([self._draw(parameter, parameter.shape[1:], e) for e in experts])
        return self._draw(parameter, parameter.shape)[rows]

    def _draw(self, parameter: Parameter, shape: Shape, expert: int = 0) -> Tensor:
        is_untied_embedding = parameter.kind is Kind.EMBEDDING and not self.config.tie_embeddings
        std = self.config.embedding_std if is_untied_embedding else self.config.init_std
        generator = torch.Generator(world.device())
        generator.manual_seed(derive_seed(self.seed, parameter.name, expert))
        values = torch.randn(shape, generator=generator, device=world.device()) * std
        return values.to(getattr(torch, parameter.dtype))
