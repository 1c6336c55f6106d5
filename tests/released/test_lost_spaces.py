"""lost-spaces/run is from commit 7ce955b, which saved a tokenizer that loses every space."""

import shutil
from pathlib import Path

import pytest

from megatron_fp4 import UserError, load_config, train
from megatron_fp4.chat import load_tokenizer
from tests.support.exports import export
from tests.support.mislabelled import publish_mislabelled_tokenizer
from tests.support.runs import ROOT, read_rows

STORED = Path(__file__).parent / "lost-spaces/run"
TEXT = "Keep my  spaces."


@pytest.fixture
def hub_name(tmp_path, monkeypatch):
    folder, name = publish_mislabelled_tokenizer(tmp_path, monkeypatch)
    shutil.copy(STORED / "checkpoints/step-000001/config.json", folder)
    return name


def test_the_run_resumes_with_the_hubs_tokenizer_and_then_holds_it(hub_name, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    settings = ["run.steps=2", f"reward.function={ROOT}/tests/support/rewards.py:checksum"]
    for another in ([], ["model.tokenizer=digits"]):
        with pytest.raises(UserError, match=r"Set model\.tokenizer to the hub name"):
            train(load_config(run / "config.yaml", settings + another))
    train(load_config(run / "config.yaml", [*settings, f"model.tokenizer={hub_name}"]))
    assert [row["step"] for row in read_rows(run / "metrics.jsonl")] == [1, 2]
    assert load_tokenizer(str(run / "checkpoints/step-000002")).encode(TEXT) == list(TEXT.encode())


def test_the_run_is_exported_with_the_hubs_tokenizer(hub_name, tmp_path):
    output = export(STORED, "hf", tmp_path / "export", f"model.tokenizer={hub_name}")
    assert load_tokenizer(str(output)).encode(TEXT) == list(TEXT.encode())
