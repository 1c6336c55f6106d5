"""Read rollouts with log-probs from a JSONL file written by this project, vLLM or SGLang."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from megatron_fp4.data import read_jsonl
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.rollouts.files import MAX_ROW_BYTES, check_tokens, read_mask
from megatron_fp4.rollouts.record import Rollout

_FORMAT_HINT = (
    "Give each row prompt_ids, response_ids and one number in logprobs for each response token; "
    "docs/diagnostics.md lists the forms of vLLM and SGLang."
)


def read_engine_rows(path: Path, model: Architecture) -> list[Rollout]:
    """Return the file's rollouts that have sampled tokens. Refuse a file that has none."""
    rollouts = []
    for line, row in read_jsonl(path, MAX_ROW_BYTES):
        where = f"{path}, line {line}"
        try:
            responses = list(_responses(row))
        except KeyError as error:
            raise UserError(f"{where} has no {error}. {_FORMAT_HINT}") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise UserError(f"{where} is not a rollout with log-probs. {_FORMAT_HINT}") from None
        rollouts += [_rollout(row, *response, model, where) for response in responses]
    rollouts = [rollout for rollout in rollouts if rollout.sampled_tokens]
    if not rollouts:
        raise UserError(f"{path} holds no response tokens. {_FORMAT_HINT}")
    return rollouts


def _responses(row: dict[str, Any]) -> Iterator[tuple[list[Any], list[Any], list[Any]]]:
    """Yield the prompt ids, response ids and log-probs of each response in `row`."""
    if "meta_info" in row:  # SGLang: [log-prob, id, text] for each token.
        info = row["meta_info"]
        prompt, tokens = row.get("prompt_ids") or row["input_ids"], info["output_token_logprobs"]
        yield list(prompt), [token[1] for token in tokens], [token[0] for token in tokens]
    elif "outputs" in row or "choices" in row or "token_ids" in row:  # vLLM.
        for output in row.get("outputs") or row.get("choices") or [row]:
            prompt, ids = (
                output.get("prompt_token_ids") or row["prompt_token_ids"],
                output["token_ids"],
            )
            yield list(prompt), list(ids), _vllm_logprobs(output["logprobs"], ids)
    else:
        yield list(row["prompt_ids"]), list(row["response_ids"]), list(row["logprobs"])


def _vllm_logprobs(logprobs: Any, ids: list[int]) -> list[Any]:
    if isinstance(logprobs, dict):  # From the completions or chat completions API.
        if "token_logprobs" in logprobs:
            return list(logprobs["token_logprobs"])
        return [token["logprob"] for token in logprobs["content"]]
    return [
        entry[str(id_)]["logprob"] if isinstance(entry, dict) else entry
        for entry, id_ in zip(logprobs, ids, strict=True)
    ]


def _rollout(
    row: dict[str, Any],
    prompt: list[Any],
    response: list[Any],
    logprobs: list[Any],
    model: Architecture,
    where: str,
) -> Rollout:
    check_tokens(prompt, response, model, where)
    numbers = sum(type(value) in (int, float) for value in logprobs)
    if not numbers == len(logprobs) == len(response):
        raise UserError(
            f"{where} has {len(response)} response tokens and {numbers} log-probs. {_FORMAT_HINT}"
        )
    mask = read_mask(row, len(response), where)
    return Rollout(prompt, response, np.array(logprobs, np.float64), response_mask=mask)
