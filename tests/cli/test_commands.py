import subprocess
import sys

import pytest

from megatron_fp4 import UserError, train
from megatron_fp4.cli.arguments import start_up_for_model
from megatron_fp4.training.offline import generate_file, score_file
from tests.support.grading import reward_file
from tests.support.runs import environment, read_rows, run_cli, tiny_config, write_rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "rollout.groupsize=4"], "Did you mean rollout.group_size?"),
        (["train", "run.steps=many"], "run.steps='many'"),
        (["train", "missing.yaml"], "Cannot read the config missing.yaml"),
        (["train", "\x1b[2J.yaml"], r"Cannot read the config \x1b[2J.yaml"),
        (["train", "rollout.top_p=0.9"], "biases the gradient"),
    ],
)
def test_a_user_error_exits_2_with_one_line(arguments, message):
    result = run_cli(*arguments, check=False)
    assert result.returncode == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_the_command_line_starts_without_torch():
    code = "import sys, megatron_fp4.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0


@pytest.mark.parametrize(
    ("model", "warns"),
    [("null", True), ("/org/base", True), ("{}", False), ("{}/checkpoints/step-000001", False)],
)
def test_a_command_warns_if_model_path_ignores_the_weights_in_run_dir(
    tmp_path, capsys, model, warns
):
    (tmp_path / "checkpoints/step-000001").mkdir(parents=True)
    start_up_for_model([f"run.dir={tmp_path}", f"model.path={model.format(tmp_path)}"])
    assert (f"set model.path={tmp_path}" in capsys.readouterr().err) == warns


def test_terminal_escapes_in_rows_and_reward_errors_are_printed_as_text(tmp_path, capsys):
    row = {"prompt": "a\x1b[2J", "answer": "b\x1b[2J", "data_source": "c\x1b[2J"}
    data = write_rows(tmp_path / "rows.jsonl", [row, {"prompt": "other"}])
    source = "def score(solution_str, prompt):\n assert prompt == 'other', 'd\\x1b[2J'\n return 1"
    settings = (f"data.train={data}", f"data.eval={data}", f"run.dir={tmp_path / 'run'}")
    train(tiny_config(*settings, f"reward.function={reward_file(tmp_path, source)}", "run.steps=1"))
    shown = capsys.readouterr().err
    assert all(rf"{letter}\x1b[2J" in shown for letter in "abcd")
    assert "\x1b" not in shown


def test_generate_reads_text_prompts(tmp_path):
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt": "ab"}, {"prompt": "c"}])
    generate_file(tiny_config(), str(prompts), tmp_path / "new" / "out.jsonl")
    rows = read_rows(tmp_path / "new" / "out.jsonl")
    assert [len(row["prompt_ids"]) for row in rows] == [2, 1]


def test_score_keeps_other_fields_and_empty_responses_even_in_place(tmp_path):
    rows = [{"id": 7, "prompt_ids": [1], "response_ids": ids} for ids in ([], [2, 3])]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    score_file(tiny_config(), path, path)
    assert [(row["id"], len(row["logprobs"])) for row in read_rows(path)] == [(7, 0), (7, 2)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt_ids": [1]}, "line 2 has no list `response_ids`"),
        ({"prompt_ids": [], "response_ids": [1]}, "line 2: the prompt is empty"),
        ({"prompt_ids": [1], "response_ids": [257]}, "holds 257. Token ids go from 0 to 256"),
        ({"prompt_ids": [1.5], "response_ids": [1]}, "holds 1.5"),
    ],
)
def test_score_refuses_a_bad_row_and_says_what_is_wrong(tmp_path, row, message):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt_ids": [1], "response_ids": [1]}, row])
    with pytest.raises(UserError, match=message):
        score_file(tiny_config(), path, tmp_path / "out.jsonl")
