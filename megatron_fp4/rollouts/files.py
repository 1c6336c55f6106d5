"""Read and write rollouts as JSONL. FP32 log-probs are written as doubles, and so stay exact."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_fp4.data import read_jsonl
from megatron_fp4.durable import publish, unfinished
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.rollouts.record import Rollout

Row = dict[str, Any]
MAX_ROW_BYTES = 1 << 26


def rollout_row(rollout: Rollout, *, is_episode: bool = False) -> Row:
    """Return a rollout's columns.

    A mask of all ones is left out, except for an episode, so that every row of an episode file has
    the same columns.
    """
    row = {
        "prompt_ids": rollout.prompt_ids.tolist(),
        "response_ids": rollout.response_ids.tolist(),
        "logprobs": rollout.logprobs.tolist(),
        "finish_reason": rollout.finish_reason,
    }
    if is_episode or not rollout.response_mask.all():
        row["response_mask"] = rollout.response_mask.astype(int).tolist()
    return row


def read_rollouts(path: Path, model: Architecture) -> list[tuple[Row, Rollout]]:
    """Return each row of a rollout file, with its tokens as a rollout that has no log-probs."""
    rows = []
    for line, row in read_jsonl(path, MAX_ROW_BYTES):
        where = f"{path}, line {line}"
        prompt, response = _ids(row, "prompt_ids", where), _ids(row, "response_ids", where)
        check_tokens(prompt, response, model, where)
        mask = read_mask(row, len(response), where)
        rows.append((row, Rollout(prompt, response, response_mask=mask)))
    return rows


def check_tokens(prompt: list[Any], response: list[Any], model: Architecture, where: str) -> None:
    """Refuse tokens that `model` cannot score. `where` names their file and line."""
    for part, ids in (("prompt", prompt), ("response", response)):
        for id_ in ids:
            if type(id_) is not int or not 0 <= id_ < model.vocab_size:
                raise UserError(
                    f"{where}: the {part} holds {id_!r}. "
                    f"Token ids go from 0 to {model.vocab_size - 1}."
                )
    if not prompt:
        raise UserError(f"{where}: the prompt is empty. A response needs a token before it.")
    if len(prompt) + len(response) > model.max_positions:
        raise UserError(f"{where} is longer than the model's {model.max_positions} positions.")


def read_mask(row: Row, tokens: int, where: str) -> list[int] | bool:
    """Return the row's `response_mask`, or True if it has none and so every token was sampled."""
    mask = row.get("response_mask")
    if mask is None:
        return True
    if not (isinstance(mask, list) and len(mask) == tokens and all(m in (0, 1) for m in mask)):
        raise UserError(
            f"{where}: response_mask needs a 0 or 1 for each of the {tokens} response tokens."
        )
    return mask


def is_stream(path: Path) -> bool:
    """Tell whether `path` is a pipe or a device, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def check_writable(path: Path) -> None:
    """Raise `UserError` if `path` cannot be written. Call this before the work that fills it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from error
    target = path.resolve()
    needed = [path] if is_stream(path) else [target.parent, *filter(Path.exists, [target])]
    if path.is_dir() or not all(os.access(entry, os.W_OK) for entry in needed):
        raise UserError(f"Cannot write {path}. Name a file in a folder that you may write to.")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write a JSONL file atomically, so `path` may also be the input. Symlinks are followed."""
    target = path.resolve()
    draft = path if is_stream(path) else unfinished(target)
    try:
        with draft.open("w", encoding="utf-8") as file:
            # Columns of a Parquet file may hold dates, decimals or bytes.
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
        if draft != path:
            publish(target)
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path}: {error.strerror}.")


def _ids(row: Row, key: str, where: str) -> list[int]:
    ids = row.get(key)
    if not isinstance(ids, list):
        raise UserError(f"{where} has no list `{key}`. Give rows as `generate` writes them.")
    return ids
