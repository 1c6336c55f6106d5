"""Atomic file operations: a crash at any moment leaves either the old state or the new one.

To write `path`, write `unfinished(path)` and then call `publish(path)`.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_fp4.errors import UserError

UNFINISHED = ".unfinished"


def unfinished(path: Path) -> Path:
    """Return the temporary name that `path` has while it is being written or removed."""
    return path.with_name(path.name + UNFINISHED)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Flush the file or folder `unfinished(path)` to disk, and then rename it to `path`."""
    draft = unfinished(path)
    for part in (*draft.rglob("*"), draft):
        sync(part)
    draft.replace(path)
    sync(path.parent)


def remove_folder(folder: Path) -> None:
    """Rename the folder and then delete it, so that a crash leaves no half of it in place."""
    shutil.rmtree(folder.rename(unfinished(folder)), ignore_errors=True)


@contextmanager
def writing_to(run_dir: Path) -> Iterator[None]:
    """Report an `OSError` in the block as a `UserError` about `run_dir`."""
    try:
        yield
    except OSError as error:
        raise cannot_write(run_dir, error) from error


def cannot_write(run_dir: Path, cause: object) -> UserError:
    return UserError(
        f"Cannot write to run.dir={run_dir} ({cause}). Check its free space, quota and "
        "permissions, then run the same command again. Earlier checkpoints are untouched."
    )
