import numpy as np

from megatron_fp4.rollouts.record import Request
from megatron_fp4.sampler.batch import DraftCounts, StepOutput
from megatron_fp4.sampler.decode_plan import DecodePlanner
from megatron_fp4.sampler.drafters.budget import DraftBudget
from megatron_fp4.sampler.sequence import Sequence
from megatron_fp4.weights.source import find_model
from tests.support.runs import tiny_config


def test_decodes_double_while_few_sequences_finish_and_halve_while_many_do():
    config = tiny_config()
    budget = DraftBudget(find_model(config.model).architecture, config.precision, 0)
    planner = DecodePlanner(budget, max_rows=32, tp=1, bucketed=True)
    sequences, lengths = [Sequence(key, Request([1], key), 1000) for key in range(32)], []
    for finished in (0, 0, 2, 0, 3, 3, 3, 0):
        shape = planner.plan(sequences, fits=lambda _: True)
        lengths.append(shape.steps)
        counts = np.where(np.arange(32) < finished, 1, shape.steps)
        planner.observe(shape, StepOutput(None, None, counts, DraftCounts(int(counts.sum()))))
    assert lengths == [32, 32, 64, 128, 128, 64, 32, 32]
