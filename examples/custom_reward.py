"""A reward with named parts: the right answer, plus a little for giving it in a box.

megatron-fp4 train reward.function=examples/custom_reward.py:compute_score
"""

from typing import Any

from megatron_fp4 import math_reward


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any],
    prompt: str = "",
    finish_reason: str = "stop",
) -> dict[str, float]:
    """Training uses `score`, and evaluation counts `correct`. `boxed` is only logged."""
    correct = math_reward(
        data_source, solution_str, ground_truth, extra_info, prompt, finish_reason
    )
    # A box inside the thinking does not count. The chat template may have opened the think block.
    _, closed, reply = solution_str.rpartition("</think>")
    is_thinking = "<think>" in reply or (not closed and prompt.rstrip().endswith("<think>"))
    boxed = not is_thinking and reply.count("\\boxed{") == 1
    return {"score": 0.9 * correct + 0.1 * boxed, "correct": correct, "boxed": boxed}
