import pytest
import torch

from megatron_fp4_kernels.decoding.guesses import Guesses, Scores, choose_drafts, score_guesses
from tests.support.numbers import DEVICE


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def test_a_row_takes_the_ngrams_guesses_only_if_it_has_some_and_they_lead(path):
    guesses = Guesses(tensor([[1, 2], [3, 4], [5, 6]]), tensor([[7, -1], [8, 9], [-1, -1]]))
    drafts = choose_drafts(guesses, lead=tensor([0.0, 0.5, 0.1]), slots=tensor([2, 0, 1]))
    assert drafts.tolist() == [[7, -1], [3, 4], [5, 6]]


def test_a_step_is_scored_by_its_first_guesses_in_the_rows_that_kept_a_token(path):
    """The rows keep 3, 1 and 2 tokens. Then come a discarded row, and padding with a stale slot."""
    learned = tensor([[5, 1], [6, 1], [7, 1], [8, 1], [9, 1]])
    ngrams = tensor([[0, 1], [4, 1], [-1, -1], [8, 1], [9, 1]])
    scores = Scores(tensor([1.0] * 6), tensor([[10, 20]] * 6))
    accepted = score_guesses(
        Guesses(learned, ngrams),
        scores,
        state_slots=tensor([3, 0, 1, 2, 3], torch.int32),
        sampled=tensor([[5, 1, 2], [4, 0, 2], [7, 0, 2], [8, 1, 2], [9, 1, 2]]),
        kv_lengths=tensor([13, 23, 33, 43, 0], torch.int32),
        positions=tensor([13, 21, 32, 40, 50]),
    )
    assert accepted.slots.tolist() == [3, 0, 1, 5, 5]
    assert accepted.last_rows.tolist() == [2, 3, 7, 9, 12]
    assert accepted.kv_lengths.tolist() == [13, 21, 32, 0, 0]
    assert scores.hits.tolist() == [[10, 21], [11, 20], [10, 20], [11, 20], [10, 20], [10, 20]]
    assert scores.lead[:5].tolist() == pytest.approx([1.9, 0.9, 1, -0.1, 1], abs=1e-6)
