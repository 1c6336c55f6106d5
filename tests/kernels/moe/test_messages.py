import pytest
import torch

from megatron_fp4_kernels.formats.nvfp4 import unpack_reference
from megatron_fp4_kernels.formats.quantize import dequantize, quantize, unpack
from megatron_fp4_kernels.moe import exact_messages
from megatron_fp4_kernels.moe.combine import copy_to_rows
from megatron_fp4_kernels.moe.grouping import group_by_expert, scatter_rows
from megatron_fp4_kernels.moe.messages import unpack_tokens
from megatron_fp4_kernels.moe.padded_messages import pack_tokens
from tests.support.numbers import DEVICE, randn

# Two ranks of three experts. The second rank's last token is padding.
IDS = [[[0, 4, 5], [3, 1, 2], [5, 4, 3]], [[2, 1, 0], [1, 3, 0], [-1, -1, -1]]]


def run_experts(messages, like, rank, first_expert, senders):
    """Run one rank's experts, which multiply by their id. Return its reply to each source rank."""
    local_experts = range(first_expert, first_expert + 3)
    x, ids, targets = unpack_tokens(messages, like, 3, local_experts, senders)
    if not torch.is_tensor(x):
        assert torch.equal(unpack(x), unpack_reference(x))
        x = dequantize(x)
    grouping = group_by_expert(ids, 3, int(senders[:, 1].sum()), targets=targets)
    rows = x[grouping.tokens] * (ids.flatten()[grouping.slots, None] + 3 * rank)
    return scatter_rows(rows, grouping).split(senders[:, 1].tolist())


def padded_exchange(tokens, ids, capacity=6):
    """Return each rank's returned rows, its slots' indices in those, and the overflow flag."""
    overflow, senders = ids.new_zeros(1), ids.new_tensor([[3, capacity]] * 2)
    sent = [
        pack_tokens(x, rank_ids, 3, capacity, overflow)
        for x, rank_ids in zip(tokens, ids, strict=True)
    ]
    messages, indices = zip(*sent, strict=True)
    replies = [
        run_experts(torch.cat(messages), tokens[0], rank, 3 * rank, senders) for rank in range(2)
    ]
    return list(map(torch.cat, zip(*replies, strict=True))), indices, bool(overflow)


def exact_exchange(tokens, ids):
    routes = [exact_messages.plan_routes(rank_ids, 3, 2) for rank_ids in ids]
    assert [rank_routes.counts.tolist() for rank_routes in routes] == [
        [[2, 3], [3, 6]],
        [[2, 5], [1, 1]],
    ]
    sent = [
        exact_messages.pack_routed(x, rank_ids, 3, rank_routes)
        for x, rank_ids, rank_routes in zip(tokens, ids, routes, strict=True)
    ]
    rows = copy_to_rows(ids[0].float(), sent[0].message_index, 5)
    assert torch.equal(rows, ids[0, [0, 1, 0, 1, 2]].float())
    assert sent[0].message_index.tolist() == [[0, 2, -1], [3, 1, -1], [4, -1, -1]]
    arriving = [(sent[0][0][:2], sent[1][0][:2]), (sent[0][0][2:5], sent[1][0][2:3])]
    replies = [
        run_experts(
            torch.cat(parts), tokens[0], rank, 0, torch.stack([r.counts[rank] for r in routes])
        )
        for rank, parts in enumerate(arriving)
    ]
    return list(map(torch.cat, zip(*replies, strict=True))), [s.returned_index for s in sent], False


@pytest.fixture
def ids(monkeypatch):
    monkeypatch.setattr(exact_messages, "_TOKENS_PER_PROGRAM", 2)
    return torch.tensor(IDS, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("exchange", [padded_exchange, exact_exchange])
@pytest.mark.parametrize("fp4", [False, True], ids=["bf16", "nvfp4"])
def test_dispatch_and_return_give_each_slot_its_experts_output(path, ids, fp4, exchange):
    tokens = [quantize(x) if fp4 else x for x in randn(2, 3, 48)]
    returned, indices, overflow = exchange(tokens, ids)
    assert not overflow
    for x, rank_ids, rows, index in zip(tokens, ids, returned, indices, strict=True):
        expected = (dequantize(x) if fp4 else x)[:, None] * rank_ids[..., None]
        assert torch.equal(index >= 0, rank_ids >= 0)
        assert torch.equal(rows[index[rank_ids >= 0]], expected[rank_ids >= 0])


def test_a_slot_beyond_the_capacity_is_dropped_and_sets_the_overflow_flag(path, ids):
    _, indices, overflow = padded_exchange(list(randn(2, 3, 48)), ids, capacity=5)
    assert overflow
    assert indices[0].tolist() == [[0, 5, 6], [7, 1, 2], [8, 9, -1]]
