import pytest

from megatron_fp4 import UserError
from megatron_fp4.cli.arguments import app
from megatron_fp4.training.algorithms.grpo import train
from megatron_fp4.training.evaluation import evaluate_model
from megatron_fp4.training.offline import score_file
from megatron_fp4.weights.source import find_model
from tests.support.grading import reward_file
from tests.support.runs import TINY, read_rows, tiny_config, write_rows


def settings_for(folder, results):
    """Write an eval set from (data source, result) pairs, with a reward that returns the result."""
    rows = [{"prompt": "q", "data_source": source, "result": result} for source, result in results]
    data = write_rows(folder / "test.jsonl", rows)
    function = reward_file(folder, "def score(solution_str, row): return row['result']")
    return f"data.eval={data}", f"reward.function={function}", "eval.samples=2"


def evaluated(folder, results, *settings):
    metrics = evaluate_model(tiny_config(*settings_for(folder, results), *settings))
    return {key.removeprefix("eval/test/"): value for key, value in metrics.items()}


def test_a_shaped_reward_is_not_taken_for_accuracy(tmp_path):
    shaped = {"score": 0.1, "acc": 0}
    metrics = evaluated(tmp_path, [("a", shaped), ("b", shaped)])
    for scope in ("", "sources/a/", "sources/b/"):
        found = [metrics[scope + key] for key in ("pass@2", "avg@2", "parts/acc", "reward")]
        assert found == [0, 0, 0, 0.1]


def test_a_response_without_the_accuracy_part_is_a_miss_if_others_have_it(tmp_path):
    metrics = evaluated(tmp_path, [("a", {"score": 1, "acc": 1}), ("a", 0.1)])
    assert (metrics["pass@2"], metrics["avg@2"]) == (0.5, 0.5)


def test_each_source_is_reported_and_a_failed_grading_is_a_miss(tmp_path):
    results = [("a", {"score": 3, "correct": True}), ("b", 1), ("b", -1), ("b", None)]
    metrics = evaluated(tmp_path, results)
    assert [metrics[key] for key in ("pass@2", "avg@2", "errors", "reward")] == [0.5, 0, 0.25, 0.5]
    assert (metrics["sources/a/avg@2"], metrics["sources/a/errors"]) == (1, 0)
    assert (metrics["sources/b/pass@2"], metrics["sources/b/errors"]) == (1 / 3, 1 / 3)


def test_accuracy_part_selects_another_part_and_refuses_an_unknown_one(tmp_path):
    results = [("a", {"score": 1, "acc": 1, "strict": 0})]
    assert evaluated(tmp_path, results, "reward.accuracy_part=strict")["pass@2"] == 0
    with pytest.raises(UserError, match=r"'stirct', but the reward's parts are \['acc', 'strict'"):
        evaluated(tmp_path, results, "reward.accuracy_part=stirct")


def test_eval_writes_every_response_in_a_file_that_score_reads(tmp_path):
    settings = settings_for(tmp_path, [("a", {"score": 2, "acc": 1}), ("b", None)])
    output = tmp_path / "responses.jsonl"
    app(["eval", *TINY, *settings, "--output", str(output)], standalone_mode=False)
    rows = read_rows(output)
    found = [(r["set"], r["data_source"], r["reward"], r["parts"], r["advantage"]) for r in rows]
    assert found == [("test", "a", 2, {"acc": 1}, 0)] * 2 + [("test", "b", 0, {}, None)] * 2
    assert "returned None" in rows[3]["error"]
    score_file(tiny_config(), output, tmp_path / "scored.jsonl")
    assert read_rows(tmp_path / "scored.jsonl") == rows


@pytest.mark.parametrize("fault", ["positions", "cache", "encoding"])
def test_a_row_that_could_not_be_evaluated_is_refused_before_step_1(fault, tmp_path):
    positions = find_model(tiny_config().model).architecture.max_positions
    prompt, cause, *settings = {
        "positions": ("7" * positions, f"{positions} positions"),
        "cache": ("77=", "KV cache", "eval.max_new_tokens=2000", "rollout.kv_cache_gb=2e-4"),
        "encoding": ("why?", "no tokens for"),
    }[fault]
    data = write_rows(tmp_path / "test.jsonl", [{"prompt": "7="}, {"prompt": prompt}])
    run = (f"run.dir={tmp_path / 'run'}", f"data.eval={data}", "model.tokenizer=digits")
    with pytest.raises(UserError, match=rf"test\.jsonl, line 2: .*{cause}"):
        train(tiny_config(*run, "run.steps=1", *settings))
    assert not (tmp_path / "run/metrics.jsonl").exists()
