"""An agent written with the OpenAI Agents SDK, for `rollout.episode`. It needs `openai-agents`.

Only `play` knows that it is being trained: it points the client at the episode's endpoint.
"""

from typing import Any

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from calculator import calculator
from openai import AsyncOpenAI

set_tracing_disabled(True)  # Otherwise the SDK uploads every chat to OpenAI.

SOLVER = Agent(
    name="Solver",
    instructions=r"Reason step by step, and put your final answer in \boxed{}.",
    tools=[function_tool(calculator)],
)


async def play(chat: Any, row: dict[str, Any]) -> float | None:
    """Return None to have `reward.function` grade the last reply."""
    # A turn may wait long for the sampler, and a client that gave up would ask for it again.
    async with AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key, timeout=None) as client:
        agent = SOLVER.clone(model=OpenAIChatCompletionsModel("policy", client))
        try:
            await Runner.run(agent, chat.messages, max_turns=8)
        except (MaxTurnsExceeded, ModelBehaviorError):  # Such as a call of an unknown tool.
            return 0.0
    return None
