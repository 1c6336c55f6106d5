"""Other projects' agents through the endpoint. Install `openai-agents` and `verifiers<0.4`."""

from importlib.util import find_spec

import pytest

from megatron_fp4.training.algorithms.grpo import train
from tests.support.runs import ROOT, read_rows, tiny_config, write_rows
from tests.support.scripted import TOKENIZER, call, outputs, play, runner_for

pytestmark = pytest.mark.slow

# For each package: its episode, and a call of its tool that gives 5.
HARNESSES = {
    "agents": ("examples/sdk_agent.py", call("calculator", expression="2 + 3")),
    "verifiers": ("tests/support/verifiers_env.py", call("add", left=2, right=3)),
}


@pytest.fixture(params=HARNESSES)
def harness(request, monkeypatch):
    if find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    file, tool_call = HARNESSES[request.param]
    settings = (f"rollout.episode={ROOT / file}:play", "data.max_prompt_tokens=999")
    return (*settings, "reward.workers=1"), tool_call


def test_a_harness_runs_its_tool_and_goes_on_in_one_sequence(harness):
    settings, tool_call = harness
    replies = [f"<think>Hm.</think>Adding. {tool_call}", tool_call, "It is 5."]
    with runner_for(*settings) as runner:
        (response,) = play(runner, {"replies": replies})
    (rollout,) = response.rollouts
    assert TOKENIZER.decode(rollout.response_ids[rollout.response_mask]) == "".join(replies)
    assert outputs(response) == ["5", "5"]


def test_a_harness_trains_with_no_mismatch(harness, tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"{n}+3?"} for n in range(3)])
    train(tiny_config(*harness[0], f"data.train={data}", f"run.dir={tmp_path}/run", "run.steps=3"))
    metrics = read_rows(tmp_path / "run/metrics.jsonl")
    assert [(m["mismatch/max_abs"], m["reward/errors"]) for m in metrics] == [(0, 0)] * 3
    assert all(m["train/grad_norm"] > 0 for m in metrics)
