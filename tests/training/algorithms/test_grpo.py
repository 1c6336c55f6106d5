import math
from dataclasses import replace
from statistics import fmean

import pytest

from megatron_fp4 import UserError, load_config
from megatron_fp4.rewards import Grade, Response
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.tasks.groups import Group
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.training.algorithms.grpo import GRPO, train
from megatron_fp4.training.evaluation import evaluate_model
from megatron_fp4.training.trainer import open_run
from megatron_fp4.weights.source import find_model
from tests.support.grading import reward_file
from tests.support.runs import ROOT, read_rows, tiny_config, write_rows


def trained(folder, *settings):
    train(tiny_config(f"run.dir={folder}", "run.steps=2", *settings))
    return read_rows(folder / "metrics.jsonl")


def with_rewards(group, rewards):
    pairs = zip(group.responses, rewards, strict=True)
    return replace(
        group, responses=[replace(r, grade=replace(r.grade, reward=x)) for r, x in pairs]
    )


def test_the_quickstart_learns_with_no_mismatch(tmp_path):
    train(load_config(ROOT / "examples/quickstart.yaml", [f"run.dir={tmp_path}"]))
    rows = read_rows(tmp_path / "metrics.jsonl")
    rewards = [row["reward/mean"] for row in rows]
    assert [row["step"] for row in rows] == list(range(1, 101))
    assert all(row["mismatch/max_abs"] == 0 and row["mismatch/tokens"] >= 160 for row in rows)
    # Any constant answer earns 0.1.
    assert fmean(rewards[-5:]) > max(fmean(rewards[:5]) + 0.3, 0.5)


def test_later_minibatches_are_off_policy_and_left_out_of_the_mismatch(tmp_path):
    for row in trained(tmp_path, "algorithm.minibatches=3", "rollout.ignore_eos=true"):
        assert (row["mismatch/max_abs"], row["mismatch/tokens"]) == (0, 4 * 6)
        assert row["train/clip_share"] > 0


def test_the_kl_penalty_is_measured_against_the_starting_model(tmp_path):
    first, second = trained(tmp_path, "algorithm.kl_coef=0.1", "reference.recipe=nvfp4")
    assert first["train/kl"] == 0 < second["train/kl"]


def test_a_batch_that_is_all_truncated_gives_a_finite_loss_and_a_warning(tmp_path, capsys):
    rows = trained(tmp_path, "algorithm.mask_truncated=true", "rollout.ignore_eos=true")
    assert [(row["train/loss"], row["train/grad_norm"]) for row in rows] == [(0, 0)] * 2
    assert "Every response was truncated" in capsys.readouterr().err


def test_groups_with_the_same_prompt_have_their_own_noise_and_baseline(tmp_path):
    data = write_rows(tmp_path / "one.jsonl", [{"prompt": "same", "label": "1"}])
    settings = (f"run.dir={tmp_path / 'run'}", f"data.train={data}", "algorithm.scale_by_std=false")
    with open_run(tiny_config(*settings, "rollout.group_size=2"), GRPO) as run:
        grpo = GRPO(run)
        groups, _ = grpo._sample_groups(1, Stopwatch())
        graded = [with_rewards(groups[0], [0, 1]), with_rewards(groups[1], [10, 14])]
        examples = grpo._examples(grpo._shared_advantages(graded))
    assert [example.advantage for example in examples] == [-0.5, 0.5, -2, 2]
    assert len({tuple(example.rollout.response_ids) for example in examples}) == 4


def test_the_learner_scores_the_sampled_ids_not_their_text(tmp_path):
    with open_run(tiny_config(f"run.dir={tmp_path}"), GRPO) as run:
        grpo = GRPO(run)
        (group, *_), _ = grpo._sample_groups(1, Stopwatch())
        encoded = [run.origin.tokenizer.encode(response.text) for response in group.responses]
        assert encoded != [response.rollout.response_ids.tolist() for response in group.responses]
        assert grpo.step(1).metrics["mismatch/max_abs"] == 0


def test_dynamic_sampling_can_filter_on_a_part_of_the_reward(tmp_path):
    source = "def score(response_ids): return {'score': sum(response_ids), 'acc': 0}"
    settings = (f"reward.function={reward_file(tmp_path, source)}", "algorithm.resample_rounds=1")
    settings += ("rollout.ignore_eos=true", "rollout.max_new_tokens=2", "run.steps=1")
    [on_score] = trained(tmp_path / "score", *settings)
    [on_part] = trained(tmp_path / "acc", *settings, "algorithm.resample_on=acc")
    assert (on_score["rollout/tokens"], on_part["rollout/tokens"]) == (24, 48)
    with pytest.raises(UserError, match=r"algorithm\.resample_on is 'ac'"):
        trained(tmp_path / "typo", *settings, "algorithm.resample_on=ac")


@pytest.mark.parametrize(
    ("others", "on_error", "earned"), [(1, "lowest", 0), (-3, "lowest", -3), (1, -0.5, -0.5)]
)
def test_a_failure_earns_the_steps_lowest_reward_and_at_most_0(tmp_path, others, on_error, earned):
    # Only the first row's rewards vary with `others`. The last row's responses all fail.
    source = f"""
def score(response_ids, row):
    assert row["n"] == 0 or (row["n"] == 1 and response_ids[0] % 2)
    return {others} if row["n"] == 0 else 1
"""
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "n": n} for n in range(3)])
    settings = (f"data.train={data}", f"reward.function={reward_file(tmp_path, source)}")
    settings += ("run.steps=1", "run.rollouts_every=1", "rollout.group_size=8")
    chosen = () if on_error == "lowest" else (f"reward.on_error={on_error}",)
    [metrics] = trained(tmp_path / "run", *settings, *chosen)
    rollouts = read_rows(tmp_path / "run/rollouts/step-000001.jsonl")
    mixed, broken = ([r for r in rollouts if r["row"] == n] for n in (1, 2))
    assert {(r["reward"], r["advantage"] > 0) for r in mixed} == {(1, True), (earned, False)}
    assert {(r["reward"], r["advantage"]) for r in broken} == {(earned, None)}
    assert metrics["reward/mean"] == fmean(r["reward"] for r in rollouts)
    assert metrics["train/grad_norm"] > 0


def test_dynamic_sampling_keeps_groups_in_which_some_responses_fail(tmp_path):
    source = (
        "def score(response_ids): return {'score': 1, 'acc': 1} if response_ids[0] % 2 else 1 / 0"
    )
    settings = (f"reward.function={reward_file(tmp_path, source)}", "algorithm.resample_rounds=1")
    settings += ("rollout.group_size=16", "rollout.max_new_tokens=1", "run.steps=1")
    [on_score] = trained(tmp_path / "score", *settings)
    [on_part] = trained(tmp_path / "acc", *settings, "algorithm.resample_on=acc")
    assert on_score["rollout/tokens"] == on_part["rollout/tokens"] == 3 * 16


def test_an_unknown_on_error_is_refused():
    with pytest.raises(UserError, match=r"reward\.on_error='drop': write lowest, skip or a number"):
        tiny_config("reward.on_error=drop")


@pytest.mark.parametrize(
    ("source", "on_error"),
    [
        ("def score(response_ids): return -1 if response_ids[0] % 4 else 1 / 0", "skip"),
        ("def score(completion_ids): return [-1 if c[0] % 4 else None for c in completion_ids]", 5),
    ],
)
def test_a_skipped_failure_and_trls_none_are_left_out_of_the_baseline_loss_and_mean(
    source, on_error, tmp_path
):
    settings = (f"reward.function={reward_file(tmp_path, source)}", "algorithm.kl_coef=0.1")
    settings += (f"reward.on_error={on_error}", "reference.recipe=nvfp4")
    [row] = trained(tmp_path / "run", *settings, "run.steps=1", "run.rollouts_every=1")
    rollouts = read_rows(tmp_path / "run/rollouts/step-000001.jsonl")
    failed = [rollout["response_ids"][0] % 4 == 0 for rollout in rollouts]
    assert 0 < row["reward/errors"] == fmean(failed)
    assert [rollout["advantage"] for rollout in rollouts] == [None if f else 0 for f in failed]
    assert (row["reward/mean"], row["train/grad_norm"]) == (-1, 0)
    with open_run(tiny_config(f"run.dir={tmp_path / 'again'}", *settings), GRPO) as run:
        grpo = GRPO(run)
        advantages = grpo._shared_advantages(grpo._sample_groups(1, Stopwatch())[1])
        assert [example.masked for example in grpo._examples(advantages)] == failed


def test_rows_reach_a_users_reward_unchanged_and_need_no_gold_answer(tmp_path):
    golds = ["def f():\n#### tests end", None, 5]
    rows = [{"prompt": "q", "reward_model": {"ground_truth": gold}} for gold in golds]
    source = f"def score(solution_str, ground_truth): return {golds}.index(ground_truth)"
    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"
    settings = (data, f"reward.function={reward_file(tmp_path, source)}", "run.rollouts_every=2")
    trained(tmp_path / "run", *settings)
    [written] = (tmp_path / "run/rollouts").iterdir()
    found = sorted((row["row"], row["reward"], row["gold"]) for row in read_rows(written))[::4]
    assert found == [(number, number, gold) for number, gold in enumerate(golds)]


def test_a_missing_reward_column_is_refused_before_the_first_rollout(tmp_path):
    function = reward_file(tmp_path, "def score(completions, solution): ...")
    with pytest.raises(UserError, match="takes solution"):
        trained(tmp_path / "run", f"reward.function={function}")
    assert not (tmp_path / "run").exists()


def test_the_length_penalty_peaks_at_the_models_last_position(tmp_path, capsys):
    positions = find_model(tiny_config().model).architecture.max_positions
    limit = (f"rollout.max_new_tokens={10 * positions}", "reward.overlong_tokens=100")
    settings = (*limit, "algorithm.scale_by_std=false", "rollout.kv_cache_gb=0.1")
    with open_run(tiny_config(f"run.dir={tmp_path}", *settings), GRPO) as run:
        [prompt] = run.mix.streams[""].take(1)
        room = positions - len(prompt.ids)
        rollouts = [Rollout(prompt.ids, [0] * n) for n in (room - 100, room - 50, room)]
        group = Group(prompt, [Response(prompt, rollout, "", Grade(1.0)) for rollout in rollouts])
        assert GRPO(run)._advantages(group) == [0.5, 0, -0.5]
    assert f"goes past the model's {positions} positions" in capsys.readouterr().err


def test_evaluation_leaves_the_training_numbers_unchanged(tmp_path):
    evaluation = ("data.eval=task:next-digit", "eval.samples=3", "eval.top_p=0.8")
    settings = (*evaluation, "eval.max_new_tokens=4")
    assert load_config().eval.at_start
    plain = trained(tmp_path / "a")
    baseline, *evaluated = trained(tmp_path / "b", *settings, "eval.every=1", "eval.at_start=true")
    assert baseline == {"step": 0, **evaluate_model(tiny_config(*settings))}
    for before, after in zip(plain, evaluated, strict=True):
        assert all(
            after[key] == x for key, x in before.items() if key.startswith(("reward", "train"))
        )
        assert 0 < after["eval/next-digit/avg@3"] < after["eval/next-digit/pass@3"] <= 1
    alone = evaluate_model(tiny_config(*settings, f"model.path={tmp_path / 'b'}"))
    assert alone == {key: x for key, x in evaluated[-1].items() if key.startswith("eval/")}
    assert math.isclose(alone["eval/next-digit/length"], 4, abs_tol=0.5)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("rollout.top_p=0.9", "biases the gradient"),
        ("rollout.top_k=20", "biases the gradient"),
        ("rollout.temperature=0", "all the same"),
        ("rollout.group_size=1", "its own baseline"),
        ("algorithm.minibatches=13", "12 responses"),
        ("algorithm.tis_cap=2", "are equal"),
    ],
)
def test_settings_that_cannot_train_are_refused_with_the_reason(tmp_path, setting, reason):
    with pytest.raises(UserError, match=reason):
        trained(tmp_path, setting)
