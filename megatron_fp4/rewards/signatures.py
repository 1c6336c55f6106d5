"""Call a reward function in the form that it was written for. This code runs in the workers.

The names of the function's parameters select one of three forms:

    verl's          f(data_source, solution_str, ground_truth, extra_info)    one response
    verl's batched  f(data_sources, solution_strs, ground_truths, ...)        one group, as lists
    TRL's           f(prompts, completions, completion_ids, **columns)        one group, as lists
"""

import inspect
import pickle
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from megatron_fp4.errors import UserError
from megatron_fp4.rewards.grade import Grade
from megatron_fp4.rewards.snapshot import restore_snapshot

# The payload of one call. Each response is a dict of the fields that `Grader` collects for it.
Batch = list[dict[str, Any]]
# Builds the function's keyword arguments for one call.
KeywordBuilder = Callable[[Batch], dict[str, Any]]

_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL = ("prompts", "completions", "completion_ids")
# A function that names one of these, and not the response in verl's way, has TRL's form.
_TRL_MARKS = {*_TRL, "environments"}
# Optional arguments are passed only to a function that names them, and never into its `**kwargs`.
_RESPONSE_FIELDS = ("response_ids", "num_tokens", "finish_reason", "transcript")
_OPTIONAL = ("prompt", "messages", "row", *_RESPONSE_FIELDS)

# These map each list argument of a batched function to the field that it lists.
_VERL_BATCHED = {f"{name}s": name for name in _VERL}
_OPTIONAL_BATCHED = {
    "prompts": "raw_prompt",
    "rows": "row",
    "completion_ids": "response_ids",
    "num_tokens": "num_tokens",
    "finish_reasons": "finish_reason",
}


class RewardFunction:
    """One reward function. The constructor raises `UserError` if it has none of the three forms.

    label: what error messages call the function.
    kwargs: those of `reward.kwargs` that it is given.
    is_batched: whether it takes lists, and so is called once for each whole group.
    columns: the columns of the data that it requires as arguments.
    """

    def __init__(self, function: Callable[..., Any], label: str, kwargs: dict[str, Any]) -> None:
        parameters = _Parameters(function, label, kwargs)
        names = set(parameters.names)
        self.name = _name_of(function)
        self.label = label
        self.kwargs = parameters.kwargs
        self.columns: tuple[str, ...] = ()
        self._function = function
        self._positional: Sequence[str] = ()
        self._is_trl = bool(names & _TRL_MARKS) and not names & {"solution_str", "solution_strs"}
        self.is_batched = self._is_trl or "solution_strs" in names
        if self._is_trl:
            given = {*_TRL, *_OPTIONAL_BATCHED, *kwargs}
            self.columns = tuple(name for name in parameters.required if name not in given)
            self._keywords = _trl_form(parameters, self.columns)
        elif self.is_batched:
            self._keywords = _verl_batched_form(parameters)
        else:
            self._positional, self._keywords = _verl_form(parameters)

    def call(self, batch: Batch) -> list[Any]:
        """Call the function once, or once for each response. Its results may be awaitable."""
        return [
            self._function(
                *(part[0][name] for name in self._positional), **self._keywords(part) | self.kwargs
            )
            for part in ([batch] if self.is_batched else [[response] for response in batch])
        ]

    def to_grades(self, results: list[Any], count: int) -> list[Grade]:
        """Read the results of `call` on `count` responses, once they have been awaited."""
        if self.is_batched:
            return Grade.from_results(results[0], count, allow_none=self._is_trl)
        return [Grade.from_result(result) for result in results]


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


class _Parameters:
    """The parameters of a reward function, and those of `reward.kwargs` that it can take."""

    def __init__(self, function: Callable[..., Any], label: str, kwargs: dict[str, Any]) -> None:
        self._signature = inspect.signature(function)
        self._label = label
        parameters = self._signature.parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self._has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.kwargs = {k: v for k, v in kwargs.items() if self._has_kwargs or k in self.names}

    def select(self, standard: Collection[str], optional: Collection[str]) -> list[str]:
        """Return the arguments to pass. `**kwargs` gets the standard ones, but no optional ones."""
        wanted = [*self.names, *(standard if self._has_kwargs else ())]
        return [name for name in dict.fromkeys([*standard, *optional]) if name in wanted]

    def accepts(self, names: Sequence[str], positional: int = 0) -> bool:
        """Tell whether a call binds with so many positional arguments, and these keywords."""
        try:
            self._signature.bind(*[None] * positional, **dict.fromkeys(names) | self.kwargs)
        except TypeError:
            return False
        return True

    def mismatch_error(self, offered: Collection[str]) -> UserError:
        return UserError(
            f"{self._label} takes ({', '.join(self._signature.parameters)}). Change it to take the "
            f"response, and any more of ({', '.join(offered)}). "
            "Other arguments need a default, or a value in reward.kwargs."
        )


def _verl_form(parameters: _Parameters) -> tuple[Sequence[str], KeywordBuilder]:
    """Return the fields to pass by position, and the builder of the other arguments.

    verl's four arguments go by name, or by position if the function has its own names for them.
    """
    positional: Sequence[str] = ()
    names = parameters.select(_VERL, _OPTIONAL)
    if not (set(_VERL) <= set(names) and parameters.accepts(names)):
        known = {*_VERL, *_OPTIONAL, *parameters.kwargs}
        if "solution_str" not in parameters.names:
            # As in f(source, text, gold, row), these may be its own names for verl's arguments.
            known -= {"row", "transcript"}
        leading = zip(parameters.names, _VERL, strict=False)
        is_in_order = all(name == usual or name not in known for name, usual in leading)
        later = [name for name in parameters.names[len(_VERL) :] if name in _OPTIONAL]
        if is_in_order and parameters.accepts(later, len(_VERL)):
            positional, names = _VERL, later
        elif not ({"solution_str", *_RESPONSE_FIELDS} & set(names) and parameters.accepts(names)):
            raise parameters.mismatch_error((*_VERL, *_OPTIONAL))
    return positional, lambda batch: {name: batch[0][name] for name in names}


def _verl_batched_form(parameters: _Parameters) -> KeywordBuilder:
    fields = _VERL_BATCHED | _OPTIONAL_BATCHED
    names = parameters.select(_VERL_BATCHED, _OPTIONAL_BATCHED)
    if not parameters.accepts(names):
        raise parameters.mismatch_error(fields)
    return lambda batch: {name: [r[fields[name]] for r in batch] for name in names}


def _trl_form(parameters: _Parameters, required_columns: Sequence[str]) -> KeywordBuilder:
    """TRL passes lists of prompts, completions and ids, and a list for each other column."""
    if not parameters.accepts([*parameters.select(_TRL, _OPTIONAL_BATCHED), *required_columns]):
        raise parameters.mismatch_error((*_TRL, "the data's columns"))

    def keywords(batch: Batch) -> dict[str, Any]:
        # As in a table, a required column that this row lacks holds None.
        names = dict.fromkeys([*batch[0]["row"], *required_columns])
        columns = [name for name in names if name not in ("prompt", "completion")]
        lists = {name: [r[field] for r in batch] for name, field in _OPTIONAL_BATCHED.items()}
        lists |= {name: [r["row"].get(name) for r in batch] for name in columns if name not in _TRL}
        lists["completions"] = [_trl_completion(response) for response in batch]
        if batch[0]["environment"] is not None:
            lists["environments"] = [restore_snapshot(r["environment"]) for r in batch]
            columns.append("environments")
        selected = parameters.select([*_TRL, *columns], _OPTIONAL_BATCHED)
        return {name: lists[name] for name in selected}

    return keywords


def _trl_completion(response: dict[str, Any]) -> str | list[dict[str, Any]]:
    """As in TRL, a completion is text if the row's prompt is text, and otherwise messages."""
    if isinstance(response["raw_prompt"], str):
        return response["solution_str"]
    messages = [dict(message) for message in response["completion"]]
    for message in messages:
        if pickled := response["tool_lists"].get(message.pop("tool_call_id", None)):
            message["content"] = pickle.loads(pickled)
    return messages
