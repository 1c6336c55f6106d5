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


def serve(messages, like, rank, first_expert, senders):
    """The reply of a rank whose experts multiply by their id, split by the rank that it is for."""
    own_experts = range(first_expert, first_expert + 3)
    x, ids, targets = unpack_tokens(messages, like, 3, own_experts, senders)
    if not torch.is_tensor(x):
        assert torch.equal(unpack(x), unpack_reference(x))
        x = dequantize(x)
    grouping = group_by_expert(ids, 3, int(senders[:, 1].sum()), targets=targets)
    rows = x[grouping.tokens] * (ids.flatten()[grouping.slots, None] + 3 * rank)
    return scatter_rows(rows, grouping).split(senders[:, 1].tolist())


def padded_exchange(tokens, ids, capacity=6):
    """Each rank's returned rows and their index, and the overflow flag."""
    overflow, senders = ids.new_zeros(1), ids.new_tensor([[3, capacity]] * 2)
    sent = [pack_tokens(x, own, 3, capacity, overflow) for x, own in zip(tokens, ids, strict=True)]
    messages, indices = zip(*sent, strict=True)
    replies = [serve(torch.cat(messages), tokens[0], rank, 3 * rank, senders) for rank in range(2)]
    return list(map(torch.cat, zip(*replies, strict=True))), indices, bool(overflow)


def exact_exchange(tokens, ids):
    routes = [exact_messages.plan_routes(own, 3, 2) for own in ids]
    assert [each.counts.tolist() for each in routes] == [[[2, 3], [3, 6]], [[2, 5], [1, 1]]]
    sent = [
        exact_messages.pack_routed(x, own, 3, each)
        for x, own, each in zip(tokens, ids, routes, strict=True)
    ]
    rows = copy_to_rows(ids[0].float(), sent[0].message_index, 5)
    assert torch.equal(rows, ids[0, [0, 1, 0, 1, 2]].float())
    assert sent[0].message_index.tolist() == [[0, 2, -1], [3, 1, -1], [4, -1, -1]]
    arriving = [(sent[0][0][:2], sent[1][0][:2]), (sent[0][0][2:5], sent[1][0][2:3])]
    replies = [
        serve(torch.cat(parts), tokens[0], rank, 0, torch.stack([r.counts[rank] for r in routes]))
        for rank, parts in enumerate(arriving)
    ]
    return list(map(torch.cat, zip(*replies, strict=True))), [s.returned_index for s in sent], False


@pytest.fixture
def ids(monkeypatch):
    monkeypatch.setattr(exact_messages, "_TOKENS_AT_ONCE", 2)
    return torch.tensor(IDS, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("exchange", [padded_exchange, exact_exchange])
@pytest.mark.parametrize("fp4", [False, True], ids=["bf16", "nvfp4"])
def test_each_slot_gets_its_experts_row_back(path, ids, fp4, exchange):
    tokens = [quantize(x) if fp4 else x for x in randn(2, 3, 48)]
    returned, indices, overflow = exchange(tokens, ids)
    assert not overflow
    for x, own, rows, index in zip(tokens, ids, returned, indices, strict=True):
        expected = (dequantize(x) if fp4 else x)[:, None] * own[..., None]
        assert torch.equal(index >= 0, own >= 0)
        assert torch.equal(rows[index[own >= 0]], expected[own >= 0])


def test_a_row_that_finds_no_place_is_reported(path, ids):
    _, indices, overflow = padded_exchange(list(randn(2, 3, 48)), ids, capacity=5)
    assert overflow
    assert indices[0].tolist() == [[0, 5, 6], [7, 1, 2], [8, 9, -1]]
