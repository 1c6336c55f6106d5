import shutil
from pathlib import Path

import pytest
from pydantic import TypeAdapter, ValidationError

from megatron_fp4 import load_config
from megatron_fp4.config.loading import dump_config
from megatron_fp4.config.section import Folder
from tests.support.runs import ROOT

LONGER = ["rollout.max_new_tokens=9000"]


def save(folder, *overrides):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(dump_config(load_config(None, overrides)))
    return folder / "config.yaml"


@pytest.fixture
def copied_run(tmp_path):
    return shutil.copytree(ROOT / "tests/released/format-1/run", tmp_path / "b")


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints/step-000002/config.yaml"])
def test_a_copied_runs_config_takes_its_new_folder_as_run_dir(copied_run, name, capsys):
    assert load_config(copied_run / name).run.dir == copied_run
    assert "the run.dir written in it is not used" in capsys.readouterr().err
    assert load_config(copied_run / name, ["run.dir=c"]).run.dir == Path("c")


def test_run_dir_follows_an_unsaved_runs_config_but_not_a_users_config(tmp_path):
    path = save(tmp_path, "run.dir=a")
    (tmp_path / "checkpoints").mkdir()
    assert load_config(path).run.dir == Path("a")
    (tmp_path / "not-saved-yet").touch()
    assert load_config(path).run.dir == tmp_path


@pytest.mark.parametrize(("overrides", "limit"), [([], 9000), (["eval.max_new_tokens=256"], 256)])
def test_a_saved_eval_limit_follows_the_rollout_limit_unless_the_user_set_it(
    tmp_path, overrides, limit
):
    (tmp_path / "not-saved-yet").touch()
    assert load_config(save(tmp_path, *overrides), LONGER).eval.max_new_tokens == limit


def test_a_format_1_eval_limit_follows_the_rollout_limit_if_they_were_equal(copied_run):
    path = copied_run / "config.yaml"
    assert load_config(path, LONGER).eval.max_new_tokens == 9000
    path.write_text(
        path.read_text().replace("eval:\n  max_new_tokens: 3", "eval:\n  max_new_tokens: 5")
    )
    assert load_config(path, LONGER).eval.max_new_tokens == 5


def test_a_saved_config_with_a_control_character_still_opens(tmp_path):
    (tmp_path / "not-saved-yet").touch()
    assert load_config(save(tmp_path, "data.system_prompt=\boxed")).data.system_prompt == "\boxed"


def test_model_path_inherits_the_precision_of_the_runs_newest_checkpoint(tmp_path):
    save(tmp_path, "precision.recipe=bf16")
    for name, recipe in [("999999", "nvfp4"), ("1000000", "nvfp4-w4a16"), ("2000000.part", "bf16")]:
        save(tmp_path / "checkpoints" / f"step-{name}", f"precision.recipe={recipe}")
    assert load_config(None, [f"model.path={tmp_path}"]).precision.recipe == "nvfp4-w4a16"


def test_a_folder_key_expands_the_tilde_and_refuses_an_empty_path():
    folder = TypeAdapter(Folder)
    assert folder.validate_python("~/x") == Path.home() / "x"
    with pytest.raises(ValidationError, match="name a folder"):
        folder.validate_python("")
