import json
from contextlib import ExitStack

import pytest
import torch

from megatron_fp4.diagnostics.align import aligner as alignment
from megatron_fp4.diagnostics.align import taps
from megatron_fp4.diagnostics.align.divergence import Location
from megatron_fp4.diagnostics.align.switches import Switch
from megatron_fp4.model.hooks import before_forward, wrapped
from megatron_fp4.parallel.exchange import LocalExchange
from tests.support import planted
from tests.support.models import policy_for
from tests.support.runs import run_ranks

CONFIG = planted.config_for()


@pytest.fixture(scope="module")
def policy():
    return policy_for(CONFIG)


@pytest.mark.parametrize("name", planted.OPERATORS)
def test_a_switch_at_a_random_layer_is_located(policy, name):
    planted.assert_located(policy, CONFIG, name)


def test_with_no_switch_every_row_is_compared_and_no_bit_differs(policy):
    planted.assert_no_bit_differs(policy, CONFIG)


def test_two_ranks_locate_switches_and_measure_what_one_rank_does(policy, tmp_path):
    layouts = ["2,2,1", "1,2,1", "1,1,2"]
    run_ranks(2, "tests.support.planted", tmp_path, *layouts)
    expected = planted.measurements(policy, CONFIG)
    for layout in layouts:
        assert json.loads((tmp_path / layout).read_text()) == pytest.approx(expected, rel=1e-3)


def test_taps_and_switches_restore_the_operators_afterwards(policy):
    before = [[getattr(ops, role) for role in taps.ROLES] for ops in policy.operators.values()]
    planted.run(policy, CONFIG, Switch("scale-domain"))
    after = [[getattr(ops, role) for role in taps.ROLES] for ops in policy.operators.values()]
    assert after == before
    assert "hidden_states" not in vars(policy)


def test_one_bit_of_one_decoded_token_is_found_in_bounded_memory(policy, monkeypatch):
    monkeypatch.setattr(alignment, "MAX_TAPPED_TOKENS", 1)
    layouts = []

    def flip_a_sign(attention, qkv, sequences, scale, cache):
        out = attention(qkv, sequences, scale, cache)
        if cache is not None:
            out[:, 0, 0, 0] *= torch.where(layouts[-1].positions == 6, -1, 1)
        return out

    with (
        before_forward(policy, lambda _, layout: layouts.append(layout)),
        wrapped(policy.operators[2], "attention", flip_a_sign),
    ):
        _, trace = planted.run(policy, CONFIG)
    assert trace.first_difference == Location(2, "attention")
    assert trace.layers[2].operators["attention"].differing == 1
    assert trace.tokens in (5 + 3, 70 + 3)


def test_a_difference_after_the_last_layer_is_located_in_the_lm_head(policy):
    with wrapped(policy, "logits", lambda logits, *arguments: logits(*arguments) * 1.01):
        _, trace = planted.run(policy, CONFIG)
    assert trace.first_difference == Location(None, "head")


def test_garbage_in_the_experts_unused_rows_is_not_a_difference(policy, monkeypatch):
    dispatch = LocalExchange.dispatch

    def with_a_spare_row(exchange, x, ids, experts):
        return dispatch(exchange, x, torch.cat((ids, torch.full_like(ids[:1], -1))), experts)

    def fill_spare_rows(gemm, x, weights, groups):
        out = gemm(x, weights, groups)
        out[-CONFIG.model.top_k :].normal_()
        return out

    def without_the_spare_token(combine, rows, positions, weights):
        return combine(rows, positions[: len(weights)], weights)

    monkeypatch.setattr(LocalExchange, "dispatch", with_a_spare_row)
    with ExitStack() as stack:
        for operators in policy.operators.values():
            stack.enter_context(wrapped(operators, "gate_up", fill_spare_rows))
            stack.enter_context(wrapped(operators, "combine", without_the_spare_token))
        planted.assert_no_bit_differs(policy, CONFIG)


def test_rounding_toward_zero_flips_about_half_of_the_codes_and_no_route(policy):
    _, trace = planted.run(policy, CONFIG, Switch("rounding", planted.LAYERS - 1))
    last = trace.layers[-1]
    assert 0.3 < last.flipped_codes < 0.7
    assert last.flipped_routes == 0
    # Half of the scales are the input's, which stay. The SwiGLU output's may all change.
    assert 0 < last.flipped_scales <= 0.5


@pytest.mark.parametrize("name", ["accumulation", "composition"])
def test_switches_that_need_no_fp4_are_located_under_bf16(name):
    config = planted.config_for(1, 1, 1, "precision.recipe=bf16")
    planted.assert_located(policy_for(config), config, name)
