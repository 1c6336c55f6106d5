import json
from html.parser import HTMLParser

import pytest

from megatron_fp4 import UserError
from megatron_fp4.cli.arguments import app
from megatron_fp4.diagnostics.align.command import align
from megatron_fp4.diagnostics.align.switches import Switch
from megatron_fp4.training.offline import generate_file
from tests.support.runs import TINY, read_rows, run_cli, tiny_config, write_rows

MARKUP = '</pre><script>alert(1)</script><img src="x">&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def read_report(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    prompts = write_rows(folder / "prompts.jsonl", [{"prompt": "one"}, {"prompt": "another"}])
    generate_file(tiny_config(), str(prompts), folder / "rows.jsonl")
    return folder / "rows.jsonl"


def test_align_exits_0_when_sampler_and_learner_are_equal(tmp_path, capsys):
    with pytest.raises(SystemExit) as exit_:
        app(["align", "--report", str(tmp_path), *TINY])
    assert exit_.value.code == 0
    assert "bit for bit" in capsys.readouterr().out
    report = read_report(tmp_path)
    assert (report["equal"], report["first_difference"]) == (True, None)
    assert report["gap"]["max_abs"] == 0 < report["tapped_tokens"]


def test_a_switch_exits_3_and_is_located_in_the_terminal_html_and_json(tmp_path):
    switch = ("--switch", "accumulation", "--from-layer", 1)
    result = run_cli("align", "--report", tmp_path, *switch, *TINY, check=False)
    assert result.returncode == 3
    assert "layer 1, operator down" in result.stdout
    assert "layer 1, operator down" in Page(tmp_path / "report.html").text
    assert read_report(tmp_path)["first_difference"] == {"layer": 1, "operator": "down"}


def test_the_naive_recipe_differs_in_its_first_layer(tmp_path):
    report = align(tiny_config("precision.recipe=naive-nvfp4"), tmp_path)
    assert report.trace.first_difference.layer == 0
    assert report.comparison.gap.mean_abs > 0.01


def test_an_input_file_is_equal_until_one_logprob_is_edited(generated, tmp_path):
    assert align(tiny_config(), tmp_path, generated).comparison.equal
    rows = read_rows(generated)
    rows[1]["logprobs"][2] -= 0.5
    report = align(tiny_config(), tmp_path, write_rows(tmp_path / "moved.jsonl", rows))
    gap = read_report(tmp_path)["gap"]
    assert (gap["differing"], gap["max_abs"]) == (1, 0.5)
    assert "another engine" in report.finding()


def test_the_html_report_is_self_contained_and_escapes_model_text(tmp_path):
    ids = list(MARKUP.encode())
    row = {"prompt_ids": ids, "response_ids": ids[:20], "logprobs": [-1] * 19 + [float("nan")]}
    align(tiny_config(), tmp_path, write_rows(tmp_path / "<img>.jsonl", [row]))
    page = Page(tmp_path / "report.html")
    assert MARKUP + MARKUP[:20] in page.text
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    assert "NaN" not in (tmp_path / "report.json").read_text()


@pytest.mark.parametrize(
    ("setting", "switch", "message"),
    [
        ("precision.recipe=nvfp4", Switch("rounding", 2), "Choose from 0 to 1"),
        ("precision.recipe=bf16", Switch("rounding"), "no layer from 0 on quantises"),
        ("precision.bf16_last_layers=1", Switch("scale-domain", 1), "not kept in BF16"),
        ("precision.recipe=naive-nvfp4", Switch("composition"), "differ already"),
    ],
)
def test_a_switch_that_would_show_nothing_is_refused(tmp_path, setting, switch, message):
    with pytest.raises(UserError, match=message):
        align(tiny_config(setting), tmp_path, switch=switch)
