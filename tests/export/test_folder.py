"""An export never overwrites, and never leaves half a folder."""

import pytest
from safetensors import SafetensorError
from typer.testing import CliRunner

from megatron_fp4 import UserError
from megatron_fp4.cli.arguments import app
from megatron_fp4.compat.megatron_import import import_megatron
from megatron_fp4.export import folder
from megatron_fp4.export.command import export_model
from megatron_fp4.weights.hf import files
from tests.support.runs import TINY, tiny_config


def export_to(output):
    export_model(tiny_config(), "hf", output, 1)


def test_the_command_fills_an_empty_folder_with_files_that_others_can_read(tmp_path):
    import_megatron()  # The import needs the real stderr, which CliRunner replaces.
    (tmp_path / "export").mkdir()
    options = ["--format=nvfp4", f"--output={tmp_path / 'export'}", "--calibration-rows=2"]
    result = CliRunner().invoke(app, ["export", *TINY, *options], catch_exceptions=False)
    assert result.exit_code == 0 and "Calibrating on 2 responses" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["export"]
    (usual := tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in tmp_path.glob("export/*")} == {usual.stat().st_mode}


@pytest.mark.parametrize("output", [".", "notes.txt", "notes.txt/export"])
def test_an_output_that_already_exists_is_refused_and_unchanged(tmp_path, output):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--output"):
        export_to(tmp_path / output)
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"


def test_the_working_directory_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="working directory"):
        export_to(tmp_path)


def test_an_output_that_appears_during_the_export_is_not_overwritten(tmp_path):
    with pytest.raises(UserError, match="Cannot write"), folder.new_folder(tmp_path / "export"):
        (tmp_path / "export" / "mine").mkdir(parents=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["export", "mine"]


def test_a_full_disk_leaves_no_partial_export(tmp_path, monkeypatch):
    def fill_disk(_tensors, path, _metadata):
        path.write_bytes(b"half")
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    monkeypatch.setattr(files, "save_file", fill_disk)
    with pytest.raises(UserError, match="No space left"):
        export_to(tmp_path / "export")
    assert not list(tmp_path.iterdir())
