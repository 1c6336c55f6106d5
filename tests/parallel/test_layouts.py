import pytest
import torch

from megatron_fp4.errors import UserError
from megatron_fp4.weights.source import find_model
from tests.support import layouts
from tests.support.models import trainer_for
from tests.support.runs import run_ranks


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    results = layouts.results(*trainer_for(layouts.config_for()))
    assert [len(rollout.response_ids) for rollout in results["uneven"]] == [1, 20]
    path = tmp_path_factory.mktemp("layouts") / "one_rank.pt"
    torch.save(results, path)
    return path


@pytest.mark.parametrize(
    ("ranks", "tp_ep_pp"),
    [(2, ["1,1,1", "2,1,1", "1,2,1", "1,1,2", "2,2,1"]), (4, ["4,4,1", "2,4,1", "2,2,2"])],
    ids=["2-ranks", "4-ranks"],
)
def test_every_layout_matches_one_rank_in_tokens_logprobs_and_gradients(one_rank, ranks, tp_ep_pp):
    output = run_ranks(ranks, "tests.support.layouts", one_rank, *tp_ep_pp).stdout
    assert [layout for layout in tp_ep_pp if f"equal at {layout}" in output] == tp_ep_pp


@pytest.mark.parametrize(
    ("layout", "ranks", "message"),
    [
        ((3, 1, 1), 3, r"parallel.tp=3 .* 4 query and 2 KV heads. Valid sizes: 1, 2, 4\."),
        ((1, 3, 1), 3, r"parallel.ep=3 .* 4 experts. Valid sizes: 1, 2, 4\."),
        ((1, 1, 4), 4, r"parallel.pp=4 .* 2 layers. Valid sizes: 1, 2\."),
        ((2, 1, 1), 1, r"parallel.tp=2 .* 1 rank \(torchrun starts more\). Valid sizes: 1\."),
        ((1, 4, 2), 4, r"parallel.ep=4 .* 2 ranks of a pipeline stage. Valid sizes: 1, 2\."),
    ],
)
def test_an_impossible_layout_is_refused_with_the_valid_sizes(layout, ranks, message):
    config = layouts.config_for(*layout)
    with pytest.raises(UserError, match=message):
        find_model(config.model).architecture.check_layout(config.parallel, ranks)
