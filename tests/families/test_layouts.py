import pytest
import torch

from megatron_fp4 import UserError
from megatron_fp4.weights.source import find_model
from tests.support import family_layouts
from tests.support.hf_models import save_hf_model, store_in_fp32
from tests.support.runs import run_ranks, tiny_config

TP, EP, PP, DP = "2,1,1", "1,2,1", "1,1,2", "1,1,1"
# Each family runs at the "tp,ep,pp" layouts that its own options could break. Under PP, the first
# stage of GLM and the last of Qwen2-MoE have no experts, and the first of Qwen3.5 has no attention.
# Under TP, the ranks of Qwen2 and of Qwen3.5 replicate a single KV head.
LAYOUTS = {
    "glm": [TP, EP, PP],
    "glm-air": ["2,2,1"],
    "qwen2-moe": ["2,2,1", PP],
    "qwen3.5": [TP, EP, PP],
    "mixtral": [EP],
    "olmoe": [TP],
    "qwen3": [DP],
    "qwen2": [TP, PP],
    "llama": [TP],
}


def test_two_ranks_match_one_rank_in_tokens_logprobs_and_gradients(tmp_path):
    for family in LAYOUTS:
        model = store_in_fp32(save_hf_model(tmp_path / family, family))
        *_, results = family_layouts.results(model)
        torch.save(results, tmp_path / f"{family}.pt")
    cases = [f"{family}:{layout}" for family, layouts in LAYOUTS.items() for layout in layouts]
    output = run_ranks(2, "tests.support.family_layouts", tmp_path, *cases).stdout
    assert [case for case in cases if f"equal for {case}" in output] == cases


def test_a_dense_model_has_no_expert_parallelism():
    config = tiny_config("model.family=llama", "parallel.ep=2")
    with pytest.raises(UserError, match=r"parallel.ep=2 .* dense model.* Valid sizes: 1\."):
        find_model(config.model).architecture.check_layout(config.parallel, 2)
