"""The learner's baseline: the same model in tuned PyTorch BF16, with none of this project's code.

Layers and loss are compiled, attention is cuDNN's, the experts use `torch._grouped_mm` with no
atomics, gradients accumulate in FP32 and Adam is fused. It is not batch-invariant.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_fp4.compat.torch_names import foreach_copy_, grouped_mm
from megatron_fp4.config.schema import Config
from megatron_fp4.families.architecture import Architecture


def _matrix(*shape: int, std: float = 0.02) -> nn.Parameter:
    return nn.Parameter((std * torch.randn(shape, device="cuda")).bfloat16())


def _norm(width: int) -> nn.RMSNorm:
    return nn.RMSNorm(width, 1e-6, device="cuda", dtype=torch.bfloat16)


def _permute(x: Tensor, index: Tensor) -> Tensor:
    """Gather rows by a flat `index`. For one of [tokens, top_k], also sum over top-k."""
    return x[index] if index.ndim == 1 else x[index].sum(1)


class _Permute(torch.autograd.Function):
    """Permute tokens to expert rows, or unpermute. Each is the other's backward: no scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, transposed: Tensor) -> Tensor:
        ctx.save_for_backward(transposed)
        return _permute(x, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _permute(grad, *ctx.saved_tensors), None, None


class _Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        hidden, width, self.architecture = (
            architecture.hidden_size,
            architecture.expert_width,
            architecture,
        )
        self.attention_norm, self.moe_norm = _norm(hidden), _norm(hidden)
        self.q_norm, self.k_norm = _norm(architecture.head_dim), _norm(architecture.head_dim)
        self.qkv = _matrix(architecture.attention.qkv_rows, hidden)
        self.projection = _matrix(hidden, architecture.heads * architecture.head_dim)
        self.router = _matrix(architecture.experts, hidden)
        self.gate_up = _matrix(architecture.experts, 2 * width, hidden)
        self.down = _matrix(architecture.experts, hidden, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self._attention(self.attention_norm(x), cos, sin)
        return x + self._experts(self.moe_norm(x).flatten(0, 1)).view_as(x)

    def _attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return (heads * cos + torch.cat((-high, low), -1) * sin).transpose(1, 2)

        architecture = self.architecture
        heads = F.linear(x, self.qkv).unflatten(-1, (-1, architecture.head_dim))
        q, k, v = heads.split((architecture.heads, architecture.kv_heads, architecture.kv_heads), 2)
        q, k, v = rotated(self.q_norm(q)), rotated(self.k_norm(k)), v.transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.linear(mixed.transpose(1, 2).flatten(2), self.projection)

    def _experts(self, x: Tensor) -> Tensor:
        logits, chosen = F.linear(x, self.router).float().topk(self.architecture.top_k)
        experts, slots = chosen.flatten().sort(stable=True)
        expert_ids = torch.arange(self.architecture.experts, device="cuda")
        ends = torch.searchsorted(experts, expert_ids, right=True).int()
        if not torch.compiler.is_compiling():
            self.touched = len(chosen.unique())
        positions = torch.empty_like(slots).scatter_(
            0, slots, torch.arange(len(slots), device="cuda")
        )
        tokens, positions = slots // self.architecture.top_k, positions.view_as(chosen)
        rows = _Permute.apply(x, tokens, positions)
        gate, up = grouped_mm(rows, self.gate_up.mT, ends).chunk(2, -1)
        hidden = (F.silu(gate) * up * logits.softmax(-1).flatten()[slots, None]).bfloat16()
        return _Permute.apply(grouped_mm(hidden, self.down.mT, ends), positions, tokens)


@torch.compile(dynamic=False)
def _loss(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(F.rms_norm(x, x.shape[-1:]), head).float()
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _master_copy(parameter: Tensor) -> Tensor:
    master = parameter.detach().float()
    master.grad = total = torch.zeros_like(master)

    def accumulate(parameter: Tensor) -> None:
        total.add_(parameter.grad)  # type: ignore[arg-type]
        parameter.grad = None

    parameter.register_post_accumulate_grad_hook(accumulate)
    return master


class PyTorchBaseline:
    """A callable that runs one update on a given number of tokens, in sequences of `length`.

    It takes the micro-batch size from `config`, and also the embedding's scale, which spreads
    tokens over the experts as in our learner.
    """

    def __init__(self, architecture: Architecture, config: Config, length: int) -> None:
        self.batch = (max(config.learner.micro_batch_tokens // length, 1), length)
        self.blocks = [_Block(architecture) for _ in range(architecture.layers)]
        for block in self.blocks:
            block.compile(dynamic=False)
        table = (architecture.vocab_size, architecture.hidden_size)
        self.embedding, self.head = _matrix(*table, std=config.model.embedding_std), _matrix(*table)
        inner = (parameter for block in self.blocks for parameter in block.parameters())
        self.parameters: list[Tensor] = [self.embedding, self.head, *inner]
        self.masters = [_master_copy(parameter) for parameter in self.parameters]
        self.adam = torch.optim.AdamW(self.masters, 1e-6, fused=True)
        exponents = torch.arange(0, architecture.head_dim, 2, device="cuda") / architecture.head_dim
        frequencies = architecture.attention.rope.base**-exponents
        angles = torch.outer(torch.arange(length, device="cuda"), frequencies)
        self.rotation = [f(angles).repeat(1, 2)[:, None].bfloat16() for f in (torch.cos, torch.sin)]

    def __call__(self, tokens: int) -> None:
        for _ in range(tokens // math.prod(self.batch)):
            ids = self._random_ids()
            x = F.embedding(ids, self.embedding)
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                for block in self.blocks:
                    x = block(x, *self.rotation)
            _loss(x, self.head, ids.roll(-1, 1)).backward()
        nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.adam.step()
        self.adam.zero_grad(set_to_none=False)
        with torch.no_grad():
            foreach_copy_(self.parameters, self.masters)

    @torch.no_grad()
    def experts_touched(self) -> int:
        """Return the fewest experts that any layer uses for a micro-batch, run uncompiled."""
        x = F.embedding(self._random_ids(), self.embedding)
        for block in self.blocks:
            x = block.forward(x, *self.rotation)
        return min(block.touched for block in self.blocks)

    def _random_ids(self) -> Tensor:
        return torch.randint(len(self.embedding), self.batch, device="cuda")
