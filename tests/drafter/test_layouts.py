import pytest
import torch

from tests.support import drafter
from tests.support.numbers import assert_same_tensors
from tests.support.resuming import saved_tensors
from tests.support.runs import read_rows, run_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafter")
    run_ranks(2, "tests.support.drafter", folder, *drafter.CASES)
    return folder


@pytest.mark.parametrize("case", drafter.CASES)
def test_a_run_with_the_drafter_equals_one_without_drafts(folder, case):
    plain, learned = folder / case / "plain", folder / case / "learned"
    assert drafter.results_of(learned) == drafter.results_of(plain)
    assert_same_tensors(saved_tensors(learned, 2), saved_tensors(plain, 2))
    rows = read_rows(learned / "metrics.jsonl")
    assert max(row["rollout/tokens_per_step"] for row in rows) > 1
    assert all(0 < row["drafter/tokens"] < row["rollout/tokens"] for row in rows)
    assert drafter.training_state(learned, 2)["step"] == 2 * 2  # Two updates of two passes.


@pytest.mark.parametrize(
    ("case", "model"),
    [("tp-ep-episodes", ()), ("pp-qwen3.5-resumed", drafter.QWEN3_5)],
    ids=["tp", "pp"],
)
def test_the_samplers_guesses_are_the_trainers_at_every_layout(folder, case, model):
    model, counts, rollouts, found = drafter.sampled_guesses(*model)
    assert counts.evictions > 0
    assert (counts.prefix_tokens > 0) == model.policy.architecture.shares_prefixes
    drafter.assert_guesses_follow_the_trainer(model, rollouts, found)
    for rank in range(2):
        theirs = torch.load(folder / case / f"guesses-{rank}.pt", weights_only=False)
        assert theirs[0] == rollouts
        drafter.assert_guesses_follow_the_trainer(model, *theirs)


def test_the_trainer_gives_the_same_logits_behind_a_shared_prompt():
    model, _, rollouts, _ = drafter.sampled_guesses()
    text, _, together = drafter.chain_logits(model, rollouts)
    assert (text.prefix >= 0).any()
    alone = [drafter.chain_logits(model, [rollout])[2] for rollout in rollouts]
    for depth, logits in enumerate(together):
        rows = text.has_target(text.anchors, depth + 1)
        expected = torch.cat([own[depth] for own in alone])
        torch.testing.assert_close(logits[rows], expected[rows], atol=0.1, rtol=0)
