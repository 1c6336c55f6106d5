import numpy as np
import torch

from megatron_fp4_kernels.vocabulary.ngrams import CONTEXT, add_ngrams, guess_tokens
from tests.support.numbers import DEVICE


def test_drafts_follow_the_longest_and_latest_match_under_the_same_key(path):
    table = torch.zeros(1 << 12, dtype=torch.int64, device=DEVICE)
    for stamp, text in enumerate(([1, 2, 3, 4, 5, 6], [9, 3, 4, 0, 8]), 1):
        texts = np.array([[-1] * CONTEXT + text + [77]])
        add_ngrams(table, np.array([-5]), texts, np.array([len(text)]), stamp)
    cases = [
        (-5, [1, 2, 3, 4], [5, 6, -1]),
        (-5, [7, 7, 3, 4], [0, 8, -1]),
        (-5, [7, 7, 7, 4], [-1, -1, -1]),
        (6, [1, 2, 3, 4], [-1, -1, -1]),
    ]
    keys, recent, expected = (
        torch.tensor(column, device=DEVICE) for column in zip(*cases, strict=True)
    )
    assert torch.equal(guess_tokens(table, keys, recent, 3), expected)
