import pytest
import torch

from megatron_fp4_kernels.gemm.linear import linear
from megatron_fp4_kernels.moe.grouping import group_by_expert_reference
from megatron_fp4_kernels.moe.routing import SigmoidRouting, route, route_and_group
from tests.support.numbers import (
    DEVICE,
    GPU,
    assert_gradients_match,
    float64_leaf,
    randn,
    relative_error,
)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(6, 3), (128, 8)])
def test_softmax_routing_weights_and_gradients_agree_with_float64(
    path, experts, top_k, renormalize
):
    logits = randn(9, experts, dtype=torch.float32).requires_grad_()
    leaf = float64_leaf(logits)
    expected, expected_ids = leaf.softmax(-1).topk(top_k)
    if renormalize:
        expected = expected / expected.sum(-1, keepdim=True)
    weights, ids = route(logits, top_k, renormalize)
    assert ids.tolist() == expected_ids.tolist()
    assert relative_error(weights, expected) < 1e-6
    assert_gradients_match(weights, [logits], expected, [leaf], 1e-5)


def choose_in_groups(scores, groups, top_groups, top_k):
    """Choose one token's experts by group-limited routing, in plain Python."""
    members = torch.arange(len(scores)).view(groups, -1).tolist()
    members.sort(key=lambda group: -sum(sorted(scores[expert] for expert in group)[-2:]))
    allowed = [expert for group in members[:top_groups] for expert in group]
    return sorted(allowed, key=lambda expert: -scores[expert])[:top_k]


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(160, 1, 1), (18, 6, 2)])
def test_a_sigmoid_routers_bias_affects_the_choice_but_not_the_weights(
    path, experts, groups, top_groups, renormalize
):
    logits = randn(5, experts, dtype=torch.float32).requires_grad_()
    # All scores are negative, so masking a dropped group with 0 would pick its experts.
    bias, leaf = randn(experts, scale=0.2, dtype=torch.float32) - 2, float64_leaf(logits)
    scores = (leaf.sigmoid() + bias).tolist()
    expected_ids = [choose_in_groups(row, groups, top_groups, 4) for row in scores]
    expected = leaf.sigmoid().gather(1, torch.tensor(expected_ids, device=DEVICE))
    expected = 2.5 * (expected / expected.sum(-1, keepdim=True) if renormalize else expected)
    rule = SigmoidRouting(bias, groups, top_groups, 2.5)
    weights, ids = route(logits, 4, renormalize, None, rule)
    assert ids.tolist() == expected_ids
    assert relative_error(weights, expected) < 1e-6
    assert_gradients_match(weights, [logits], expected, [leaf], 1e-5)


def test_a_sigmoid_router_picks_valid_experts_for_nans_and_zero_weights_on_underflow(path):
    logits = torch.tensor([[torch.nan] * 6, [-1e4] * 6], device=DEVICE)
    weights, ids = route(logits, 3, True, None, SigmoidRouting(logits.new_zeros(6), 3, 2, 1.0))
    assert ids.tolist() == [[0, 1, 2]] * 2
    assert weights[1].tolist() == [0, 0, 0]


def test_routing_separates_logits_that_would_tie_in_bf16(path):
    x = torch.zeros(1, 16, device=DEVICE)
    weight = torch.zeros(2, 16, device=DEVICE)
    x[0, :2], weight[:, 0], weight[1, 1] = 1.0, 1.0, 0.002
    assert route(linear(x.bfloat16(), weight.bfloat16(), torch.float32), 1, True)[1].item() == 1


def test_the_lower_expert_index_wins_a_routing_tie(path):
    logits = torch.tensor([[-1.0, -0.0, 3.0, 0.0, 3.0, 0.0]], device=DEVICE)
    assert route(logits, 4, True)[1].tolist() == [[2, 4, 1, 3]]


def test_a_row_of_nans_is_routed_to_distinct_valid_experts(path):
    ids = route(torch.full((1, 6), torch.nan, device=DEVICE), 3, True)[1]
    assert ids.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("tokens", [1, 3, 4, 9])
@pytest.mark.parametrize(("experts", "top_k"), [(6, 3), (128, 8)] + [(60, 4), (256, 8)] * GPU)
def test_routing_and_sorting_in_one_launch_equals_a_stable_sort_of_the_routes(
    path, tokens, experts, top_k
):
    # Experts with low numbers are popular, so that tokens share some.
    logits = randn(tokens, experts, dtype=torch.float32) - torch.arange(experts, device=DEVICE) / 8
    padding = torch.arange(tokens, device=DEVICE) == 1
    weights, ids, grouping = route_and_group(logits, top_k, True, padding)
    assert all(map(torch.equal, (weights, ids), route(logits, top_k, True, padding)))
    expected = group_by_expert_reference(ids, experts, ids.numel())
    assert all(map(torch.equal, grouping.tensors()[:4], expected.tensors()[:4]))
    if grouping.tiles is not None:
        tiles = [[e, rows.start, rows.stop - rows.start] for e, rows in expected.expert_rows()]
        assert grouping.tiles[: len(tiles), :3].tolist() == tiles
        assert not grouping.tiles[len(tiles) :, 2].any()
        assert (grouping.tiles[:, 3] == len(tiles)).all()
