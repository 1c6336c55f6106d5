"""A log of the responses that `generate` has finished, so that an interrupted run can resume."""

import glob
import json
from contextlib import suppress
from pathlib import Path

from megatron_fp4.durable import UNFINISHED
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.files import Row, is_stream, write_error


class Journal:
    """Keyed rows in one append-only file for each rank, beside the output file.

    A key is a digest of everything that determined its row, so a row that was sampled with other
    settings, weights or prompts is never looked up. If the output is a pipe or a device, nothing
    is recorded.
    """

    def __init__(self, output: Path) -> None:
        self._output = output.resolve()
        path = self._output.with_name(f"{self._output.name}.rank{world.rank()}{UNFINISHED}")
        self._path = None if is_stream(output) else path

    def read(self) -> dict[str, Row]:
        """Return the rows of earlier attempts by key, as rank 0 sees them. All ranks must call."""
        rows = {}
        for path in self._paths() if world.rank() == 0 else ():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):  # A kill may have left half a line.
                        row = json.loads(line)
                        rows[row.pop("key")] = row
        return world.gather(rows)[0]

    def add(self, key: str, row: Row) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("a", encoding="utf-8") as file:
                # The newline comes first, to separate this row from a half-written one.
                file.write("\n" + json.dumps({"key": key, **row}))
        except OSError as error:
            raise write_error(self._path, error) from error

    def remove(self) -> None:
        for path in self._paths():
            path.unlink(missing_ok=True)

    def _paths(self) -> list[Path]:
        pattern = f"{glob.escape(self._output.name)}.rank[0-9]*{UNFINISHED}"
        return sorted(self._output.parent.glob(pattern)) if self._path else []
