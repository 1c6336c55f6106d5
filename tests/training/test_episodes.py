"""Each command that samples, run with episodes in real workers."""

import json

import numpy as np
import pytest

from megatron_fp4 import load_config
from megatron_fp4.diagnostics.align.command import align
from megatron_fp4.diagnostics.doctor.command import examine
from megatron_fp4.diagnostics.doctor.quantization import quantization_report
from megatron_fp4.errors import UserError
from megatron_fp4.export.responses import read_prompts
from megatron_fp4.tasks.task import open_task
from megatron_fp4.training.algorithms.grpo import train
from megatron_fp4.training.evaluation import evaluate_model
from megatron_fp4.training.offline import generate_file, score_file
from megatron_fp4.weights.source import find_model
from tests.support.chat_templates import PLAIN, chat_tokenizer
from tests.support.episodes import AGENTS, CONVERSING
from tests.support.resuming import assert_same_run
from tests.support.runs import ROOT, read_rows, tiny_config, write_rows

SCRIPTED = f"rollout.episode={AGENTS}:obey"


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}?"} for n in range(4)])


def config_for(data, *settings):
    return tiny_config(
        f"data.train={data}", "reward.function=math", "reward.timeout_s=60", *settings
    )


def test_a_resumed_run_with_random_delays_equals_an_unbroken_one(tmp_path, prompts, monkeypatch):
    def run(name, steps):
        settings = (f"run.dir={tmp_path / name}", f"run.steps={steps}", "run.rollouts_every=1")
        train(config_for(prompts, *CONVERSING, "algorithm.kl_coef=0.1", *settings))
        return read_rows(tmp_path / name / f"rollouts/step-{steps:06}.jsonl")

    rows = run("unbroken", 2)
    monkeypatch.setenv("MOST_DELAY_S", "0.1")
    run("resumed", 1)
    assert run("resumed", 2) == rows
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", 2)

    last = read_rows(tmp_path / "resumed/metrics.jsonl")[-1]
    sampled = sum(sum(row.get("response_mask", [1] * len(row["logprobs"]))) for row in rows)
    assert last["mismatch/tokens"] == last["rollout/tokens"] == sampled
    assert sampled < sum(len(row["response_ids"]) for row in rows)
    assert last["mismatch/max_abs"] == 0 < last["time/episode_wait"]
    assert last["rollout/turns"] == np.mean([row["turns"] for row in rows]) > 1


def test_generate_score_and_align_agree_on_episodes(tmp_path, prompts):
    config = config_for(prompts, *CONVERSING, "rollout.prompts_per_step=1")
    generate_file(config, str(prompts), tmp_path / "sampled.jsonl")
    score_file(config, tmp_path / "sampled.jsonl", tmp_path / "scored.jsonl")
    rows = read_rows(tmp_path / "sampled.jsonl")
    assert rows == read_rows(tmp_path / "scored.jsonl")
    longest = max(rows, key=lambda row: row["turns"])
    assert [logprob != 0 for logprob in longest["logprobs"]] == longest["response_mask"]

    comparison = align(config, tmp_path / "report").comparison
    assert comparison.equal
    assert comparison.gap.tokens < sum(len(r.response_ids) for r in comparison.rollouts)


def test_an_episode_of_one_reply_gives_the_same_tokens_as_a_single_turn(tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "1?", "script": "await chat.reply()"}])
    generate_file(config_for(data), str(data), tmp_path / "plain.jsonl")
    generate_file(config_for(data, SCRIPTED), str(data), tmp_path / "episode.jsonl")
    (plain,), (episode,) = (read_rows(tmp_path / f"{n}.jsonl") for n in ("plain", "episode"))
    assert plain.items() < episode.items()
    assert episode["response_mask"] == [1] * len(plain["response_ids"])


def test_the_reward_function_grades_the_last_reply_if_the_episode_returns_none(tmp_path):
    two_turns = "await chat.reply(3)\nchat.add('user', '!')\nawait chat.reply(1)\n"
    scripts = [two_turns + "return None", two_turns + "return 9", "1 / 0"]
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "1?", "script": s} for s in scripts])
    reward = f"reward.function={AGENTS}:last_reply_length"
    settings = (f"run.dir={tmp_path / 'run'}", "run.steps=1", "run.rollouts_every=1")
    train(config_for(data, SCRIPTED, reward, "rollout.max_new_tokens=9", *settings))
    rows = read_rows(tmp_path / "run/rollouts/step-000001.jsonl")
    left, graded, failed = ([row for row in rows if row["row"] == n] for n in range(3))
    assert [row["reward"] for row in left] == [len(r["transcript"][-1]["content"]) for r in left]
    assert {row["parts"]["messages"] for row in left} == {3}
    assert {row["reward"] for row in graded} == {9}
    assert {(row["reward"], len(row["response_ids"])) for row in failed} == {(0, 0)}


def test_a_prompt_that_outgrows_the_kv_cache_fails_only_its_own_episode(tmp_path):
    script = "chat.add('user', 'x' * {})\nawait chat.reply()\nreturn 1"
    data = write_rows(
        tmp_path / "in.jsonl", [{"prompt": "1?", "script": script.format(n)} for n in (118, 119)]
    )
    three_pages = f"rollout.kv_cache_gb={3 * 2 * 2 * 64 * 2 * 16 * 2 / 2**30}"
    config = config_for(data, SCRIPTED, three_pages, "data.max_prompt_tokens=999")
    generate_file(config, str(data), tmp_path / "out.jsonl")
    fitting, long = read_rows(tmp_path / "out.jsonl")
    assert (fitting["reward"], len(fitting["prompt_ids"] + fitting["response_ids"])) == (1, 128)
    assert "123 tokens, and 122 fit" in long["error"]


def test_generate_writes_no_file_if_every_episode_fails(tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "1?", "script": "1 / 0"}])
    with pytest.raises(UserError, match="Every episode failed: ZeroDivisionError"):
        generate_file(config_for(data, SCRIPTED), str(data), tmp_path / "out.jsonl")


def test_eval_gives_a_trl_reward_the_environments(tmp_path):
    data = write_rows(tmp_path / "counts.jsonl", [{"prompt": "Count.", "start": n} for n in (1, 4)])
    settings = (f"rollout.environment={AGENTS}:Counter", f"reward.function={AGENTS}:doubled_counts")
    metrics = evaluate_model(config_for(data, f"data.eval={data}", "eval.samples=2", *settings))
    assert (metrics["eval/counts/reward"], metrics["eval/counts/turns"]) == (5, 1)


def test_an_environment_writes_the_prompt_and_its_reward_is_added_to_the_functions(
    tmp_path, capsys
):
    rows = [{}, {"prompt": [{"role": "user", "content": ""}]}, {"prompt": "Go. "}, {"is_mute": 1}]
    data = write_rows(tmp_path / "tasks.jsonl", rows)
    settings = (f"rollout.environment={AGENTS}:SelfTaught", f"reward.function={AGENTS}:counts_left")
    config = config_for(data, f"data.eval={data}", "eval.samples=1", "reward.workers=1", *settings)
    evaluate_model(config, tmp_path / "out.jsonl")
    *played, mute = read_rows(tmp_path / "out.jsonl")
    prompts = [bytes(row["prompt_ids"]) for row in played]
    assert prompts == [b"Count to 9.", b"Count to 9.", b"Go. Count to 9."]
    assert [(row["reward"], row["parts"]) for row in played] == [(7.2, {"typed": 1})] * 3
    assert "the row has no prompt" in mute["error"]
    warnings = capsys.readouterr().err
    assert "does not show the model its tools" in warnings
    assert "chat_template_args" not in warnings


def test_doctor_plays_the_episodes(tmp_path):
    script = "await chat.reply(1)\nchat.add('user', 'Again.')\nawait chat.reply(1)"
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "1?", "script": script}])
    sizes = ("rollout.prompts_per_step=1", "rollout.group_size=3", "rollout.max_new_tokens=20")
    config = config_for(data, SCRIPTED, "reward.workers=1", f"run.dir={tmp_path}", *sizes)
    assert "All 6 sampled log-probs equal" in examine(config)
    assert quantization_report(config).tokens == 6


def test_an_export_is_calibrated_on_prompts_that_show_the_tools(tmp_path, prompts):
    chat_tokenizer(PLAIN).save(tmp_path / "chat")
    tools = f"rollout.tools={AGENTS}:add"
    config = config_for(
        prompts, tools, "data.max_prompt_tokens=400", f"model.tokenizer={tmp_path / 'chat'}"
    )
    source = find_model(config.model)
    with open_task(config, source, samples=False, grades=False) as task:
        (prompt,) = read_prompts(task, 1)
    assert "Add two numbers." in source.tokenizer.decode(prompt.ids)


@pytest.mark.slow
def test_granite_calls_the_calculator_and_uses_its_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "What is 48271 * 3917?"}])
    settings = ["precision.recipe=bf16", "rollout.temperature=0", "rollout.max_new_tokens=110"]
    config = load_config("examples/granite-gsm8k-calculator.yaml", settings)
    generate_file(config, str(data), tmp_path / "out.jsonl")
    (row,) = read_rows(tmp_path / "out.jsonl")
    _, output, answer = row["transcript"]
    assert output["content"] == str(48271 * 3917), json.dumps(row["transcript"])
    assert output["content"] in answer["content"].replace(",", "")


@pytest.mark.slow
def test_the_guessing_game_is_won_more_often_than_a_blind_player_can(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    train(load_config("examples/guessing-game.yaml", [f"run.dir={tmp_path}"]))
    assert (
        np.mean([row["reward/mean"] for row in read_rows(tmp_path / "metrics.jsonl")[-10:]]) > 0.55
    )
