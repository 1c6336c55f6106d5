"""The router's top-k: each token's experts and their weights."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.reductions import pairwise_sum
from ..runtime.sizes import cdiv, next_power_of_2
from .grouping import Grouping, empty_grouping, group_by_expert, sort_in_registers

# Keeps the weights finite if every chosen sigmoid underflows, as in transformers.
_SUM_EPS = tl.constexpr(1e-20)
# One program routes and sorts up to this many tokens. With more, two launches are faster.
_FEW_TOKENS = 4


class SigmoidRouting(NamedTuple):
    """DeepSeek-V3's routing, in which a weight is the sigmoid of its logit, times `scale`.

    Experts are chosen by their sigmoid plus `bias` [experts] FP32. They are divided into `groups`
    equal groups, and only the `top_groups` whose two best scores have the largest sum are eligible.
    """

    bias: Tensor
    groups: int
    top_groups: int
    scale: float


def route(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    padding: Tensor | None = None,
    sigmoid: SigmoidRouting | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose each token's top-k experts. The lower index wins a tie.

    logits: [tokens, experts] FP32.
    renormalize: divide the chosen weights by their sum.
    padding: [tokens] bool. Padding tokens get the id -1, and so go to no expert.
    sigmoid: use sigmoid routing instead of a softmax over all experts.

    Returns the weights [tokens, top_k] FP32 and the ids [tokens, top_k] int32, best first.
    Reduction order: a token's row is summed pairwise.
    """
    if not uses_reference(logits):
        return _Route.apply(logits, top_k, renormalize, padding, sigmoid)
    if sigmoid is None:
        weights, ids = _softmax_reference(logits, top_k, renormalize)
    else:
        weights, ids = _sigmoid_reference(logits, top_k, renormalize, sigmoid)
    return weights, ids if padding is None else ids.masked_fill(padding[:, None], -1)


def route_and_group(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    padding: Tensor | None = None,
    sigmoid: SigmoidRouting | None = None,
) -> tuple[Tensor, Tensor, Grouping]:
    """Return the results of `route`, and of `group_by_expert` on its ids. This has no backward.

    A few tokens take one launch, in which a single program routes and sorts them all.
    """
    tokens, experts = logits.shape
    if uses_reference(logits) or not 0 < tokens <= _FEW_TOKENS:
        weights, ids = route(logits, top_k, renormalize, padding, sigmoid)
        return weights, ids, group_by_expert(ids, experts)
    grouping = empty_grouping(tokens, top_k, experts, logits.device)
    return *_launch_top_k(logits, top_k, renormalize, padding, sigmoid, grouping), grouping


def _launch_top_k(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    padding: Tensor | None,
    sigmoid: SigmoidRouting | None,
    grouping: Grouping | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the weights and ids. With `grouping`, all tokens share one program, which fills it."""
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, top_k)
    ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    outputs = grouping.tensors() if grouping else ()
    max_tiles = 0 if grouping is None or grouping.tiles is None else len(grouping.tiles)
    tile = _FEW_TOKENS if grouping and tokens > 1 else 1
    _top_k[(cdiv(tokens, tile),)](
        logits, padding, weights, ids, outputs, tokens, max_tiles, *(sigmoid or (None, 1, 1, 1.0)),
        experts, next_power_of_2(experts), top_k, renormalize, next_power_of_2(top_k), tile,
        num_warps=tile, enable_fp_fusion=False, launch_pdl=True,
    )  # fmt: skip
    return weights, ids


def _top_indices(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _softmax_reference(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    ids, logits64 = _top_indices(logits, top_k), logits.double()
    weights = (
        logits64.gather(1, ids).softmax(-1) if renormalize else logits64.softmax(-1).gather(1, ids)
    )
    return weights.float(), ids.int()


def _sigmoid_reference(
    logits: Tensor, top_k: int, renormalize: bool, sigmoid: SigmoidRouting
) -> tuple[Tensor, Tensor]:
    probs = logits.double().sigmoid()
    scores = (probs.detach().float() + sigmoid.bias).unflatten(1, (sigmoid.groups, -1))
    kept = _top_indices(scores.topk(2).values.sum(-1), sigmoid.top_groups)
    is_kept = scores.new_zeros(scores.shape[:2], dtype=torch.bool).scatter_(1, kept, True)
    ids = _top_indices(scores.masked_fill(~is_kept[..., None], -torch.inf).flatten(1), top_k)
    weights = probs.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + _SUM_EPS.value)
    return (weights * sigmoid.scale).float(), ids.int()


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        top_k: int,
        renormalize: bool,
        padding: Tensor | None,
        sigmoid: SigmoidRouting | None,
    ) -> tuple[Tensor, Tensor]:
        weights, ids = _launch_top_k(logits, top_k, renormalize, padding, sigmoid)
        ctx.renormalize, ctx.sigmoid = renormalize, sigmoid
        ctx.save_for_backward(logits, weights, ids)
        ctx.mark_non_differentiable(ids)
        ctx.set_materialize_grads(False)
        return weights, ids

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        logits, weights, ids = ctx.saved_tensors
        logits_grad, (tokens, experts) = torch.empty_like(logits), logits.shape
        _top_k_backward[(tokens,)](
            grad.contiguous(), logits, weights, ids, logits_grad, ctx.sigmoid is not None,
            ctx.sigmoid.scale if ctx.sigmoid else 1.0, experts, next_power_of_2(experts),
            ids.shape[1], ctx.renormalize, num_warps=1,
        )  # fmt: skip
        return logits_grad, *[None] * 4


@triton.jit
def _sort_keys(values: tl.tensor) -> tl.tensor:
    """Map floats to int32 keys in the same order, so that even NaNs pick distinct experts."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _argmax(keys: tl.tensor, is_candidate: tl.tensor) -> tl.tensor:
    """Return the index of each row's first candidate with the largest key, as [rows, 1]."""
    best = tl.max(tl.where(is_candidate, keys, -0x80000000), 1, keep_dims=True)
    index = tl.arange(0, keys.shape[1])[None, :]
    return tl.min(tl.where(is_candidate & (keys == best), index, keys.shape[1]), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    scores: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Return which experts lie in the TOP_GROUPS groups whose two best scores sum highest."""
    expert, keys = tl.arange(0, scores.shape[1])[None, :], _sort_keys(scores)
    group, group_scores = expert // SIZE, tl.zeros_like(scores)
    for index in tl.static_range(GROUPS):
        first = expert == _argmax(keys, group == index)
        second = expert == _argmax(keys, (group == index) & ~first)
        total = tl.sum(tl.where(first | second, scores, 0.0), 1, keep_dims=True)
        group_scores = tl.where(group == index, total, group_scores)
    keys, is_kept = _sort_keys(group_scores), tl.zeros(scores.shape, tl.int1)
    for _ in tl.static_range(TOP_GROUPS):
        is_kept |= group == _argmax(keys, (group < GROUPS) & ~is_kept) // SIZE
    return is_kept


@quick_launch
@triton.jit(do_not_specialize=["tokens", "max_tiles"])
def _top_k(
    logits: tl.tensor, padding: tl.tensor, weights: tl.tensor, ids: tl.tensor, grouping: tl.tuple,
    tokens: tl.int32, max_tiles: tl.int32,
    bias: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SCALE: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    CHOICES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Route TOKENS tokens: with sigmoids if there is a `bias`, and otherwise with a softmax."""
    await_inputs()
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    valid, is_candidate = token < tokens, tl.broadcast_to(expert < EXPERTS, (TOKENS, PADDED))
    scores = tl.load(logits + token * EXPERTS + expert, valid & is_candidate, 0.0)
    scores = tl.where(is_candidate, scores, -float("inf"))
    is_routed = valid if padding is None else valid & ~tl.load(padding + token, valid, True)
    if bias is None:
        probs = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    else:
        probs = tl.sigmoid(scores)
        scores = probs + tl.load(bias + expert, expert < EXPERTS, 0.0)
        if TOP_GROUPS < GROUPS:
            is_candidate = _in_best_groups(scores, GROUPS, TOP_GROUPS, EXPERTS // GROUPS)

    keys, rank = _sort_keys(scores), tl.where(is_candidate, -1, TOP_K)
    choices = tl.arange(0, CHOICES)[None, :]
    picked = tl.full((TOKENS, CHOICES), -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        best = _argmax(keys, rank < 0)
        rank = tl.where(expert == best, choice, rank)
        picked = tl.where(is_routed & (choices == choice), best, picked)
    chosen = (rank >= 0) & (rank < TOP_K)
    if bias is None:
        probs /= pairwise_sum(tl.where(chosen, probs, 0.0) if RENORMALIZE else probs)
    elif RENORMALIZE:
        probs = probs / (pairwise_sum(tl.where(chosen, probs, 0.0)) + _SUM_EPS) * SCALE
    else:
        probs *= SCALE
    tl.store(weights + token * TOP_K + rank, probs, chosen & valid)
    tl.store(ids + token * TOP_K + choices, picked, valid & (choices < TOP_K))
    if len(grouping) > 0:
        sort_in_registers(grouping, picked, tokens, max_tiles, EXPERTS, PADDED, TOP_K)


@quick_launch
@triton.jit
def _top_k_backward(
    grad: tl.tensor, logits: tl.tensor, weights: tl.tensor, ids: tl.tensor, logits_grad: tl.tensor,
    SIGMOID: tl.constexpr, SCALE: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr,
    TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    weight, result = tl.zeros((PADDED,), tl.float32), tl.zeros((PADDED,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        is_chosen = expert == tl.load(ids + slot)
        weight = tl.where(is_chosen, tl.load(weights + slot), weight)
        result = tl.where(is_chosen, tl.load(grad + slot) * weight, result)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    if RENORMALIZE:
        result -= weight * (tl.sum(result) / SCALE)
    elif not SIGMOID:
        probs = tl.exp(scores - tl.max(scores))
        result -= probs * (tl.sum(result) / tl.sum(probs))
    if SIGMOID:
        result *= tl.sigmoid(-scores)
    tl.store(logits_grad + token * EXPERTS + expert, result, expert < EXPERTS)
