"""Where a turn ends, and what is made of it, in whole commands."""

import math

import pytest

from megatron_fp4.errors import UserError
from megatron_fp4.training.algorithms.sft import sft
from megatron_fp4.training.offline import generate_file
from tests.support.call_templates import writing_calls
from tests.support.chat_templates import chat_tokenizer
from tests.support.episodes import AGENTS
from tests.support.runs import read_rows, tiny_config, write_rows

SETTINGS = ("model.tokenizer=digits", "model.layers=1", "rollout.max_new_tokens=40")


def generate(tmp_path, rows, *settings):
    data, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    generate_file(tiny_config(*SETTINGS, "reward.workers=1", *settings), str(data), output)
    return read_rows(output)


def test_generate_and_evaluation_end_at_rollout_stop_and_sft_learns_the_generated_rows(tmp_path):
    every_token = "rollout.stop=[" + ", ".join(f"'{char}'" for char in "0123456789+=") + "]"
    rows = generate(tmp_path, [{"prompt": "1+2=", "answer": "no digits"}] * 4, every_token)
    assert [(len(row["response_ids"]), row["finish_reason"]) for row in rows] == [(1, "stop")] * 4

    data = (f"data.train={tmp_path / 'out.jsonl'}", "data.eval=task:next-digit")
    run = (f"run.dir={tmp_path / 'run'}", "run.steps=1", "rollout.prompts_per_step=4")
    sft(tiny_config(*SETTINGS, *data, *run, every_token, "reward.function=exact"))
    metrics = {
        k: v for row in read_rows(tmp_path / "run" / "metrics.jsonl") for k, v in row.items()
    }
    sampled_loss = -math.fsum(row["logprobs"][0] for row in rows) / 4
    assert metrics["train/loss"] == pytest.approx(sampled_loss)
    assert metrics["eval/next-digit/length"] == 1


def test_a_replys_own_stop_strings_add_to_those_of_the_config(tmp_path):
    script = "await chat.reply(stop=['1', '2'])\nawait chat.reply()"
    episode = (f"rollout.episode={AGENTS}:obey", "rollout.ignore_eos=true", "rollout.stop=3")
    rows = generate(tmp_path, [{"prompt": "1=", "script": script}] * 6, *episode)
    first, second = zip(*([m["content"] for m in row["transcript"]] for row in rows), strict=True)
    assert not set("123") & {char for text in first for char in text[:-1]}
    assert {"3"} < {text[-1] for text in first} <= set("123")
    assert not any("3" in text[:-1] for text in second)
    assert any("1" in text[:-1] for text in second)


@pytest.mark.parametrize("tools_of", ["config", "row"])
def test_tools_under_an_unknown_call_format_are_refused_before_sampling(tools_of, tmp_path):
    chat_tokenizer(writing_calls("<run>{{ calls[0].name }}</run>")).save(tmp_path / "chat")
    row = {"prompt": "1=", "tools": [{"name": "add"}] if tools_of == "row" else None}
    setting = f"episode={AGENTS}:obey" if tools_of == "row" else f"tools={AGENTS}:add"
    with pytest.raises(UserError, match="unknown format"):
        generate(tmp_path, [row], f"model.tokenizer={tmp_path / 'chat'}", f"rollout.{setting}")
