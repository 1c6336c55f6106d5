import sys
from pathlib import Path

from megatron_fp4.rewards import Grader
from megatron_fp4.sampler import Sampler
from megatron_fp4.training.algorithms.grpo import train
from tests.support.grading import reward_file
from tests.support.runs import read_rows, run_ranks, tiny_config

RANKING = """
def score(completions, completion_ids, **columns):
    return [sorted(completion_ids).index(ids) + 10 * len(completions) for ids in completion_ids]

def fragile(response_ids):
    return -response_ids[0] if response_ids[0] % 2 else 1 / 0
"""


def ranked_rollouts(folder, name, prompts, function="score"):
    settings = (
        f"reward.function={folder}/ranking.py:{function}",
        f"rollout.prompts_per_step={prompts}",
    )
    train(tiny_config(f"run.dir={folder / name}", "run.steps=1", "run.rollouts_every=1", *settings))
    return folder / name / "rollouts/step-000001.jsonl"


def test_batched_rewards_and_failures_are_graded_alike_on_one_rank_and_on_two(tmp_path):
    reward_file(tmp_path, RANKING, "ranking.py")
    run_ranks(2, "tests.tasks.test_task", tmp_path)
    for prompts in (1, 3):
        rows = read_rows(ranked_rollouts(tmp_path, f"alone-{prompts}", prompts))
        assert rows == read_rows(tmp_path / f"shared-{prompts}/rollouts/step-000001.jsonl")
        ranked = sorted(rows, key=lambda row: (row["group"], row["response_ids"]))
        assert [row["reward"] for row in ranked] == [40, 41, 42, 43] * prompts
    rows = read_rows(tmp_path / "fragile/rollouts/step-000001.jsonl")
    lowest = min(-row["response_ids"][0] for row in rows if not row["error"])
    assert {row["reward"] for row in rows if row["error"]} == {lowest}


def test_a_response_is_graded_while_others_are_still_sampled(tmp_path, monkeypatch):
    events = []
    submit, generate = Grader.submit, Sampler.generate

    def submit_and_wait(grader, responses):
        call = submit(grader, responses)
        events.append(call.result(600) and "graded")
        return call

    def generate_with_progress(sampler, requests, settings, _, *rest):
        return generate(sampler, requests, settings, events.append, *rest)

    monkeypatch.setattr(Grader, "submit", submit_and_wait)
    monkeypatch.setattr(Sampler, "generate", generate_with_progress)
    train(tiny_config(f"run.dir={tmp_path}", "run.steps=1", "rollout.max_requests=4"))
    assert events.count("graded") == 12
    share_finished = next(event for event in events[events.index("graded") :] if event != "graded")
    assert share_finished < 1


if __name__ == "__main__":
    for prompts in (1, 3):
        ranked_rollouts(Path(sys.argv[1]), f"shared-{prompts}", prompts)
    ranked_rollouts(Path(sys.argv[1]), "fragile", 3, "fragile")
