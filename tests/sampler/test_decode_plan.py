import numpy as np
import pytest

from megatron_fp4.rollouts.record import Request
from megatron_fp4.sampler.batch import DraftCounts, StepOutput
from megatron_fp4.sampler.decode_plan import DecodePlanner
from megatron_fp4.sampler.drafters.budget import DraftBudget
from megatron_fp4.sampler.sequence import Sequence
from megatron_fp4.weights.source import find_model
from tests.support.runs import tiny_config


def planned_steps(drafts, only_ngrams):
    """Return the steps of eight decodes of 32 sequences, in which every draft is right."""
    config = tiny_config()
    budget = DraftBudget(find_model(config.model).architecture, config.precision, drafts)
    planner = DecodePlanner(budget, max_rows=32, tp=1, bucketed=True, only_ngrams=only_ngrams)
    sequences, lengths = [Sequence(key, Request([1], key), 1000) for key in range(32)], []
    for finished in (0, 0, 2, 0, 3, 3, 3, 0):
        shape = planner.plan(sequences, fits=lambda _: True)
        lengths.append(shape.steps)
        counts = np.full(32, shape.steps * (1 + shape.drafts))
        output = StepOutput(None, None, counts, DraftCounts(*[32 * shape.steps] * 3))
        planner.observe(shape, output, finished)
    return lengths


def test_decodes_double_while_few_sequences_finish_and_halve_while_many_do():
    assert planned_steps(drafts=0, only_ngrams=True) == [32, 32, 64, 128, 128, 64, 32, 32]


@pytest.mark.parametrize(
    ("only_ngrams", "expected"), [(True, [32] * 8), (False, [32, 32, 64, 64, 64, 32, 32, 32])]
)
def test_decodes_with_drafts_have_32_steps_with_ngrams_alone_else_up_to_64(only_ngrams, expected):
    assert planned_steps(drafts=3, only_ngrams=only_ngrams) == expected
