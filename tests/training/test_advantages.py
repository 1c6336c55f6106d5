import pytest

from megatron_fp4 import UserError
from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.tasks.groups import Group
from megatron_fp4.training.advantages import AdvantageFunction, overlong_penalty
from tests.support.grading import PROMPT, response_to, reward_file


def group_advantages(rewards, scale_by_std=True, **settings):
    """Response i has i + 1 tokens."""
    responses = [response_to(PROMPT, "", [7] * (i + 1)) for i in range(len(rewards))]
    function = AdvantageFunction(AlgorithmConfig(scale_by_std=scale_by_std, **settings))
    return function(Group(PROMPT, responses), rewards)


def test_advantages_are_centred_and_scaled_by_the_sample_deviation():
    assert group_advantages([1, 0, 0, 0], True) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


def test_a_missing_reward_is_left_out_of_the_baseline():
    assert group_advantages([-1, None, -1, -1], True) == [0, None, 0, 0]
    assert group_advantages([1, None, 4], False) == [-1.5, None, 1.5]
    assert group_advantages([None, None], True) == [None, None]


def test_without_scale_by_std_advantages_are_only_centred():
    assert group_advantages([1, 0, 0, 0], False) == [0.75, -0.25, -0.25, -0.25]


def test_equal_rewards_give_exactly_zero_even_when_their_mean_rounds():
    assert group_advantages([0.1] * 3, True) == [0.0] * 3


@pytest.mark.parametrize(("length", "penalty"), [(10, 0), (80, 0), (85, -0.25), (100, -1)])
def test_the_overlong_penalty_ramps_as_in_dapo(length, penalty):
    assert overlong_penalty(length, limit=100, ramp=20, penalty=1.0) == penalty


def test_a_users_advantage_gets_what_it_names_for_the_graded_responses_only(tmp_path):
    source = """
import torch
def score(scores, num_tokens, row, bonus, config):
    assert not config.scale_by_std
    return torch.tensor(scores) * row["level"] + torch.tensor(num_tokens) * bonus
"""
    settings = {"advantage": reward_file(tmp_path, source), "kwargs": {"bonus": 10}}
    assert group_advantages([1, None, 4], False, **settings) == [12, None, 38]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def score(rewards): return rewards[1:]", r"returned \[2\] .* Return 2 finite numbers"),
        ("def score(rewards): return 1.0", "returned 1.0"),
        ("def score(rewards): return [[r] for r in rewards]", r"returned \[\[1\], \[2\]\]"),
        ("def score(rewards): return [0, float('nan')]", r"returned \[0, nan\]"),
        ("def score(rewards): return [0, 1e39]", r"returned \[0, 1e\+39\]"),
        ("def score(rewards): return 1 / 0", r"raised ZeroDivisionError.*line 1"),
        ("def score(rewards, values): ...", r"takes \(rewards, values\)"),
    ],
)
def test_a_mistake_in_a_users_advantage_names_the_function(tmp_path, source, problem):
    with pytest.raises(UserError, match=rf"algorithm\.advantage=.*reward\.py:score {problem}"):
        group_advantages([1, 2], advantage=reward_file(tmp_path, source))
