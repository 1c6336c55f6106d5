import shutil

import pytest

from megatron_fp4 import UserError, generate, load_config
from megatron_fp4.training.algorithms.grpo import train
from megatron_fp4.weights.checkpoint.folder import MANIFEST, write_manifest
from tests.support.resuming import contents
from tests.support.runs import ROOT, read_rows, tiny_config

KEY, PASSWORD = "first-planted-key", "planted-password"
# It prints its key, and fails on some responses with the key at the very end of a long message.
REWARD = """
import zlib

def score(solution_str, api_key="none", url=""):
    print("calling", url, "with", api_key)
    if (checksum := zlib.crc32(solution_str.encode())) % 3 == 0:
        raise ValueError(f"401 from {url}".ljust(488) + api_key)
    return checksum % 7 + len(api_key)
"""
URL = f"reward.kwargs.url=https://me:{PASSWORD}@judge.example/v1"


def assert_no_leak(run_dir, printed):
    stored = b"".join(contents(run_dir, with_tensorboard=True).values()).decode(errors="replace")
    assert "planted" not in stored
    assert "planted" not in printed


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "judge.py").write_text(REWARD)
    return f"reward.function={tmp_path}/judge.py:score"


def test_a_run_stores_and_prints_no_secret_and_a_resume_asks_for_it(tmp_path, reward, capsys):
    run = tmp_path / "run"
    settings = (reward, f"run.dir={run}", "run.rollouts_every=1", "rollout.max_new_tokens=2")
    # With so many responses, some fail and some do not, whichever tokens a device samples.
    settings += (f"model.hf_overrides.token={KEY}", "rollout.group_size=32")
    train(tiny_config(*settings, "run.steps=1", URL, f"reward.kwargs.api_key={KEY}"))
    rows = read_rows(run / "rollouts/step-000001.jsonl")
    assert any("401 from https://<secret>@judge.example" in str(row["error"]) for row in rows)
    assert min(row["reward"] for row in rows if not row["error"]) >= len(KEY)

    with pytest.raises(UserError, match=r"Give reward\.kwargs\.url=... reward\.kwargs\.api_key="):
        train(load_config(run / "config.yaml", ["run.steps=2"]))
    with pytest.raises(UserError, match=r"Give reward\.kwargs\.api_key=... again"):
        train(tiny_config(*settings, "run.steps=2", URL))
    again = ["run.steps=2", "reward.kwargs.api_key=second-planted-key", "reward.kwargs.url=x"]
    train(load_config(run / "config.yaml", again))
    trained = load_config(run / "config.yaml", [f"model.path={run}"])
    generate(trained, "task:next-digit", run / "sampled.jsonl")

    printed = capsys.readouterr().err
    assert "calling x with <secret>" in printed
    assert "reward.kwargs was" in printed
    assert_no_leak(run, printed)


def test_a_released_run_with_a_stored_secret_resumes_and_stops_storing_it(tmp_path, reward, capsys):
    run = shutil.copytree(ROOT / "tests/released/format-1/run", tmp_path / "run")
    checkpoint = run / "checkpoints/step-000002"
    for path in (run / "config.yaml", checkpoint / "config.yaml"):
        text = path.read_text()
        secret = "\nreward:\n  kwargs: {api_key: old-planted-key}\n"
        path.write_text(text.replace("\nreward:\n", secret))
        assert "planted" in path.read_text()
    (checkpoint / MANIFEST).unlink()
    write_manifest(checkpoint)
    overrides = [reward, URL, "run.steps=3", "run.keep_checkpoints=1", "data.eval=[]"]
    train(load_config(run / "config.yaml", overrides))
    assert read_rows(run / "metrics.jsonl")[-1]["step"] == 3
    assert_no_leak(run, capsys.readouterr().err)
