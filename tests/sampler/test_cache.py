"""The sampler allocates exactly the cache that the mixers describe and that `plan` predicts."""

import pytest
import torch

from megatron_fp4.families.delta_net import DeltaNet
from megatron_fp4.parallel import world
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.cache import Cache
from megatron_fp4.sampler.capacity import Capacity
from megatron_fp4_kernels.delta_net import StateCache
from tests.support.models import policy_for
from tests.support.runs import run_ranks, tiny_config

# Two sequences of up to 64 tokens take two pages each, and padding takes one.
SEQUENCES, PAGES = 2, 5
JOB = (
    *("model.layers=4", "model.heads=4", "model.head_dim=16", f"rollout.max_requests={SEQUENCES}"),
    *("data.max_prompt_tokens=32", "rollout.max_new_tokens=32", "rollout.draft_tokens=3"),
)
# Three delta-nets and then attention.
HYBRID = (
    "model.family=qwen3_5_moe",
    "model.hf_overrides={linear_num_key_heads: 2, linear_num_value_heads: 4, "
    "linear_key_head_dim: 16, linear_value_head_dim: 16}",
)
# A token's key and value in one head, counted by hand. FP8 adds an FP32 scale to each.
BF16_HEAD, FP8_HEAD = 2 * 16 * 2, 2 * (16 + 4)
# One delta-net: two FP32 states, 4 + 3 and 16 + 3 rows of BF16 QKV, and 16 + 3 rows of FP32 gates.
SLOT = 2 * 4 * 16 * 16 * 4 + (7 + 19) * 128 * 2 + 19 * 4 * 2 * 4
# The settings, and then a rank's bytes for one token and for one sequence.
ONE_RANK = {
    "bf16": (("model.kv_heads=2",), 4 * 2 * BF16_HEAD, 0),
    "fp8": (("model.kv_heads=2", "precision.kv_cache=fp8"), 4 * 2 * FP8_HEAD, 0),
    "delta-nets": (("model.kv_heads=2", *HYBRID), 2 * BF16_HEAD, 3 * SLOT),
}
TP_2 = [
    (("model.kv_heads=2",), 4 * BF16_HEAD, 0),
    (("model.kv_heads=1", "precision.kv_cache=fp8"), 4 * FP8_HEAD, 0),  # Both ranks hold the head.
    (("model.kv_heads=2", "precision.kv_cache=fp8", *HYBRID), FP8_HEAD, 3 * SLOT // 2),
]


def storage_bytes(layers, *names):
    tensors = [tensor for c in layers for name in names if (tensor := getattr(c, name)) is not None]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(storages.values())


def assert_cache_bytes(settings, token_bytes, sequence_bytes):
    config = tiny_config(*JOB, *settings)
    policy = policy_for(config)
    sampler = Sampler(policy, config.rollout, ())
    with sampler.running(Capacity(SEQUENCES, 64), config.rollout):
        cache = sampler.runner.cache
        step = cache.step(*[torch.empty(0)] * 4)
    allocated = (
        storage_bytes(step.layers, "keys", "values", "scales"),
        storage_bytes(step.states, "inputs", "qkv", "gates", "states"),
    )
    assert allocated == (PAGES * 64 * token_bytes, SEQUENCES * sequence_bytes)
    assert allocated == (PAGES * cache.page_bytes, SEQUENCES * cache.slot_bytes)
    (stage,) = plan_memory(policy.architecture, config, Cluster(1, world.size())).stages
    assert allocated == (stage.rollout["KV cache"], stage.rollout.get("delta-net states", 0))
    read = policy.architecture.attention.decode_bytes(world.size(), config.precision.kv_cache, 1, 1)
    assert read * len(step.layers) == token_bytes


@pytest.mark.parametrize("name", ONE_RANK)
def test_the_allocated_cache_has_the_bytes_that_the_mixers_describe(name):
    assert_cache_bytes(*ONE_RANK[name])


def test_the_allocated_cache_has_the_bytes_that_the_mixers_describe_under_tp():
    assert "checked" in run_ranks(2, "tests.sampler.test_cache").stdout


def test_the_address_tables_stay_in_place_and_point_at_each_new_allocation():
    cache = Cache(policy_for(tiny_config(*JOB, *HYBRID, "precision.kv_cache=fp8")), drafts=3)
    tables = []
    for pages in (3, 7):
        cache.allocate(pages, slots=pages)
        step = cache.step(*[torch.empty(0)] * 4)
        rows = [(c.addresses[:3], (c.keys, c.values, c.scales)) for c in step.layers]
        rows += [(c.addresses, (c.inputs, c.qkv, c.gates, c.states)) for c in step.states]
        for addresses, tensors in rows:
            assert addresses.tolist() == [tensor.data_ptr() for tensor in tensors]
            assert not (addresses % 16).any()  # The kernels assume this alignment.
        tables.append([addresses.data_ptr() for addresses, _ in rows])
        cache.free()
    assert len(tables[0]) == 4 and tables[0] == tables[1]


def test_a_delta_nets_slot_has_the_shapes_that_the_kernels_allocate_for_themselves():
    layout = DeltaNet(key_heads=4, value_heads=12, head_dim=16, taps=4).cache_layout(2, "bf16", 3)
    cache = StateCache.allocate(torch.zeros(4, dtype=torch.int64), 1, (2, 5, 16), 4, 3)
    assert [(shape, getattr(torch, dtype)) for shape, dtype in layout.slot] == [
        (tensor.shape[1:], tensor.dtype)
        for tensor in (cache.inputs, cache.qkv, cache.gates, cache.states)
    ]


if __name__ == "__main__":
    for settings, *sizes in TP_2:
        assert_cache_bytes((*settings, "parallel.tp=2"), *sizes)
    print("checked")
