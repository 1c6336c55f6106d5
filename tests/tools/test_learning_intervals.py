import re

import pytest

from tools.learning_intervals import Outcomes, describe, describe_kl


def outcomes(free, forced):
    """Of 600 prompts, the first so many are right."""
    return Outcomes(*([index < count for index in range(600)] for count in (free, forced)))


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d", text)]


def test_intervals_are_paired_and_the_format_share_is_the_gain_that_forcing_removes():
    before = outcomes(60, 180)
    arms = {"a": (before, outcomes(300, 360)), "b": (before, outcomes(294, 360))}
    lines = describe(arms | {"c": (before, outcomes(61, 180))}).splitlines()
    _, _, after, gain, _, _, forced_gain, share = map(numbers, lines[2].strip("|").split("|"))
    # A share p of 600 has the half-width 1.96 * sqrt(p * (1 - p) / 600).
    assert after == pytest.approx([50, 46, 54], abs=0.25)
    assert gain == pytest.approx([40, 36.1, 43.9], abs=0.25)
    assert (forced_gain[0], share[0]) == (30, 25)
    assert share[1] < 25 < share[2]
    assert "no clear gain" in lines[4]
    # The two differ in 6 prompts. Unpaired, the interval would reach 5.7 points to each side.
    assert numbers(lines[-2]) == pytest.approx([1, 0.2, 1.8], abs=0.2)


def test_intervals_cover_the_spread_between_seeds():
    # One seed is right on every prompt and the other on none, so only the seeds can vary.
    after = Outcomes(*zip(outcomes(600, 600), outcomes(0, 600), strict=True))
    lines = describe({"a": (outcomes(0, 0), after)}).splitlines()
    assert numbers(lines[2].split("|")[3]) == [50, 0, 100]
    assert "600 prompts and the 2 seeds" in lines[-1]


def test_the_kl_is_a_mean_over_tokens_and_its_fall_is_paired():
    text = describe_kl([1.0, 9.0], [0.75, 6.75], [10, 30])
    assert "40 tokens of 2 sequences: 0.2500 (0.1000 to 0.3000) before" in text
    assert "fell by 25.0 (25.0 to 25.0) percent" in text
