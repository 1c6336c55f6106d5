"""Train against a real OpenEnv server on loopback. It needs `pip install openenv`."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import httpx
import psutil
import pytest

from megatron_fp4.training.algorithms.grpo import train
from tests.support.runs import ROOT, environment, read_rows, tiny_config
from tests.support.scripted import call, outputs, play, runner_for
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("openenv"), reason="openenv is not installed"),
]
GAME = f"rollout.environment={ROOT}/tests/support/openenv_game.py"
EPISODES = 12


@contextmanager
def serving(monkeypatch):
    """Serve just enough sessions for one step. Yield the server's process and a count reader."""
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        monkeypatch.setenv("GAME_URL", url)
        arguments = ["tests.support.openenv_game", str(listener.fileno()), str(EPISODES)]
        server = subprocess.Popen(
            [sys.executable, "-m", *arguments], pass_fds=[listener.fileno()], env=environment()
        )

    def counts():
        return httpx.get(f"{url}/counts", timeout=300).json()

    try:
        assert counts() == [0, 0]
        yield psutil.Process(server.pid), counts
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize("game", ["CountingGame", "ClosingGame"])
def test_an_openenv_environment_trains_and_leaves_no_connection_open(game, tmp_path, monkeypatch):
    with serving(monkeypatch) as (server, counts):
        settings = (f"{GAME}:{game}", "reward.workers=2", f"run.dir={tmp_path}", "run.steps=20")
        train(tiny_config(*settings))
        wait_until(lambda: counts() == [20 * EPISODES, 0], counts, seconds=30)
        wait_until(lambda: [c.status for c in server.net_connections()] == ["LISTEN"], seconds=30)
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert [(row["reward/errors"], row["mismatch/max_abs"]) for row in rows] == [(0, 0)] * 20
    # The server pays 1 after a reset, and the reward function adds less than 1.
    assert all(1 <= row["reward/mean"] < 2 and row["train/grad_norm"] > 0 for row in rows)


def test_tool_calls_reach_each_episodes_own_openenv_session(monkeypatch):
    rows = [{"replies": [call("count", step=step)] * 2} for step in (2, 30)]
    with serving(monkeypatch), runner_for(f"{GAME}:ClosingGame") as runner:
        for _ in range(2):
            found = [(outputs(r), r.grade.reward) for r in play(runner, *rows)]
            assert found == [(["2", "4"], 5), (["30", "60"], 61)]
