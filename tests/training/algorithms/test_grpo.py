import math
from dataclasses import replace
from statistics import fmean

import pytest

from megatron_fp4 import UserError, load_config
from megatron_fp4.rewards import Grade
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.training.evaluation import evaluate_model
from megatron_fp4.training.groups import Group, Response
from megatron_fp4.training.grpo import GRPO, train
from megatron_fp4.training.stopwatch import Stopwatch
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


def test_later_minibatches_are_off_policy_and_not_compared(tmp_path):
    for row in trained(tmp_path, "algorithm.minibatches=3", "rollout.ignore_eos=true"):
        assert (row["mismatch/max_abs"], row["mismatch/tokens"]) == (0, 4 * 6)
        assert row["train/clip_share"] > 0


def test_the_kl_is_to_the_starting_model(tmp_path):
    first, second = trained(tmp_path, "algorithm.kl_coef=0.1")
    assert first["train/kl"] == 0 < second["train/kl"]


def test_a_batch_that_is_all_truncated_gives_a_finite_loss_and_a_warning(tmp_path, capsys):
    rows = trained(tmp_path, "algorithm.mask_truncated=true", "rollout.ignore_eos=true")
    assert [(row["train/loss"], row["train/grad_norm"]) for row in rows] == [(0, 0)] * 2
    assert "Every response was truncated" in capsys.readouterr().err


def test_groups_with_the_same_prompt_have_their_own_noise_and_baseline(tmp_path):
    data = write_rows(tmp_path / "one.jsonl", [{"prompt": "same", "label": "1"}])
    settings = (f"run.dir={tmp_path / 'run'}", f"data.train={data}", "algorithm.scale_by_std=false")
    with open_run(tiny_config(*settings, "rollout.group_size=2")) as run:
        grpo = GRPO(run)
        groups, _ = grpo._sample(1, Stopwatch())
        graded = [with_rewards(groups[0], [0, 1]), with_rewards(groups[1], [10, 14])]
        examples = grpo._examples(graded)
    assert [example.advantage for example in examples] == [-0.5, 0.5, -2, 2]
    assert len({tuple(example.rollout.response_ids) for example in examples}) == 4


def test_the_learner_scores_the_sampled_ids_not_their_text(tmp_path):
    with open_run(tiny_config(f"run.dir={tmp_path}")) as run:
        grpo = GRPO(run)
        (group, *_), _ = grpo._sample(1, Stopwatch())
        encoded = [run.origin.tokenizer.encode(response.text) for response in group.responses]
        assert encoded != [response.rollout.response_ids.tolist() for response in group.responses]
        assert grpo.step(1).metrics["mismatch/max_abs"] == 0


def test_dynamic_sampling_replaces_groups_with_equal_rewards(tmp_path):
    rounds = iter([[[0, 0], [0, 1], [1, 1]], [[1, 1], [2, 0], [3, 0]], [[4, 0]] * 3])
    config = tiny_config(
        f"run.dir={tmp_path}", "rollout.group_size=2", "algorithm.resample_rounds=5"
    )
    with open_run(config) as run:
        sample = run.sample
        run.sample = lambda *arguments: list(map(with_rewards, sample(*arguments), next(rounds)))
        sampled, kept = GRPO(run)._sample(1, Stopwatch())
    assert len(sampled) == 6
    assert [[r.grade.reward for r in group.responses] for group in kept] == [[0, 1], [2, 0], [3, 0]]


def test_dynamic_sampling_can_filter_on_a_part(tmp_path):
    source = "def score(response_ids): return {'score': sum(response_ids), 'acc': 0}"
    settings = (f"reward.function={reward_file(tmp_path, source)}", "algorithm.resample_rounds=1")
    settings += ("rollout.ignore_eos=true", "rollout.max_new_tokens=2", "run.steps=1")
    [on_score] = trained(tmp_path / "score", *settings)
    [on_part] = trained(tmp_path / "acc", *settings, "algorithm.resample_on=acc")
    assert (on_score["rollout/tokens"], on_part["rollout/tokens"]) == (24, 48)
    with pytest.raises(UserError, match=r"algorithm\.resample_on is 'ac'"):
        trained(tmp_path / "typo", *settings, "algorithm.resample_on=ac")


def test_a_failed_grading_is_counted_but_in_no_baseline_loss_or_mean(tmp_path):
    source = "def score(response_ids): return -1 if response_ids[0] % 4 else 1 / 0"
    settings = (f"reward.function={reward_file(tmp_path, source)}", "algorithm.kl_coef=0.1")
    [row] = trained(tmp_path / "run", *settings, "run.steps=1", "run.rollouts_every=1")
    rollouts = read_rows(tmp_path / "run/rollouts/step-000001.jsonl")
    failed = [rollout["response_ids"][0] % 4 == 0 for rollout in rollouts]
    assert 0 < row["reward/errors"] == fmean(failed)
    assert [rollout["advantage"] for rollout in rollouts] == [None if f else 0 for f in failed]
    assert (row["reward/mean"], row["train/grad_norm"]) == (-1, 0)
    with open_run(tiny_config(f"run.dir={tmp_path / 'again'}", *settings)) as run:
        grpo = GRPO(run)
        assert [e.masked for e in grpo._examples(grpo._sample(1, Stopwatch())[1])] == failed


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


def test_a_column_that_the_reward_needs_is_missed_before_the_first_rollout(tmp_path):
    function = reward_file(tmp_path, "def score(completions, solution): ...")
    with pytest.raises(UserError, match="takes solution"):
        trained(tmp_path / "run", f"reward.function={function}")
    assert not (tmp_path / "run").exists()


def test_sequences_without_an_advantage_are_left_out_of_the_update(tmp_path):
    function = reward_file(tmp_path, "def score(solution_str): return 1")
    settings = (f"reward.function={function}", "rollout.ignore_eos=true", "run.steps=1")
    [row] = trained(tmp_path / "run", *settings, "learner.micro_batch_tokens=8")
    assert (row["rollout/tokens"], row["mismatch/tokens"]) == (12 * 6, 6)


def test_the_length_penalty_ends_where_the_models_positions_do(tmp_path, capsys):
    positions = find_model(tiny_config().model).architecture.max_positions
    limit = (f"rollout.max_new_tokens={10 * positions}", "reward.overlong_tokens=100")
    settings = (*limit, "algorithm.scale_by_std=false", "rollout.kv_cache_gb=0.1")
    with open_run(tiny_config(f"run.dir={tmp_path}", *settings)) as run:
        [prompt] = run.prompts.take(1)
        room = positions - len(prompt.ids)
        rollouts = [Rollout(prompt.ids, [0] * n) for n in (room - 100, room - 50, room)]
        group = Group(prompt, [Response(rollout, "", Grade(1.0)) for rollout in rollouts])
        assert GRPO(run)._advantages(group) == [0.5, 0, -0.5]
    assert f"goes past the model's {positions} positions" in capsys.readouterr().err


def test_evaluation_leaves_the_training_numbers_unchanged(tmp_path):
    evaluation = ("data.eval=task:next-digit", "eval.samples=3", "eval.top_p=0.8")
    settings = (*evaluation, "eval.max_new_tokens=4")
    plain, evaluated = trained(tmp_path / "a"), trained(tmp_path / "b", *settings, "eval.every=1")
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
