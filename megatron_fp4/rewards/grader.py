"""Give responses their final grades, by calling the reward function in worker processes."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self

from megatron_fp4.config.training import RewardConfig
from megatron_fp4.errors import UserError
from megatron_fp4.rewards.grade import UNGRADED, Grade
from megatron_fp4.rewards.program import RewardProgram, RewardSignature
from megatron_fp4.rewards.response import Response
from megatron_fp4.rewards.signatures import Batch
from megatron_fp4.workers.pool import Pool
from megatron_fp4.workers.protocol import Failure, PoolLimits

if TYPE_CHECKING:  # Workers import this package, and start faster without the data libraries.
    from megatron_fp4.chat import ReplyParser
    from megatron_fp4.data import Prompt


class Grader:
    """Runs `reward.function`. The constructor raises `UserError` if the function cannot work.

    parser: splits a single turn into thinking, content and calls, for TRL's `completions`. Without
        it the whole text is the content.
    """

    def __init__(
        self,
        config: RewardConfig,
        *,
        has_environments: bool = False,
        parser: ReplyParser | None = None,
    ) -> None:
        self._config = config
        self._has_environments = has_environments
        self._parser = parser
        limits = PoolLimits(
            config.workers, config.concurrency, config.timeout_s, "reward.timeout_s"
        )
        self._pool = Pool(limits, RewardProgram(config))
        self.signature: RewardSignature = self._pool.info
        # A grading may take several calls. This loop makes them while the main thread samples.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="grader", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.close()
        asyncio.run_coroutine_threadsafe(_finish_other_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def check_columns(self, prompt: Prompt) -> None:
        """Refuse a row that lacks a column which a function takes as an argument."""
        for name, function in self.signature.columns.items():
            if name in prompt.row or (name == "environments" and self._has_environments):
                continue
            if name == "environments":
                raise UserError(f"{function} takes environments. Set rollout.environment.")
            raise UserError(
                f"{prompt.where}: {function} takes {name}, but the row has only the columns "
                f"{', '.join(prompt.row)}. Add the column, give the argument a default, or set it "
                "in reward.kwargs."
            )

    def submit(self, responses: Sequence[Response]) -> Future[list[Grade]]:
        """Start grading a whole group if the function is batched, and otherwise one response.

        The future gives each response's final grade. The function does not see the responses whose
        episodes have already settled their grades.
        """
        grades = [self._own_grade(response) for response in responses]
        batch = {
            index: self._fields(response)
            for index, response in enumerate(responses)
            if _needs_function(response, grades[index])
        }

        async def final_grades() -> list[Grade]:
            for index, new in zip(batch, await self._grade(list(batch.values())), strict=True):
                own = grades[index]
                grades[index] = new if own == UNGRADED else Grade.total([own, new], [1.0, 1.0])
            return grades

        return asyncio.run_coroutine_threadsafe(final_grades(), self._loop)

    async def _grade(self, batch: Batch) -> list[Grade]:
        """Grade a batch. If the call fails, find the responses that break it, and grade the rest.

        Otherwise one response could fail its whole group, and escape its negative advantage. The
        rest go in one call, because a batched function may compare them with each other.
        """
        result = await self._call(batch)
        culprits: dict[int, Grade] = {}
        if isinstance(result, Failure) and len(batch) > 1:
            alone = await asyncio.gather(*(self._call([response]) for response in batch))
            culprits = {i: Grade.failed(x.error) for i, x in enumerate(alone) if type(x) is Failure}
            result = await self._call([r for i, r in enumerate(batch) if i not in culprits])
        grades = repeat(Grade.failed(result.error)) if isinstance(result, Failure) else iter(result)
        return [culprits.get(index) or next(grades) for index in range(len(batch))]

    async def _call(self, batch: Batch) -> list[Grade] | Failure:
        return await asyncio.wrap_future(self._pool.submit(batch, len(batch))) if batch else []

    def _own_grade(self, response: Response) -> Grade:
        """Return the episode's own grade, or a failure if it has none and nothing can grade it."""
        episode = response.episode
        can_grade = response.prompt.answer is not None or not self._config.is_builtin
        if episode is None or response.grade != UNGRADED or can_grade:
            return response.grade
        if episode.limit:
            return Grade.failed(f"the episode reached {episode.limit} and returned no reward")
        return Grade.failed("the episode returned no reward, and its row has no gold answer")

    def _fields(self, response: Response) -> dict[str, Any]:
        """Collect everything about a response that a reward function may ask for."""
        prompt, episode = response.prompt, response.episode
        text = episode.last_reply if episode else response.text
        ids = response.rollout.response_ids.tolist()
        reply = parsed = {"role": "assistant", "content": text}
        if self._parser and self.signature.is_batched and not episode:
            parsed = self._parser.parse(ids, prompt.ids).message()
        return {
            "data_source": prompt.data_source,
            "solution_str": text,
            "ground_truth": prompt.ground_truth,
            "answer": prompt.answer,
            "extra_info": prompt.extra_info,
            "prompt": response.prompt_text,
            "messages": prompt.messages,
            "row": prompt.row,
            "response_ids": ids,
            "num_tokens": len(ids),
            "finish_reason": response.rollout.finish_reason,
            "raw_prompt": _raw_prompt(response),
            "transcript": episode.transcript if episode else [reply],
            "completion": episode.completion if episode else [parsed],
            "tool_lists": episode.tool_lists if episode else {},
            "environment": episode.environment if episode else None,
        }


def _needs_function(response: Response, own_grade: Grade) -> bool:
    """Tell whether the reward function has a part in the response's grade.

    An episode's own reward or failure is final. The exception is an environment's reward, to which
    a user's reward function is added, as in TRL.
    """
    has_environment = response.episode is not None and response.episode.environment is not None
    return own_grade == UNGRADED or (has_environment and own_grade.error is None)


def _raw_prompt(response: Response) -> str | list[dict[str, Any]]:
    """Return the row's own text or messages, with what the environment's `reset` appended."""
    raw, added = (
        response.prompt.raw_prompt,
        response.episode.observation if response.episode else "",
    )
    if not raw:
        return response.prompt_text
    if isinstance(raw, str):
        return raw + added
    return [*raw[:-1], raw[-1] | {"content": raw[-1]["content"] + added}] if added else raw


async def _finish_other_tasks() -> None:
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
