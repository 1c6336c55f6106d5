import pytest
import torch

from tests.support import long_responses
from tests.support.runs import run_ranks


@pytest.fixture(scope="module")
def plain():
    return {kv_cache: long_responses.plain_rollouts(kv_cache) for kv_cache in ("bf16", "fp8")}


def test_the_fp8_cache_gives_other_logprobs_than_the_bf16_cache(plain):
    assert plain["fp8"][0].logprobs[0] != plain["bf16"][0].logprobs[0]


@pytest.mark.parametrize("kv_cache", ["bf16", "fp8"])
def test_drafts_and_evictions_change_nothing_across_a_segment_edge(plain, kv_cache):
    long_responses.check(plain[kv_cache], 1, 1, 1, 1, kv_cache)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [(2, ["1,2,1,1,fp8", "1,2,1,2,bf16", "1,1,2,1,bf16"]), (4, ["2,4,1,2,fp8"])],
    ids=["2-ranks", "4-ranks"],
)
def test_no_layout_changes_a_bit_across_a_segment_edge(plain, tmp_path, ranks, layouts):
    torch.save(plain, tmp_path / "plain.pt")
    output = run_ranks(
        ranks, "tests.support.long_responses", tmp_path / "plain.pt", *layouts
    ).stdout
    assert [layout for layout in layouts if f"equal at {layout}" in output] == layouts
