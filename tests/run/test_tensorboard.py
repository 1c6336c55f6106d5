import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from megatron_fp4.run.tensorboard import TensorBoardWriter
from megatron_fp4.training.algorithms.grpo import train
from tests.support.episodes import CONVERSING
from tests.support.runs import read_rows, tiny_config, write_rows

PROMPT = "**not bold** <b>"


def logged_run(folder, *overrides):
    data = write_rows(folder / "rows.jsonl", [{"prompt": PROMPT, "label": "1"}])
    settings = (f"data.train={data}", f"data.eval={data}", "eval.max_new_tokens=2", "run.steps=2")
    train(tiny_config(f"run.dir={folder / 'run'}", *settings, *overrides))
    events = EventAccumulator(str(folder / "run/tensorboard"), {"histograms": 0}).Reload()
    return events, read_rows(folder / "run/metrics.jsonl")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return logged_run(tmp_path_factory.mktemp("board"))


def text_of(events, tag):
    return events.Tensors(tag)[0].tensor_proto.string_val[0]


@pytest.mark.parametrize(
    "name",
    [
        "reward/mean",
        "reward/zero_variance_groups",
        "rollout/length_mean",
        "rollout/truncated",
        "train/entropy",
        "train/clip_share",
        "train/grad_norm",
        "experts/max_load",
        "fp4/expert_input_saturation",
        "fp4/activation_underflow",
        "time/rollout",
        "time/update",
        "speed/rollout",
        "memory/peak_gib",
    ],
)
def test_tensorboard_scalars_equal_those_in_metrics_jsonl(run, name):
    events, rows = run
    expected = {row["step"]: pytest.approx(row[name], rel=1e-6) for row in rows}
    assert {event.step: event.value for event in events.Scalars(name)} == expected


def test_the_mismatch_histogram_counts_every_compared_token(run):
    events, rows = run
    counts = [event.histogram_value.num for event in events.Histograms("mismatch/gap")]
    assert counts == [row["mismatch/tokens"] for row in rows]


def test_a_sample_is_a_code_block_so_that_markdown_leaves_it_alone(run):
    assert text_of(run[0], "samples/0/text_summary").decode().startswith(f"    prompt: {PROMPT}")


def test_no_line_break_or_blank_line_lets_a_sample_out_of_its_code_block(tmp_path):
    gaps = ["\n\n\xa0\n", "\n\n\xa0", "\n\n\u3000\n", "\r\r", "\n\n\f", "\n\n\x00\n", "\n\n```\n"]
    writer = TensorBoardWriter(tmp_path)
    writer.write(1, {}, {}, [{"response": f"a{gap}![x](image.png) <b>"} for gap in gaps])
    writer.close()
    events = EventAccumulator(str(tmp_path)).Reload()
    for index in range(len(gaps)):
        html = markdown_to_safe_html(text_of(events, f"samples/{index}/text_summary"))
        assert re.findall("<[^>]*>", html) == ["<pre>", "<code>", "</code>", "</pre>"]
        assert "![x](image.png)" in html


def test_every_chart_of_the_dashboard_has_data_in_a_run_of_episodes(tmp_path):
    events, _ = logged_run(tmp_path, *CONVERSING, "reward.timeout_s=60", "run.steps=1")
    layout = Layout.FromString(text_of(events, "custom_scalars__config__"))
    patterns = [tag for part in layout.category for c in part.chart for tag in c.multiline.tag]
    assert len(patterns) > 10
    assert [p for p in patterns if not any(re.match(p, t) for t in events.Tags()["scalars"])] == []
