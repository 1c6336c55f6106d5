"""Run reward functions in real workers."""

from dataclasses import replace

from megatron_fp4.config.training import RewardConfig
from megatron_fp4.data import Prompt
from megatron_fp4.rewards import Grader, Response
from megatron_fp4.rollouts.record import Rollout

PROMPT = replace(
    Prompt(0, [1], "<user>2+3?", "5", None, "sums", {"level": 2}),
    ground_truth="5",
    row={"prompt": "2+3?", "solution": "5", "level": 2},
    raw_prompt="2+3?",
    messages=[{"role": "user", "content": "2+3?"}],
    where="sums.jsonl, line 1",
)


def reward_file(folder, source, name="my reward.py"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(source)
    return f"{folder / name}:score"


def open_grader(function, **settings):
    return Grader(RewardConfig(function=function, **{"workers": 1, "timeout_s": 60} | settings))


def response_to(prompt, text, token_ids=(), finish_reason="stop"):
    return Response(prompt, Rollout(prompt.ids, token_ids, finish_reason=finish_reason), text)


def grade(grader, *responses, prompt=PROMPT):
    """Grade texts or `Response`s. A batched function gets them all as one group."""
    responses = [response_to(prompt, r) if isinstance(r, str) else r for r in responses]
    calls = [responses] if grader.signature.is_batched else [[one] for one in responses]
    futures = [grader.submit(call) for call in calls]
    return [grade for future in futures for grade in future.result(600)]
