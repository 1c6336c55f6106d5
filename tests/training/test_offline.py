import signal
import sys

import pytest

from megatron_fp4 import generate
from megatron_fp4.rollouts.journal import Journal
from megatron_fp4.training.offline import generate_file
from tests.support.runs import read_rows, run_module, tiny_config, write_rows

ROWS = [{"id": f"q{number}", "prompt": f"{number}+1="} for number in range(8)]
SETTINGS = ("rollout.max_requests=2", "rollout.max_new_tokens=3")


def after_three_rows(patch, act):
    add, added = Journal.add, []

    def add_and_act(*arguments):
        added.append(add(*arguments))
        if len(added) == 3:
            act()

    patch.setattr(Journal, "add", add_and_act)


def test_a_terminated_generate_resumes_and_writes_the_same_file(tmp_path, capsys):
    prompts = write_rows(tmp_path / "in.jsonl", ROWS)
    killed = run_module("tests.training.test_offline", prompts, tmp_path / "out.jsonl", check=False)
    assert killed.returncode == -signal.SIGTERM
    with (tmp_path / "out.jsonl.rank0.unfinished").open("a") as journal:
        journal.write('\n{"key": "torn')
    for name in ("out.jsonl", "unbroken.jsonl"):
        generate_file(tiny_config(*SETTINGS), str(prompts), tmp_path / name)
    assert "Keeping 3 responses" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
    assert not list(tmp_path.glob("*.unfinished"))


@pytest.mark.parametrize("change", ["rollout.temperature=0.5", "model.init_std=0.2", "run.seed=1"])
def test_generate_reuses_no_rows_that_were_sampled_under_other_settings(change, tmp_path, capsys):
    prompts = str(write_rows(tmp_path / "in.jsonl", ROWS))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        after_three_rows(patch, sys.exit)
        generate_file(tiny_config(*SETTINGS), prompts, tmp_path / "out.jsonl")
    generate_file(tiny_config(*SETTINGS, change), prompts, tmp_path / "out.jsonl")
    assert "Keeping" not in capsys.readouterr().err


def test_generate_samples_again_after_an_edit_to_a_helper_of_the_episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    episode = "import prize\nasync def play(chat, row):\n await chat.reply()\n return prize.AMOUNT"
    (tmp_path / "game.py").write_text(episode)
    (tmp_path / "prize.py").write_text("AMOUNT = 1")
    config = tiny_config(*SETTINGS, "rollout.episode=game:play")
    prompts = str(write_rows(tmp_path / "in.jsonl", ROWS))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        after_three_rows(patch, sys.exit)
        generate_file(config, prompts, tmp_path / "out.jsonl")
    (tmp_path / "prize.py").write_text("AMOUNT = 20")
    generate_file(config, prompts, tmp_path / "out.jsonl")
    assert [row["reward"] for row in read_rows(tmp_path / "out.jsonl")] == [20] * len(ROWS)


def test_generate_follows_a_symlink_and_keeps_the_inputs_other_columns(tmp_path):
    link, target = tmp_path / "link.jsonl", write_rows(tmp_path / "target.jsonl", [])
    link.symlink_to(target)
    generate_file(tiny_config(*SETTINGS), str(write_rows(tmp_path / "in.jsonl", ROWS)), link)
    assert link.is_symlink()
    assert [row["id"] for row in read_rows(target)] == [row["id"] for row in ROWS]


def test_generate_names_the_input_columns_that_it_replaces(tmp_path, capsys):
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt": "1+1=", "logprobs": "mine"}])
    generate_file(tiny_config(*SETTINGS), str(prompts), tmp_path / "out.jsonl")
    assert "own logprobs will be replaced" in capsys.readouterr().err


if __name__ == "__main__":
    after_three_rows(pytest.MonkeyPatch(), lambda: signal.raise_signal(signal.SIGTERM))
    generate(tiny_config(*SETTINGS), *sys.argv[1:])
