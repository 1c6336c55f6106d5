import math

import pytest

from megatron_fp4 import UserError
from megatron_fp4.chat import load_tokenizer
from megatron_fp4.training.algorithms.sft import sft
from megatron_fp4.workers.pool import Pool
from tests.support.episodes import AGENTS
from tests.support.runs import read_rows, tiny_config, write_rows


def test_the_loss_falls_from_chance_and_the_sampler_then_answers_and_stops(tmp_path):
    task = ("model.tokenizer=digits", "data.eval=task:next-digit", "reward.function=exact")
    training = ("model.init_std=0.02", "rollout.prompts_per_step=10", "run.steps=30")
    sft(tiny_config(f"run.dir={tmp_path}", *task, *training, "eval.temperature=0"))
    first, *_, last = read_rows(tmp_path / "metrics.jsonl")
    assert first["train/loss"] == pytest.approx(math.log(13), abs=0.3)
    assert last["train/loss"] < 0.1
    assert (last["eval/next-digit/avg@1"], last["eval/next-digit/length"]) == (1, 2)


def test_a_row_without_a_reply_is_refused_with_its_number(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a question"}])
    with pytest.raises(UserError, match=r"Row 1 has no text to train on\. Set data\.response_key"):
        sft(tiny_config(f"run.dir={tmp_path / 'run'}", f"data.train={data}"))


def test_the_loss_covers_the_unmasked_replies_and_nothing_between_them(tmp_path):
    load_tokenizer("bytes").save(tmp_path / "chat")
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    (tmp_path / "chat" / "chat_template.jinja").write_text(template)

    def loss(*masks):
        messages = []
        for question, answer, mask in zip(["a", "long"], ["b", "cd"], masks, strict=True):
            reply = {"role": "assistant", "content": answer, "step_loss_mask": mask}
            messages += [{"role": "user", "content": question}, reply]
        data = write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])
        run = tmp_path / "run{}{}".format(*masks)
        chat = f"model.tokenizer={tmp_path / 'chat'}"
        sft(tiny_config(f"run.dir={run}", f"data.train={data}", chat, "run.steps=1"))
        return read_rows(run / "metrics.jsonl")[0]["train/loss"]

    # With their EOS, the replies have two and three tokens.
    first, second = loss(1, 0), loss(0, 1)
    assert first != pytest.approx(second)
    assert loss(1, 1) == pytest.approx((2 * first + 3 * second) / 5)


def test_a_rerun_with_skip_bad_rows_passes_a_row_that_cannot_be_encoded(tmp_path):
    rows = [{"prompt": "1=", "completion": text} for text in ["2", "two", "2"]]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    settings = (f"run.dir={tmp_path / 'run'}", f"data.train={data}", "model.tokenizer=digits")
    settings += (
        "data.shuffle=false",
        "rollout.prompts_per_step=1",
        "run.steps=2",
        "run.save_every=1",
    )
    with pytest.raises(UserError, match=r"rows\.jsonl, line 2: .*data\.skip_bad_rows=true"):
        sft(tiny_config(*settings))
    sft(tiny_config(*settings, "data.skip_bad_rows=true"))
    metrics = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert [row["data/epoch"] for row in metrics] == [1 / 3, 1]


@pytest.mark.parametrize(
    ("settings", "programs"),
    [
        ((), []),
        ((f"rollout.episode={AGENTS}:converse",), []),
        (("data.eval=task:next-digit",), ["RewardProgram"]),
        (
            ("data.eval=task:next-digit", f"rollout.episode={AGENTS}:converse"),
            ["EpisodeProgram", "RewardProgram"],
        ),
    ],
)
def test_sft_starts_only_the_workers_that_its_evaluation_needs(
    settings, programs, tmp_path, monkeypatch
):
    started, start = [], Pool.__init__

    def record_and_start(pool, config, program):
        started.append(type(program).__name__)
        start(pool, config, program)

    monkeypatch.setattr(Pool, "__init__", record_and_start)
    sft(tiny_config(f"run.dir={tmp_path}", "run.steps=1", "eval.max_prompts=1", *settings))
    assert started == programs
    assert len(read_rows(tmp_path / "metrics.jsonl")) == 1
