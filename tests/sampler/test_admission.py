from megatron_fp4.rollouts.record import Request
from megatron_fp4.sampler.admission import Admission
from megatron_fp4.sampler.sequence import Sequence


def sequence(key, prompt_tokens, sampled, max_new_tokens):
    result = Sequence(key, Request([1] * prompt_tokens, seed=key), max_new_tokens)
    if sampled:
        result.append([1] * sampled, [-1.0] * sampled, stop_ids=())
    return result


def test_with_no_history_every_response_is_expected_to_reach_its_limit():
    pair = [sequence(key, prompt_tokens=130, sampled=0, max_new_tokens=190) for key in (0, 1)]
    # The prompt's two full pages, three for each response, and one for the partial pages.
    assert Admission(shares_prefixes=True).peak_pages(pair) == 2 + 2 * 3 + 1
    assert Admission(shares_prefixes=False).peak_pages(pair) == 2 * 2 + 2 * 3 + 1


def test_a_response_that_ends_soon_leaves_its_pages_to_one_that_starts():
    old, new = sequence(0, 0, 630, max_new_tokens=640), sequence(1, 0, 0, max_new_tokens=640)
    assert Admission(shares_prefixes=True).peak_pages([old, new]) == 12


def test_earlier_lengths_replace_the_limit_unless_they_were_truncated_or_are_outgrown():
    def peak(is_truncated, sampled):
        admission = Admission(shares_prefixes=True)
        admission.record(128, is_truncated)
        return admission.peak_pages([sequence(0, 0, sampled, max_new_tokens=6400)])

    assert (peak(False, 0), peak(True, 0), peak(False, 128)) == (2, 100, 100)
