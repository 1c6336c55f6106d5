"""The workers' program for grading: one call runs every reward function, and sums their rewards."""

import asyncio
import inspect
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from typing import Any

from megatron_fp4.config.training import RewardConfig
from megatron_fp4.errors import UserError
from megatron_fp4.rewards.grade import Grade
from megatron_fp4.rewards.signatures import Batch, RewardFunction
from megatron_fp4.workers.importing import is_async, load_callables
from megatron_fp4.workers.protocol import CallContext, LoadedProgram

BUILTINS = {
    "math": "megatron_fp4.rewards.maths:grade",
    "exact": "megatron_fp4.rewards.exact:compute_score",
}


@dataclass(frozen=True)
class RewardSignature:
    """What the trainer needs to know about the reward functions.

    is_batched: whether any of them takes lists, so that each call is for one whole group.
    columns: the columns of the data that they require as arguments, each with a function that does.
    """

    is_batched: bool
    columns: dict[str, str]


@dataclass(frozen=True)
class RewardProgram:
    """Loads `reward.function`. A call takes a `Batch` and returns its grades."""

    config: RewardConfig
    subject = "the reward function"

    @property
    def spec(self) -> str:
        return ", ".join(self.config.specs)

    def load(self) -> LoadedProgram:
        found = [(spec, function) for spec in self.config.specs for function in _load(spec)]
        functions = [RewardFunction(f, spec, self.config.kwargs) for spec, f in found]
        weights = self.config.weights or [1.0] * len(functions)
        if not functions:
            raise UserError("reward.function is an empty list. Name at least one function.")
        if len(weights) != len(functions):
            raise UserError(
                f"reward.weights has {len(weights)} numbers, but reward.function names "
                f"{len(functions)}: {', '.join(function.name for function in functions)}."
            )
        taken = {name for function in functions for name in function.kwargs}
        if unused := [name for name in self.config.kwargs if name not in taken]:
            raise UserError(f"{self.spec} does not take {', '.join(unused)} from reward.kwargs.")
        signature = RewardSignature(
            is_batched=any(function.is_batched for function in functions),
            columns={name: function.label for function in functions for name in function.columns},
        )
        has_async = any(is_async(function) for _, function in found)
        return LoadedProgram(_WeightedSum(functions, weights), has_async, signature)


def _load(spec: str) -> list[Any]:
    if spec not in BUILTINS and not spec.rpartition(":")[0]:
        raise UserError(
            f"reward.function is {spec!r}. Use {', '.join(BUILTINS)}, or file.py:name or "
            "package.module:name for a function of your own."
        )
    return load_callables(BUILTINS.get(spec, spec), "reward.function")


class _WeightedSum:
    """The handler. It calls the synchronous functions in order, then awaits the others together."""

    def __init__(self, functions: list[RewardFunction], weights: list[float]) -> None:
        self._functions = functions
        self._weights = weights
        names = [f.label if f.label in BUILTINS else f.name for f in functions]
        self._part_names = [
            f"{name}-{place + 1}" if names.count(name) > 1 else name
            for place, name in enumerate(names)
        ]

    def __call__(self, batch: Batch, _: CallContext) -> list[Grade] | Awaitable[list[Grade]]:
        # A built-in reward takes the answer that was extracted from the row's gold solution.
        for_builtins = [response | {"ground_truth": response["answer"]} for response in batch]
        results = [f.call(for_builtins if f.label in BUILTINS else batch) for f in self._functions]
        if any(inspect.isawaitable(result) for own in results for result in own):
            return self._sum_when_done(results, len(batch))
        return self._sum(results, len(batch))

    async def _sum_when_done(self, results: list[list[Any]], count: int) -> list[Grade]:
        pending = [result for own in results for result in own if inspect.isawaitable(result)]
        if len(pending) == 1:
            values = iter([await pending[0]])
        else:
            values = iter(await asyncio.gather(*map(_outcome, pending)))
        results = [[next(values) if inspect.isawaitable(r) else r for r in own] for own in results]
        if errors := [r for own in results for r in own if isinstance(r, BaseException)]:
            raise errors[0]
        return self._sum(results, count)

    def _sum(self, results: list[list[Any]], count: int) -> list[Grade]:
        grades = [f.to_grades(own, count) for f, own in zip(self._functions, results, strict=True)]
        by_response = zip(*grades, strict=True)
        return [Grade.total(self._with_parts(list(own)), self._weights) for own in by_response]

    def _with_parts(self, grades: list[Grade]) -> list[Grade]:
        """If there are several functions, make each one's reward a part, and name it in errors."""
        if len(grades) == 1:
            return grades
        named: list[Grade] = []
        for function, name, grade in zip(self._functions, self._part_names, grades, strict=True):
            if grade.reward is None:
                named.append(replace(grade, error=f"{name}: {grade.error}"))
                continue
            # Evaluation reads `correct` as the accuracy, which the sum of all rewards is not.
            own = ({"correct": grade.reward} if function.label in BUILTINS else {}) | grade.parts
            taken = {part for earlier in named for part in earlier.parts}
            parts = {f"{name}/{p}" if p in taken else p: value for p, value in own.items()}
            named.append(replace(grade, parts={name: grade.reward} | parts))
        return named


async def _outcome(pending: Awaitable[Any]) -> Any:
    """Return the result or the exception. In a task of its own, SystemExit would end the loop."""
    try:
        return await pending
    except BaseException as error:
        return error
