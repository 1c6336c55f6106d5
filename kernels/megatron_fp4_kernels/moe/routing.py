"""Choose each token's experts."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import next_power_of_2

# Keeps the weights finite if every chosen sigmoid underflows, as in transformers.
_LEAST_SUM = tl.constexpr(1e-20)


class SigmoidRouting(NamedTuple):
    """Weights that are sigmoids of the logits, times `scale`.

    The choice goes by sigmoid plus `bias` [experts] FP32. It is made within the `top_groups` of
    `groups` equal runs of experts whose two best such scores have the largest sum.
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
    """The best experts by `logits` [tokens, experts] FP32; the lower index wins a tie.

    Returns their weights [tokens, top_k] FP32 and ids [tokens, top_k] int32, best first. The
    weights come from a softmax over all experts, or from `sigmoid`, and with `renormalize` are
    divided by their sum. One warp sums a token's terms in a tree that the number of experts
    fixes. Tokens that `padding` [tokens] bool marks get the ids -1, and so no expert.
    """
    if not uses_reference(logits):
        return _Route.apply(logits, top_k, renormalize, padding, sigmoid)
    if sigmoid is None:
        weights, ids = _softmax_reference(logits, top_k, renormalize)
    else:
        weights, ids = _sigmoid_reference(logits, top_k, renormalize, sigmoid)
    return weights, ids if padding is None else ids.masked_fill(padding[:, None], -1)


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _softmax_reference(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    ids, wide = _best(logits, top_k), logits.double()
    weights = wide.gather(1, ids).softmax(-1) if renormalize else wide.softmax(-1).gather(1, ids)
    return weights.float(), ids.int()


def _sigmoid_reference(
    logits: Tensor, top_k: int, renormalize: bool, rule: SigmoidRouting
) -> tuple[Tensor, Tensor]:
    terms = logits.double().sigmoid()
    scores = (terms.detach().float() + rule.bias).unflatten(1, (rule.groups, -1))
    kept = _best(scores.topk(2).values.sum(-1), rule.top_groups)
    is_kept = scores.new_zeros(scores.shape[:2], dtype=torch.bool).scatter_(1, kept, True)
    ids = _best(scores.masked_fill(~is_kept[..., None], -torch.inf).flatten(1), top_k)
    weights = terms.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + _LEAST_SUM.value)
    return (weights * rule.scale).float(), ids.int()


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
        tokens, experts = logits.shape
        weights = logits.new_empty(tokens, top_k)
        ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
        _top_k[(tokens,)](
            logits, padding, weights, ids, *(sigmoid or (None, 1, 1, 1.0)), experts,
            next_power_of_2(experts), top_k, renormalize, num_warps=1, launch_pdl=True,
        )  # fmt: skip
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
def _ordered(values: tl.tensor) -> tl.tensor:
    """Integers that order as `values` do: even a row of NaNs picks distinct, real experts."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _winner(keys: tl.tensor, is_candidate: tl.tensor) -> tl.tensor:
    """The first of the candidates with the largest key."""
    best = tl.max(tl.where(is_candidate, keys, -0x80000000))
    index = tl.arange(0, keys.shape[0])
    return tl.min(tl.where(is_candidate & (keys == best), index, keys.shape[0]))


@triton.jit
def _in_best_groups(
    scores: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    expert, keys = tl.arange(0, scores.shape[0]), _ordered(scores)
    group, group_scores = expert // SIZE, tl.zeros_like(scores)
    for index in tl.static_range(GROUPS):
        first = expert == _winner(keys, group == index)
        second = expert == _winner(keys, (group == index) & ~first)
        total = tl.sum(tl.where(first | second, scores, 0.0))
        group_scores = tl.where(group == index, total, group_scores)
    keys, is_kept = _ordered(group_scores), group < 0
    for _ in tl.static_range(TOP_GROUPS):
        is_kept |= group == _winner(keys, (group < GROUPS) & ~is_kept) // SIZE
    return is_kept


@quick_launch
@triton.jit
def _top_k(
    logits: tl.tensor, padding: tl.tensor, weights: tl.tensor, ids: tl.tensor,
    bias: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SCALE: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """The router is a sigmoid one if there is a `bias`."""
    await_inputs()
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    is_candidate = expert < EXPERTS
    scores = tl.load(logits + token * EXPERTS + expert, is_candidate, -float("inf"))
    if bias is None:
        terms = tl.exp(scores - tl.max(scores))
    else:
        terms = tl.sigmoid(scores)
        scores = terms + tl.load(bias + expert, is_candidate, 0.0)
        if TOP_GROUPS < GROUPS:
            is_candidate = _in_best_groups(scores, GROUPS, TOP_GROUPS, EXPERTS // GROUPS)

    keys, rank = _ordered(scores), tl.where(is_candidate, -1, TOP_K)
    for choice in tl.static_range(TOP_K):
        rank = tl.where(expert == _winner(keys, rank < 0), choice, rank)
    chosen = (rank >= 0) & (rank < TOP_K)
    if bias is None:
        terms /= tl.sum(tl.where(chosen, terms, 0.0) if RENORMALIZE else terms)
    elif RENORMALIZE:
        terms = terms / (tl.sum(tl.where(chosen, terms, 0.0)) + _LEAST_SUM) * SCALE
    else:
        terms *= SCALE
    tl.store(weights + token * TOP_K + rank, terms, chosen)
    if padding is not None:
        expert = tl.where(tl.load(padding + token), -1, expert)
    tl.store(ids + token * TOP_K + rank, expert, chosen)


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
        terms = tl.exp(scores - tl.max(scores))
        result -= terms * (tl.sum(result) / tl.sum(terms))
    if SIGMOID:
        result *= tl.sigmoid(-scores)
    tl.store(logits_grad + token * EXPERTS + expert, result, expert < EXPERTS)
