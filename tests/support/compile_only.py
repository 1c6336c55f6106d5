"""Compile every kernel without a GPU: `python -m tests.support.compile_only SM SHARED_BYTES`.

The launchers run on CPU tensors at Qwen3-30B-A3B's shape, and each launch only compiles. The script
prints one line of JSON for each kernel.
"""

import json
import re
import sys
from itertools import pairwise, product
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from megatron_fp4_kernels.attention import (
    JOB_HEADER,
    CacheWrite,
    PagedCache,
    Sequences,
    decode_tiling,
    packed_attention,
    paged_attention,
)
from megatron_fp4_kernels.attention import launch as attention_launch
from megatron_fp4_kernels.decoding.guesses import Guesses, Scores, choose_drafts, score_guesses
from megatron_fp4_kernels.decoding.steps import DecodeState, finish_step, start_step
from megatron_fp4_kernels.formats.fp8 import to_fp8
from megatron_fp4_kernels.formats.quantize import dequantize, quantize
from megatron_fp4_kernels.gemm import grouped as expert_gemms
from megatron_fp4_kernels.gemm import linear as dense_gemms
from megatron_fp4_kernels.gemm.grouped import (
    empty_weights,
    grouped_gemm,
    input_gradient,
    weight_gradient,
)
from megatron_fp4_kernels.gemm.linear import LinearBackward, linear
from megatron_fp4_kernels.gemm.low_rank import expert_factor_gradients, merge_factors
from megatron_fp4_kernels.moe.combine import Uncombined, combine, copy_to_rows
from megatron_fp4_kernels.moe.exact_messages import pack_routed, plan_routes
from megatron_fp4_kernels.moe.grouping import group_by_expert
from megatron_fp4_kernels.moe.messages import unpack_tokens
from megatron_fp4_kernels.moe.padded_messages import pack_tokens
from megatron_fp4_kernels.moe.routing import SigmoidRouting, route, route_and_group
from megatron_fp4_kernels.moe.swiglu import swiglu_backward, swiglu_quantized
from megatron_fp4_kernels.rowwise.add_norm import add_and_norm
from megatron_fp4_kernels.rowwise.bias import add_bias
from megatron_fp4_kernels.rowwise.residual import add_residual
from megatron_fp4_kernels.rowwise.rms_norm import rms_norm
from megatron_fp4_kernels.rowwise.rope import rope
from megatron_fp4_kernels.rowwise.shared_gate import add_gated
from megatron_fp4_kernels.runtime import tiles
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, choose_path
from megatron_fp4_kernels.vocabulary import divergence
from megatron_fp4_kernels.vocabulary.logprobs import logit_gradient, token_logprobs
from megatron_fp4_kernels.vocabulary.ngrams import add_ngrams, guess_tokens
from megatron_fp4_kernels.vocabulary.sampling import sample

CPU = torch.device("cpu")
# These read their weights and tables before the PDL wait.
READ_BEFORE_WAITING = ("_dense_gemm", "_add_and_norm", "_rope_forward")


def only_compile(architecture):
    """Make launches only compile, for `architecture`. Return a dict that collects the kernels."""
    kernels, run = {}, JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )

    def compile_kernel(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = (
            f"{self.module.removeprefix('megatron_fp4_kernels.')}.{self.__name__}",
            kernel,
        )

    JITFunction.run = compile_kernel
    for module in (attention_launch, expert_gemms, dense_gemms):
        module.is_hopper = lambda device: architecture == 90
    choose_path(KernelPath.BF16_CORES if architecture < 100 else KernelPath.FP4_CORES)
    return kernels


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def run_experts(tokens):
    x, ids = zeros(tokens, 2048), zeros(tokens, 8, dtype=torch.int32)
    weights = empty_weights((2, 1536, 2048), CPU, fp4_activations=True)
    weights.quantize_from(zeros(*weights.shape))
    weights_only = empty_weights(weights.shape, CPU, fp4_activations=False)
    for tile_rows in (*tiles.STREAMED_ROWS, tiles.TILED_ROWS * 2):
        grouping = group_by_expert(ids, 2, expected_rows=tile_rows)
        gate_up = grouped_gemm(quantize(x), weights, grouping, gather=True)
        grouped_gemm(x, weights_only, grouping, gather=True)
    grouped_gemm(x, weights_only, group_by_expert(ids[:1], 2), gather=True)
    for mean_rows in (8, 200):
        small = group_by_expert(ids[:4], 2, expected_rows=2 * mean_rows)
        grouped_gemm(x, zeros(*weights.shape), small, gather=True)
    hidden, route_weights = swiglu_quantized(gate_up), zeros(tokens, 8, dtype=torch.float32)
    swiglu_quantized(gate_up[:8])
    swiglu_backward(dequantize(hidden), gate_up, hidden, route_weights, grouping, fp8=True)
    input_gradient(to_fp8(gate_up), weights_only, grouping)
    combine(input_gradient(gate_up, weights, grouping), grouping.positions, route_weights)
    for gather_x in (False, True):
        total = zeros(*weights.shape, dtype=torch.float32)
        weight_gradient(total, gate_up, x, grouping, gather_x=gather_x)
        weight_gradient(total, to_fp8(gate_up), to_fp8(x), grouping, gather_x=gather_x)
    factors = zeros(16, 2048), zeros(2, 1536, 16)
    merge_factors(zeros(*weights.shape), *factors, 2.0)
    expert_factor_gradients(x, gate_up, *factors, grouping)


def run_attention(tokens):
    qkv = zeros(tokens, 4, 10, 128).requires_grad_()
    gain = zeros(128)
    index = zeros(tokens, dtype=torch.int64)
    rotation = (index, zeros(64, 128, dtype=torch.float32), gain, gain, 1e-6)
    rotated = rope(qkv, *rotation)
    sequences = Sequences.whole([tokens], CPU)
    packed_attention(rotated, sequences, 0.1).sum().backward()
    for dtype, scales in ((torch.bfloat16, None), (torch.float8_e4m3fn, zeros(1))):
        keys = zeros(1, 4, tiles.KEY_BLOCK, 128, dtype=dtype)
        cache = PagedCache(keys, keys, index[:3], index.int()[None], scales)
        rope(qkv, *rotation, CacheWrite(cache, index, index), fp8=cache.is_fp8)
        paged_attention(qkv, sequences, 0.1, cache)
        tiling = decode_tiling(CPU, 4, 8, 128, cache.is_fp8)
        jobs = zeros(2, JOB_HEADER + tiling.job_tokens, dtype=torch.int32)
        step = Sequences(sequences.cu_seqlens, None, sequences.kv_lengths, jobs)
        paged_attention(qkv, step, 0.1, cache)


def run_exchange(tokens):
    ids = zeros(tokens, 8, dtype=torch.int32)
    for x in (zeros(tokens, 2048), quantize(zeros(tokens, 2048))):
        message, _ = pack_tokens(x, ids, 16, tokens, ids[0])
        routes = plan_routes(ids, 16, 8)
        pack_routed(x, ids, 16, routes)
        targets = unpack_tokens(message, x, 8, range(16), routes.counts).targets
    copy_to_rows(zeros(tokens, 2048), ids, tokens)
    weights = empty_weights((2, 2048, 768), CPU, fp4_activations=True)
    for mean_rows in (8, 16, 200):
        grouping = group_by_expert(ids, 2, tokens, 2 * mean_rows, targets)
        grouped_gemm(
            quantize(zeros(tokens, 768)), weights, grouping, scatter=True, follows_gemm=True
        )


def run_decode_step(rows):
    ids, logprobs = zeros(rows, 4, dtype=torch.int64), zeros(rows, 4, dtype=torch.float32)
    state = DecodeState(*[ids] * 5, zeros(rows, rows, dtype=torch.int32), ids, logprobs, ids)
    start_step(state, ids, rows % 4 + 1, 64, rows, rows)
    finish_step(state, ids, ids[:, rows % 4 :].clone(), logprobs, ids.bool(), ids.int())
    guesses, scores = Guesses(ids, ids), Scores(logprobs, ids)
    choose_drafts(guesses, logprobs, ids)
    score_guesses(guesses, scores, ids.int(), ids[:, rows % 4 :].clone(), ids.int(), ids)


def run_dense(tokens):
    x = zeros(tokens, 2048).requires_grad_()
    rms_norm(x, zeros(2048).requires_grad_(), 1e-6)[0].sum().backward()
    add_residual(x, x, 0.5)
    linear(
        x, zeros(2048, 2048).requires_grad_(), backward=LinearBackward(fp8=True)
    ).sum().backward()
    add_and_norm(x, x, 0.5, zeros(2048), 1e-6, quantized=True)
    routes = zeros(tokens, 8, dtype=torch.int32), zeros(tokens, 8, dtype=torch.float32)
    add_and_norm(x, Uncombined(x, *routes), 0.5, zeros(2048), 1e-6)
    for rows, columns in product(
        (tokens // 256, tokens // 32, tokens // 8, tokens), (128, 2048, 5120)
    ):
        logits = linear(x[:rows].detach(), zeros(columns, 2048), torch.float32)
    linear(x[: tokens // 32].detach(), zeros(12288, 2048), torch.float32)
    index, values = zeros(tokens, dtype=torch.int64), zeros(tokens, dtype=torch.float32)
    for padding in (None, index.bool()):
        route(logits[:, :128].contiguous(), 8, True, padding)
    route_and_group(logits[: 3 + tokens % 2, :128].contiguous(), 8, True, index.bool())
    add_ngrams(index, *np.ones((2, 3), np.int64), np.ones((3, tokens), np.int64), tokens)
    guess_tokens(index, index, zeros(tokens, 4, dtype=torch.int64), tokens % 4 + 1)
    token_logprobs(logits, index, 1.0, 5000)
    logit_gradient(logits, index, values, logits.bfloat16(), 1.0, 5000)
    pair = divergence.LogitPair(logits, logits, 1.0, 1.0, 5000)
    divergences = divergence.fold_moments(divergence.chunk_moments(pair), 5000)
    divergence.divergence_gradient(pair, divergences, 0.5, logits.bfloat16())
    sample(logits, index, index, 1.0, 5000)
    sample(logits, index, index, 1.0, 5000, zeros(5000, dtype=torch.int64))


def run_other_families(tokens):
    """Launch the kernels and options that Qwen3-30B-A3B does not use."""
    x, gain = zeros(tokens, 2048).requires_grad_(), zeros(128)
    add_gated(x, x, add_bias(x, zeros(2048)), zeros(1, 2048)).sum().backward()
    qkv, table = zeros(tokens, 8, 14, 128).requires_grad_(), zeros(64, 64, dtype=torch.float32)
    rope(qkv, zeros(tokens, dtype=torch.int64), table, gain, gain, 1e-6).sum().backward()
    logits = zeros(tokens, 160, dtype=torch.float32)
    sigmoid = SigmoidRouting(logits[0], 4, 2, 2.5)
    route(logits.requires_grad_(), 8, True, None, sigmoid)[0].sum().backward()


def unguarded_mmas(ptx):
    """Count the tcgen05 MMAs that one warp may start while others are still at an earlier step.

    A block-wide barrier must separate an MMA from any earlier wait or access to its memory.
    """
    earlier = r"mbarrier\.try_wait|cp\.async\.wait|tcgen05\.(?:ld|st)|st\.shared|stmatrix"
    steps = re.findall(rf"tcgen05\.mma|bar\.sync|{earlier}", ptx)
    return sum(
        step == "tcgen05.mma" and before not in ("tcgen05.mma", "bar.sync")
        for before, step in pairwise(steps)
    )


def describe(name, kernel):
    ptx = kernel.asm["ptx"]
    instructions = re.findall(r"(?:tcgen05\.mma|wgmma\.mma|mma\.sync|cvt\S*e2m1)\S*", ptx)
    widths = re.findall(r"xbf16, #ttg.dot_op<[^>]*kWidth = (\d+)", kernel.asm["ttgir"])
    # Decode attention may read its job tables before the PDL wait, but not its keys and values.
    tile_access = r"st\.global|cp\.async\S*\.global|ld\.global\S*\.v[48]"
    access = tile_access if name.endswith("_segments") else r"\S+\.global"
    *_, last_constant = None, *kernel.src.constants.values()
    follows_gemm = name.endswith("_few_rows_gemm") and last_constant
    if follows_gemm or name.endswith(READ_BEFORE_WAITING):
        access = r"st\.global"
    first_access = re.search(rf"griddepcontrol.wait|{access}", ptx)[0]
    return {
        "name": name,
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(instructions)),
        "k_widths": sorted(set(widths)),
        "races": kernel.metadata.launch_pdl and first_access != "griddepcontrol.wait",
        "unguarded_mmas": unguarded_mmas(ptx),
    }


if __name__ == "__main__":
    tiles.shared_memory = lambda device: int(sys.argv[2])
    compiled = only_compile(int(sys.argv[1]))
    for tokens in (2048, 1391):
        known = set(compiled)
        run_experts(tokens // 4)
        run_attention(tokens // 32)
        run_exchange(tokens // 32)
        run_decode_step(tokens // 32)
        run_dense(tokens)
        run_other_families(tokens // 32)
    for key, (name, kernel) in compiled.items():
        print(json.dumps(describe(name, kernel) | {"recompiled": key not in known}))
