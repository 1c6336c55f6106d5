import shutil
from pathlib import Path

import pytest

from megatron_fp4 import UserError, load_config
from megatron_fp4.cli.arguments import app
from megatron_fp4.training.algorithms.grpo import train
from tests.support.resuming import checkpoint_names, contents
from tests.support.runs import TINY, tiny_config, write_rows


@pytest.mark.parametrize(
    "name",
    [
        "samples.jsonl",
        "metrics.jsonl",
        "config.yaml",
        "reference/notes.txt",
        "tensorboard/events.out.tfevents.1",
        "rollouts/step-000001.jsonl",
    ],
)
def test_a_new_run_refuses_to_overwrite_a_users_file(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write_rows(tmp_path / name, [{"prompt": "mine", "answer": "1"}])
    before = contents(tmp_path, with_tensorboard=True)
    settings = ("algorithm.kl_coef=0.1", "run.rollouts_every=1", "run.steps=1")
    settings += (f"data.train={tmp_path / name}",) if name.endswith(".jsonl") else ()
    with pytest.raises(UserError, match=Path(name).parts[0]):
        train(tiny_config(f"run.dir={tmp_path}", *settings))
    assert contents(tmp_path, with_tensorboard=True) == before


def test_restarting_an_unsaved_run_keeps_the_users_own_files(tmp_path):
    (tmp_path / "reference").mkdir()
    data = write_rows(tmp_path / "reference/train.jsonl", [{"prompt": "mine"}])
    before = contents(tmp_path)
    (tmp_path / "not-saved-yet").touch()
    train(tiny_config(f"run.dir={tmp_path}", f"data.train={data}", "run.steps=1"))
    assert contents(tmp_path).items() >= before.items()


def test_commands_expand_the_tilde_in_paths_and_refuse_an_empty_run_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    train(tiny_config("run.dir=~/x", "run.steps=1"))
    evaluate = ["eval", *TINY, "model.path=~/x", "data.eval=task:next-digit", "--output=~/e.jsonl"]
    app(evaluate, standalone_mode=False)
    assert checkpoint_names(tmp_path / "home/x") == ["step-000001"]
    assert (tmp_path / "home/e.jsonl").exists()
    assert not (tmp_path / "~").exists()
    for unnamed in ("", " ", "null"):
        with pytest.raises(UserError, match=r"run\.dir"):
            tiny_config(f"run.dir={unnamed}")


def test_a_copied_or_moved_run_resumes_in_its_new_folder(tmp_path):
    first, copy, moved = (tmp_path / name for name in "abc")
    train(tiny_config(f"run.dir={first}", "run.steps=1", "run.keep_checkpoints=1"))
    before = contents(first)
    shutil.copytree(first, copy)
    train(load_config(copy / "config.yaml", ["run.steps=2"]))
    copy.rename(moved)
    train(load_config(moved / "config.yaml", ["run.steps=3"]))
    assert contents(first) == before
    assert not copy.exists()
    assert checkpoint_names(moved) == ["step-000003"]
