"""`compile_only` for the kernels that only Qwen3.5 launches, at Qwen3.5-35B-A3B's shape."""

import json
import sys

import torch

from megatron_fp4_kernels.attention import PagedCache, Sequences, packed_attention, paged_attention
from megatron_fp4_kernels.delta_net import (
    Placement,
    StateCache,
    delta_gates,
    delta_rule,
    short_convolution,
)
from megatron_fp4_kernels.gemm.linear import linear
from megatron_fp4_kernels.rowwise.output_gate import gate_heads
from megatron_fp4_kernels.rowwise.rms_norm import rms_norm
from megatron_fp4_kernels.rowwise.rope import rope
from megatron_fp4_kernels.runtime import tiles
from tests.support.compile_only import CPU, describe, only_compile, zeros


def run_delta_net(tokens, cache):
    whole = Sequences.whole([tokens], CPU)
    placement = Placement.of(whole.cu_seqlens, whole.kv_lengths, None, tokens, tokens)
    x = zeros(tokens, 16, 4, 128).requires_grad_()
    logits = linear(zeros(tokens, 2048), zeros(64, 2048), torch.float32).view(tokens, 32, 2)
    gates = delta_gates(logits, zeros(32), zeros(32))
    qkv = short_convolution(x, zeros(8192, 1, 4), placement, cache)
    heads = delta_rule(qkv, gates, placement, cache)
    out = gate_heads(heads, heads, zeros(128), 1e-6)
    if cache:
        cache.keep(placement, x, qkv, gates)
    else:
        out.sum().backward()


def run_fp32_weights(tokens):
    logits = zeros(tokens, 32, 2, dtype=torch.float32)
    for bias_dtype in (torch.bfloat16, torch.float32):
        delta_gates(logits, zeros(32, dtype=torch.float32), zeros(32, dtype=bias_dtype))
    heads = zeros(tokens, 32, 128).requires_grad_()
    gate_heads(heads, heads, zeros(128, dtype=torch.float32), 1e-6).sum().backward()


def run_wide_attention(tokens):
    x, index = zeros(tokens, 2048).requires_grad_(), zeros(tokens, dtype=torch.int64)
    rms_norm(x, zeros(2048), 1e-6, zero_centered=True)[0].sum().backward()
    qkv, gain = zeros(tokens, 2, 10, 256).requires_grad_(), zeros(256)
    rotated = rope(
        qkv, index, zeros(64, 64, dtype=torch.float32), gain, gain, 1e-6, zero_centered=True
    )
    sequences = Sequences.whole([tokens], CPU)
    heads = packed_attention(rotated, sequences, 0.1)
    gate_heads(heads, heads, None, 0.0).sum().backward()
    step = Sequences(sequences.cu_seqlens, None, sequences.kv_lengths, zeros(2, 11).int())
    for dtype, scales in ((torch.bfloat16, None), (torch.float8_e4m3fn, zeros(1))):
        keys = zeros(1, 2, tiles.KEY_BLOCK, 256, dtype=dtype)
        cache = PagedCache(keys, keys, index[:3], index.int()[None], scales)
        for kind in (sequences, step):
            paged_attention(qkv, kind, 0.1, cache)


if __name__ == "__main__":
    tiles.shared_memory = lambda device: int(sys.argv[2])
    compiled = only_compile(int(sys.argv[1]))
    states = StateCache.allocate(zeros(4, dtype=torch.int64), 1, (16, 4, 128), 4, 3)
    run_delta_net(64, None)
    run_delta_net(64, states)
    run_fp32_weights(64)
    run_wide_attention(64)
    known = set(compiled)
    run_delta_net(43, states)
    run_fp32_weights(43)
    for key, (name, kernel) in compiled.items():
        # A kernel that needs more columns of tensor memory is compiled to a trap.
        assert kernel.metadata.tmem_size <= 512, (name, kernel.metadata.tmem_size)
        print(json.dumps(describe(name, kernel) | {"recompiled": key not in known}))
