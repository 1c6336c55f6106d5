from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_fp4_kernels.attention import (
    PagedCache,
    Sequences,
    append_to_cache,
    decode_tiling,
    launch,
    packed_attention,
    paged_attention,
    plan_jobs,
)
from megatron_fp4_kernels.formats.fp8_kv import round_keys_and_values
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from megatron_fp4_kernels.runtime.sizes import KEY_SEGMENT
from tests.support.numbers import (
    BF16_ROUNDING,
    DEVICE,
    GPU,
    assert_gradients_match,
    float64_leaf,
    randn,
    relative_error,
)

LENGTHS = [1, 150, 64, 37] + [1100] * GPU
HEADS = [(2, 3, 16), (1, 1, 32)] + [(4, 8, 128), (8, 2, 64)] * GPU
PAGE = 128


def sdpa_attention(qkv, scale):
    outputs = []
    for part in qkv.split(LENGTHS):
        q, k, v = part.permute(1, 2, 0, 3).split((part.shape[2] - 2, 1, 1), 1)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        outputs.append(out.permute(2, 0, 1, 3))
    return torch.cat(outputs)


def poisoned_cache(kv_heads, head_dim, fp8=False):
    """Return a cache with shuffled pages, full of NaN, so that reading an unused slot shows."""
    max_pages = -(-max(LENGTHS) // PAGE)
    shape = (2, len(LENGTHS) * max_pages, kv_heads, PAGE, head_dim)
    keys, values = torch.full(shape, torch.nan).to(
        DEVICE, torch.float8_e4m3fn if fp8 else torch.bfloat16
    )
    scales = torch.full((len(keys), kv_heads, 2, PAGE), torch.nan, device=DEVICE)
    pages = torch.randperm(len(keys), dtype=torch.int32).view(-1, max_pages).to(DEVICE)
    addresses = torch.tensor([part.data_ptr() for part in (keys, values, scales)], device=DEVICE)
    return PagedCache(keys, values, addresses, pages, scales if fp8 else None)


def decode_step(qkv, cache, kv_lengths):
    """Return the `Sequences` of a decode step over `qkv`, with equally many tokens in each."""
    query_length = len(qkv) // len(kv_lengths)
    pages = cache.pages.cpu().numpy()
    tiling = decode_tiling(DEVICE, 1, qkv.shape[2] - 2, qkv.shape[3], cache.is_fp8)
    tiling = tiling._replace(programs=1)
    jobs = torch.from_numpy(plan_jobs(pages, np.array(kv_lengths), query_length, PAGE, tiling))
    cu_seqlens = Sequences.whole([query_length] * len(kv_lengths), DEVICE).cu_seqlens
    return Sequences(cu_seqlens, None, torch.tensor(kv_lengths).int().to(DEVICE), jobs.to(DEVICE))


def run_chunk(qkv, cache, begins, ends, scale, decode=False):
    """Cache positions `begins` to `ends` of each sequence; return their output and indices."""
    ranges = [torch.arange(begin, end) for begin, end in zip(begins, ends, strict=True)]
    lengths = [len(positions) for positions in ranges]
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(DEVICE)
    position = torch.cat(ranges).to(DEVICE)
    tokens = Sequences.whole(LENGTHS, DEVICE).cu_seqlens[sequence] + position
    append_to_cache(qkv[tokens], cache, cache.pages[sequence, position // PAGE], position % PAGE)
    if not decode:
        kv_lengths = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
        sequences = Sequences(Sequences.whole(lengths, DEVICE).cu_seqlens, lengths, kv_lengths)
        return paged_attention(qkv[tokens], sequences, scale, cache), tokens
    step = torch.full_like(qkv[: len(ends)], torch.nan).index_copy(0, sequence, qkv[tokens])
    return paged_attention(step, decode_step(step, cache, ends), scale, cache)[sequence], tokens


@pytest.mark.parametrize(("kv_heads", "q_heads_per_kv", "head_dim"), HEADS)
def test_output_and_gradients_match_float64_sdpa(path, kv_heads, q_heads_per_kv, head_dim):
    qkv = randn(sum(LENGTHS), kv_heads, q_heads_per_kv + 2, head_dim).requires_grad_()
    leaf, scale = float64_leaf(qkv), head_dim**-0.5
    out = packed_attention(qkv, Sequences.whole(LENGTHS, DEVICE), scale)
    expected = sdpa_attention(leaf, scale)
    assert relative_error(out, expected) < BF16_ROUNDING
    assert_gradients_match(out, [qkv], expected, [leaf])


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("kv_heads", "q_heads_per_kv", "head_dim"), HEADS)
def test_chunked_prefill_and_decode_equal_packed_attention(
    path, kv_heads, q_heads_per_kv, head_dim, fp8
):
    qkv, scale = randn(sum(LENGTHS), kv_heads, q_heads_per_kv + 2, head_dim), head_dim**-0.5
    if fp8:
        qkv = round_keys_and_values(qkv * 2.0 ** torch.randint(-3, 3, (*qkv.shape[:3], 1)).to(qkv))
    packed = packed_attention(qkv, Sequences.whole(LENGTHS, DEVICE), scale)
    cache = poisoned_cache(kv_heads, head_dim, fp8)
    steps = 30 if GPU else 2
    cuts = [[0] * len(LENGTHS), [length // 7 for length in LENGTHS]]
    cuts += [[max(length - left, 0) for length in LENGTHS] for left in range(steps, -1, -1)]
    for index, (begins, ends) in enumerate(pairwise(cuts)):
        out, tokens = run_chunk(qkv, cache, begins, ends, scale, decode=index >= 2)
        assert torch.equal(out, packed[tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_portable_decode_equals_packed_attention_on_hopper_too(monkeypatch, fp8):
    monkeypatch.setattr(launch, "is_hopper", lambda device: False)
    test_chunked_prefill_and_decode_equal_packed_attention(None, 4, 8, 128, fp8)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_prefill_and_decode_equal_packed_attention_at_head_dim_256(fp8):
    test_chunked_prefill_and_decode_equal_packed_attention(None, 2, 8, 256, fp8)


@pytest.mark.parametrize("lengths", [[1], None], ids=["prefill", "decode"])
def test_padding_rows_are_zero_even_in_uninitialised_memory(monkeypatch, path, lengths):
    qkv, cache = randn(3, 1, 3, 16), poisoned_cache(1, 16)
    append_to_cache(qkv[:1], cache, cache.pages[0, :1], cache.pages.new_zeros(1))
    one = Sequences.whole([1], DEVICE)
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(1))
    out = paged_attention(qkv, one if lengths else decode_step(qkv, cache, [1, 0, 0]), 0.25, cache)
    assert torch.equal(out[0, 0, 0], qkv[0, 0, -1])
    assert not out[1:].any()


def test_decode_with_drafts_and_a_shared_prompt_equals_packed_attention_across_segments(path):
    """Three responses to one prompt of a whole segment, with four tokens each in one step."""
    query_length, (kv_heads, q_heads_per_kv, head_dim) = 4, (4, 8, 128) if GPU else (1, 1, 16)
    lengths = [KEY_SEGMENT + 4, 2 * KEY_SEGMENT + 2, KEY_SEGMENT + 70]
    prompt = randn(KEY_SEGMENT, kv_heads, q_heads_per_kv + 2, head_dim)
    texts = [torch.cat((prompt, randn(n - KEY_SEGMENT, *prompt.shape[1:]))) for n in lengths]
    whole = Sequences.whole(lengths, DEVICE)
    packed = packed_attention(torch.cat(texts), whole, 0.2).split(lengths)
    with using_path(KernelPath.REFERENCE):
        expected = packed_attention(texts[1], Sequences.whole(lengths[1:2], DEVICE), 0.2)
    assert relative_error(packed[1], expected) < BF16_ROUNDING

    keys, values = prompt.new_full((2, 27, kv_heads, PAGE, head_dim), torch.nan)
    pages = torch.arange(27, dtype=torch.int32, device=DEVICE).view(3, 9)
    pages[:, : KEY_SEGMENT // PAGE] = pages[0, : KEY_SEGMENT // PAGE].clone()
    addresses = torch.tensor([keys.data_ptr(), values.data_ptr(), 0], device=DEVICE)
    cache = PagedCache(keys, values, addresses, pages)
    for text, text_pages in zip(texts, pages, strict=True):
        position = torch.arange(len(text), device=DEVICE)
        with using_path(KernelPath.REFERENCE):
            append_to_cache(text, cache, text_pages[position // PAGE], position % PAGE)
    qkv = torch.cat([text[-query_length:] for text in texts])
    step = decode_step(qkv, cache, lengths)
    assert torch.equal(
        paged_attention(qkv, step, 0.2, cache), torch.cat([p[-query_length:] for p in packed])
    )
    # Tokens that share the prompt share its jobs, up to 64 rows in each.
    assert (step.jobs[1:, 0] == 0).sum() == -(-len(qkv) * q_heads_per_kv // 64)


@pytest.mark.gpu
@pytest.mark.parametrize("query_length", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("q_heads_per_kv", [1, 8, 12, 32, 40])
def test_fp8_decode_equals_packed_attention_at_every_tile_height(q_heads_per_kv, query_length):
    """Rows of very different scales, in a cache whose unwritten codes and scales are NaN."""
    qkv = randn(sum(LENGTHS), 2, q_heads_per_kv + 2, 128)
    qkv = round_keys_and_values(qkv * 2.0 ** torch.randint(-9, 3, qkv.shape).to(qkv))
    packed = packed_attention(qkv, Sequences.whole(LENGTHS, DEVICE), 0.2)
    cache = poisoned_cache(2, 128, fp8=True)
    run_chunk(qkv, cache, [0] * len(LENGTHS), LENGTHS, 0.2)
    starts = np.cumsum([0, *LENGTHS])
    # The first sequence is padding, and the last one's tokens straddle a segment's edge.
    kv_lengths = [0, 150, 64, 37, 2 * KEY_SEGMENT + 2]
    ends = (starts[:-1] + kv_lengths)[:, None]
    tokens = torch.from_numpy(ends + np.arange(-query_length, 0)).flatten().to(DEVICE)
    out = paged_attention(qkv[tokens], decode_step(qkv[tokens], cache, kv_lengths), 0.2, cache)
    assert torch.equal(out[query_length:], packed[tokens[query_length:]])
    assert not out[:query_length].any()


@pytest.mark.parametrize(("kv_heads", "q_heads_per_kv", "head_dim"), HEADS[:: 2 - GPU])
def test_shared_prefix_gives_the_output_and_gradient_of_copied_prefixes(
    path, kv_heads, q_heads_per_kv, head_dim
):
    lengths = [5, 640 if GPU else 128, 70, 1, 450 if GPU else 9, 128, 3, 2]
    prefixes = [-1, -1, 1, 1, 1, -1, 5, -1]
    qkv = randn(sum(lengths), kv_heads, q_heads_per_kv + 2, head_dim).requires_grad_()
    out = packed_attention(qkv, Sequences.whole(lengths, DEVICE, prefixes), 0.2)

    def with_prefixes_copied(qkv):
        parts = [*qkv.split(lengths), qkv[:0]]
        texts = [torch.cat((parts[prefix], parts[index])) for index, prefix in enumerate(prefixes)]
        sizes = [len(text) for text in texts]
        outs = packed_attention(torch.cat(texts), Sequences.whole(sizes, DEVICE), 0.2).split(sizes)
        return torch.cat([out[-length:] for out, length in zip(outs, lengths, strict=True)])

    assert torch.equal(out, with_prefixes_copied(qkv))
    with using_path(KernelPath.REFERENCE):
        expected = with_prefixes_copied(leaf := float64_leaf(qkv))
    assert_gradients_match(out, [qkv], expected, [leaf])


def test_a_heads_output_does_not_depend_on_the_other_heads(path):
    qkv, sequences = randn(sum(LENGTHS), 2, 6, 32), Sequences.whole(LENGTHS, DEVICE)
    subset = packed_attention(qkv[:, 1:, 2:].contiguous(), sequences, 0.2)
    assert torch.equal(subset, packed_attention(qkv, sequences, 0.2)[:, 1:, 2:])


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[130, 64, 1, 257] * 20, [2500, 3]], ids=["many", "long"])
@pytest.mark.parametrize(("kv_heads", "q_heads_per_kv", "head_dim"), HEADS)
def test_hopper_kernels_are_deterministic_and_match_the_portable_kernels(
    monkeypatch, lengths, kv_heads, q_heads_per_kv, head_dim
):
    qkv = randn(sum(lengths), kv_heads, q_heads_per_kv + 2, head_dim)
    qkv[-lengths[-1] :] = torch.nan  # The NaNs must not leak into the previous sequence.
    grad, finite = randn(len(qkv), kv_heads, q_heads_per_kv, head_dim), slice(-lengths[-1])

    def run():
        out = packed_attention(qkv.requires_grad_(), Sequences.whole(lengths, DEVICE), 0.1)
        return out[finite], torch.autograd.grad(out, qkv, grad)[0][finite]

    out, qkv_grad = run()
    assert all(map(torch.equal, run(), (out, qkv_grad)))
    monkeypatch.setattr(launch, "is_hopper", lambda device: False)
    portable_out, portable_grad = run()
    assert torch.equal(out, portable_out)
    assert relative_error(qkv_grad, portable_grad.double()) < BF16_ROUNDING
