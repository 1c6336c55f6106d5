import torch

from megatron_fp4_kernels.decoding.steps import DecodeState, finish_step, start_step
from tests.support.numbers import DEVICE

STOP = 9
# The five rows: all drafts right; the first wrong; right up to a stop token; right but over the
# budget; already finished.
DRAFTS = [[1, 2], [7, -1], [STOP, 2], [1, 2], [1, 2]]
SAMPLED = [[1, 2, 3], [1, 2, 3], [STOP, 2, 3], [1, 2, 3], [1, 2, 3]]


def tensor(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def new_state():
    return DecodeState(
        seeds=tensor([10, 11, 12, 13, 14]),
        positions=tensor([3, 0, 1, 6, 5]),
        budgets=tensor([5, 5, 5, 3, 1]),
        written=tensor([1] * 5),
        recent=tensor([[5, 6, 7, 8]] * 5),
        page_table=tensor([[20, 21, 22]] * 5, torch.int32),
        tokens=tensor([[8, 0, 0, 0]] * 5),
        logprobs=tensor([[0] * 4] * 5, torch.float32),
        draft_counts=tensor([[1, 0, 0]] * 5),
    )


def state_after_step(discard, drafts=DRAFTS, tokens_per_row=3):
    state, sampled = new_state(), tensor(SAMPLED)[:, :tokens_per_row].contiguous()
    is_stop = torch.arange(10, device=DEVICE) == STOP
    finish_step(
        state, tensor(drafts), sampled, -sampled.float(), is_stop, tensor([discard], torch.int32)
    )
    return state


def test_start_step_feeds_each_live_row_its_latest_token_and_drafts(path):
    inputs = start_step(
        new_state(), tensor(DRAFTS), 3, page_size=4, padding_page=99, max_positions=8
    )
    assert inputs.tokens.tolist()[:6] == [8, 1, 2, 8, 7, 0]
    assert inputs.seeds.tolist()[:6] == [10, 10, 10, 11, 11, 11]
    assert inputs.positions.tolist() == [3, 4, 5, 0, 1, 2, 1, 2, 3, 6, 7, 7, 0, 1, 2]
    assert inputs.pages.tolist() == [20, 21, 21, *[20] * 6, 21, 21, 22, 99, 99, 99]
    assert inputs.slots.tolist()[:12] == [3, 0, 1, 0, 1, 2, 1, 2, 3, 2, 3, 0]
    assert inputs.padding.nonzero().flatten().tolist() == [5, 12, 13, 14]
    assert inputs.kv_lengths.tolist() == [6, 3, 4, 9, 0]


def test_tokens_are_accepted_up_to_a_wrong_draft_a_stop_token_or_the_budget(path):
    state = state_after_step(discard=0)
    kept = [row[:count].tolist() for row, count in zip(state.tokens, state.written, strict=True)]
    assert kept == [[8, 1, 2, 3], [8, 1], [8, STOP], [8, 1, 2], [8]]
    assert state.logprobs[0].tolist() == [0, -1, -2, -3]
    assert state.positions.tolist() == [6, 1, 2, 8, 5]
    assert state.budgets.tolist() == [5, 5, 2, 3, 1]
    assert state.recent[[0, 1, 4]].tolist() == [[8, 1, 2, 3], [6, 7, 8, 1], [5, 6, 7, 8]]
    assert state.draft_counts[[0, 1, 4]].tolist() == [[2, 1, 1], [2, 1, 0], [1, 0, 0]]


def test_a_step_without_drafts_accepts_one_token(path):
    state = state_after_step(discard=0, drafts=[[]] * 5, tokens_per_row=1)
    assert state.written.tolist() == [2, 2, 2, 2, 1]
    assert state.draft_counts[0].tolist() == [2, 0, 0]


def test_a_discarded_step_changes_no_state(path):
    state, before = state_after_step(discard=1), new_state()
    for name in ("written", "positions", "budgets", "recent", "draft_counts"):
        assert torch.equal(getattr(state, name), getattr(before, name))
