"""W&B, offline: what it would upload is read back from its log files."""

import json
import struct
import sys

import pytest

from megatron_fp4 import UserError
from megatron_fp4.training.algorithms.grpo import train
from tests.support.runs import read_rows, tiny_config

SECRET = "hunter2-for-wandb"


def records(path):
    """Parse a .wandb file, which is a LevelDB log: blocks of 32 KiB, with records in fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or its last fragment.
            yield Record.FromString(record)
            record = b""


@pytest.fixture
def offline(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    settings |= {f"{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(sys, "argv", ["megatron-fp4", f"reward.kwargs.api_key={SECRET}"])
    wandb = pytest.importorskip("wandb")
    yield
    wandb.teardown()


def test_wandb_gets_the_metrics_and_samples_of_a_resumed_run_as_one_run(offline, tmp_path):
    run = tmp_path / "run"
    settings = (f"run.dir={run}", "run.wandb_project=tiny", "optim.schedule=linear")
    config = tiny_config(*settings, "run.epochs=0.5", f"data.chat_template_args.api_key={SECRET}")
    train(config, lambda metrics: True)
    train(config, lambda metrics: metrics["step"])

    found = [r for path in sorted(run.glob("wandb/offline-run-*/*.wandb")) for r in records(path)]
    starts = {(r.run.project, r.run.display_name, r.run.run_id) for r in found if r.HasField("run")}
    assert starts == {("tiny", "run", (run / "wandb/run-id").read_text().strip())}
    history = [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in r.history.item
        }
        for r in found
        if r.HasField("history")
    ]
    logged = read_rows(run / "metrics.jsonl")
    assert [(row["step"], row["train/lr"]) for row in logged] == [(1, 1e-2), (2, 5e-3)]
    assert [{key: sent[key] for key in logged[0]} for sent in history] == logged
    tables = [
        json.loads(p.read_text()) for p in sorted(run.glob("wandb/offline-*/**/*.table.json"))
    ]
    samples = [[row["response"], row["reward"]] for row in read_rows(run / "samples.jsonl")]
    assert [row[1::2] for table in tables for row in table["data"]] == samples
    assert not any(SECRET.encode() in p.read_bytes() for p in run.rglob("*") if p.is_file())


def test_a_missing_wandb_is_named_before_the_run_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        train(tiny_config(f"run.dir={tmp_path / 'run'}", "run.wandb_project=tiny"))
    assert not (tmp_path / "run").exists()
