import pytest

from megatron_fp4 import UserError, load_config
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.plan.rollout_ep import choose_rollout_ep
from megatron_fp4.plan.sizes import GIB
from megatron_fp4.weights.random import RandomWeights
from megatron_fp4.weights.source import find_model
from tests.support.models import policy_for
from tests.support.runs import tiny_config
from tests.support.shapes import QWEN3_30B_A3B

# Qwen3-30B-A3B's 29 billion expert parameters take 15.2 GiB in NVFP4 and 54 in BF16.
EXPERTS = 48 * 128 * 3 * 2048 * 768
JOB = "parallel.ep=8 rollout.prompts_per_step=128 rollout.max_new_tokens=20480"


def job(settings):
    config = load_config(None, [*QWEN3_30B_A3B, *JOB.split(), *settings.split()])
    return find_model(config.model).architecture, config


def choose(settings, card_gib, trainable=True):
    return choose_rollout_ep(*job(settings), 8, card_gib and card_gib * GIB, trainable=trainable)


@pytest.mark.parametrize(
    ("settings", "card_gib", "size"),
    [
        ("", None, 1),
        ("precision.recipe=naive-nvfp4", None, 8),
        ("rollout.ep=4", None, 4),
        ("", 139, 1),
        # Weights and optimizer state take 54 of 76 GiB. Gathered experts may take a third of the
        # rest.
        ("", 79, 4),
        ("optim.offload=true", 79, 1),
        ("optim.offload=true precision.recipe=bf16", 79, 4),
        ("rollout.ep=1", 79, 1),
        ("rollout.kv_cache_gb=12", 79, 2),
        ("", 40, 8),
    ],
)
def test_rollout_ep_defaults_to_the_smallest_size_that_leaves_enough_cache(
    settings, card_gib, size
):
    assert choose(settings, card_gib) == size


def test_loading_chooses_or_refuses_rollout_ep_before_a_weight_is_read(monkeypatch):
    assert policy_for(tiny_config()).rollout_ep == 1
    monkeypatch.setattr(RandomWeights, "read", lambda *_: pytest.fail("A weight was read."))
    with pytest.raises(UserError, match=r"rollout\.ep=2 does not divide parallel\.ep=1"):
        policy_for(tiny_config("rollout.ep=2"))


def test_a_model_that_is_not_trained_has_room_for_all_experts():
    assert choose("", 79, trainable=False) == 1


@pytest.mark.parametrize(
    ("settings", "card_gib", "valid"),
    [
        ("rollout.ep=3", None, "1, 2, 4, 8"),
        ("rollout.ep=16", 79, "1, 2, 4, 8"),
        ("rollout.ep=1 precision.recipe=bf16", 79, "4, 8"),
    ],
)
def test_a_rollout_ep_that_does_not_divide_or_fit_is_refused_with_the_valid_sizes(
    settings, card_gib, valid
):
    with pytest.raises(UserError, match=rf"rollout.ep=.* Valid sizes: {valid}\.$"):
        choose(settings, card_gib)


@pytest.mark.parametrize(
    ("settings", "bytes_per_expert_parameter"),
    [
        ("rollout.ep=8", 0),
        ("rollout.ep=2", 4.5 / 8 / 2),
        ("rollout.ep=1 precision.bf16_last_layers=12", 4.5 / 8 * 3 / 4 + 2 / 4),
    ],
)
def test_gathered_experts_count_in_the_rollout_but_not_in_the_update(
    settings, bytes_per_expert_parameter
):
    (stage,) = plan_memory(*job(settings), Cluster(gpus_per_node=8)).stages
    assert stage.rollout["gathered experts"] == EXPERTS * bytes_per_expert_parameter
    assert "gathered experts" not in stage.update


def test_an_fp8_cache_takes_one_byte_per_value_and_one_scale_per_head():
    bf16, fp8 = (
        plan_memory(*job(f"precision.kv_cache={kind}"), Cluster(gpus_per_node=8)).stages[0]
        for kind in ("bf16", "fp8")
    )
    assert fp8.rollout["KV cache"] * 2 * 128 == bf16.rollout["KV cache"] * (128 + 4)
