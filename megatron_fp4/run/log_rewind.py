"""Rewinds a run's logs to the step of its checkpoint, so that a resume logs no step twice.

What the later steps logged is first copied to another file, so a crash at any moment loses nothing.
Only a half-written last record is dropped.
"""

import itertools
import json
import os
import struct
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from megatron_fp4.durable import sync

# A record in an event file is a header (the length and its CRC), the event, and the event's CRC.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


def free_folder(run_dir: Path, stem: str) -> Path:
    """Return the first of `STEM-1`, `STEM-2` and so on that does not exist in `run_dir`."""
    names = (run_dir / f"{stem}-{number}" for number in itertools.count(1))
    return next(folder for folder in names if not os.path.lexists(folder))


def parse_row(line: bytes) -> dict[str, Any] | None:
    """Return a line of a JSONL log as a row with a `step`, or None if it is no whole row."""
    try:
        row: dict[str, Any] = json.loads(line)
        return row if line.endswith(b"\n") and isinstance(row["step"], int) else None
    except (ValueError, KeyError, TypeError):
        return None


def rewind_rows(path: Path, step: int, aside: Path) -> int:
    """Move the lines of a JSONL log that follow its rows of `step` to the file `aside`.

    Returns the step of the last row that was kept, or 0 if there is none.
    """
    if not path.is_file():
        return 0
    kept = whole = last_step = 0
    with path.open("rb") as file:
        for line in file:
            whole += len(line) if line.endswith(b"\n") else 0
            if (row := parse_row(line)) and row["step"] <= step:
                kept, last_step = whole, row["step"]
    _move_tail(path, kept, whole, aside)
    return last_step


def rewind_events(folder: Path, step: int, aside: Path) -> None:
    """Move the TensorBoard events that follow those of `step` to files in the folder `aside`."""
    for path in folder.glob("events.out.tfevents.*"):
        kept = whole = last_summary = 0
        size = path.stat().st_size
        with path.open("rb") as file:
            while whole + _HEADER.size <= size:
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                if (end := file.tell() + length + _FOOTER_BYTES) > size:
                    break
                try:
                    event = Event.FromString(file.read(length))
                except DecodeError:
                    break
                if kept == whole and event.step <= step:
                    kept = end
                if event.HasField("summary"):
                    last_summary = end
                whole = file.seek(end)
        _move_tail(path, kept, last_summary, aside / path.name)


def _move_tail(path: Path, start: int, end: int, aside: Path) -> None:
    """Append the bytes from `start` to `end` to `aside`, and then truncate `path` at `start`."""
    if start < end:
        aside.parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as source, aside.open("ab") as target:
            source.seek(start)
            target.write(source.read(end - start))
        sync(aside)
    os.truncate(path, start)
