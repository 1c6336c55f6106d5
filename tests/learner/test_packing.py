from hypothesis import given
from hypothesis import strategies as st

from megatron_fp4.learner.batching import plan_micro_batches
from megatron_fp4.learner.packing import pack
from megatron_fp4.rollouts.record import Rollout


def of_lengths(lengths, prompt=(0,)):
    return [Rollout(prompt, [1] * length) for length in lengths]


@given(st.lists(st.integers(1, 130), max_size=60), st.integers(1, 5))
def test_each_sequence_is_packed_once_and_replicas_get_equal_batch_counts(lengths, replicas):
    plan = plan_micro_batches(of_lengths(lengths), 100, replicas)
    batches = [batch for replica in plan for batch in replica]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(b) == 1 or sum(lengths[index] for index in b) <= 100 for b in batches)
    assert len(plan) == replicas
    assert len({len(replica) for replica in plan}) == 1


def test_replicas_get_similar_token_counts():
    lengths = [90, 10, 10, 10, 10, 10, 10, 10, 10, 10]
    plan = plan_micro_batches(of_lengths(lengths), 100, 2)
    assert [sum(lengths[i] for batch in replica for i in batch) for replica in plan] == [90, 90]


def test_each_response_token_is_predicted_at_the_token_before_it():
    batch = pack([Rollout([1, 2], [3, 4], []), Rollout([5], [6, 7], [])], [0, 1], multiple=4)
    assert batch.tokens.tolist() == [1, 2, 3, 5, 6, 0, 0, 0]
    assert batch.positions.tolist() == [0, 1, 2, 0, 1, 0, 1, 2]
    assert (batch.rows.tolist(), batch.targets.tolist()) == ([1, 2, 3, 4], [3, 4, 6, 7])


def test_a_masked_token_is_an_input_but_not_a_target_and_has_no_loss_input():
    rollout = Rollout([1], [2, 3, 4], response_mask=[1, 0, 1])
    batch = pack([rollout], [0], 1, {"advantage": [0.5], "old": [[-1.0, 0.0, -3.0]]})
    assert (batch.tokens.tolist(), batch.lengths) == ([1, 2, 3], [2])
    assert (batch.rows.tolist(), batch.targets.tolist()) == ([0, 2], [2, 4])
    inputs = {name: values.tolist() for name, values in batch.loss_inputs.items()}
    assert inputs == {"advantage": [0.5, 0.5], "old": [-1.0, -3.0]}


def test_a_long_prompt_is_computed_once_for_as_many_responses_as_fit():
    rollouts = of_lengths([100] * 6, [3] * 1025) + of_lengths([100] * 2, [4] * 1025)
    assert sorted(map(len, plan_micro_batches(rollouts, 1400, 1)[0])) == [2, 3, 3]


def test_a_group_is_split_to_save_a_micro_batch_or_to_give_a_replica_work():
    rollouts = [r for token in range(3) for r in of_lengths([500] * 2, [token] * 129)]
    assert len(plan_micro_batches(rollouts, 1900, 1)[0]) == 2
    assert plan_micro_batches(rollouts[:2], 1900, 2) == [[[0]], [[1]]]


def test_responses_to_one_prompt_share_one_copy_of_its_prefix():
    prompt = [*range(130)]
    batch = pack([Rollout(prompt, [7, 8]), Rollout([5], [6]), Rollout(prompt, [9])], [0, 1, 2], 1)
    assert batch.members == [0, 2, 1]
    assert batch.tokens.tolist() == [*prompt, 7, 128, 129, 5]
    assert batch.positions.tolist() == [*range(131), 128, 129, 0]
    assert batch.sequences.prefixes == [-1, 0, 0, -1]
    assert (batch.rows.tolist(), batch.targets.tolist()) == ([129, 130, 132, 133], [7, 8, 9, 6])
