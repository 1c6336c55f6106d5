"""File operations that leave the old state or the new one, whenever the machine stops."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_fp4.errors import UserError

UNFINISHED = ".unfinished"


def unfinished(path: Path) -> Path:
    """The name that `path` has while it is being written or removed."""
    return path.with_name(path.name + UNFINISHED)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Give the unfinished file or folder its name, once all of it is on the disk."""
    draft = unfinished(path)
    for part in (*draft.rglob("*"), draft):
        sync(part)
    draft.replace(path)
    sync(path.parent)


def remove_folder(folder: Path) -> None:
    shutil.rmtree(folder.rename(unfinished(folder)), ignore_errors=True)


@contextmanager
def writing_to(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(run_dir, error) from error


def cannot_write(run_dir: Path, cause: object) -> UserError:
    return UserError(
        f"Cannot write to run.dir={run_dir} ({cause}). Check its free space, quota and "
        "permissions, then run the same command again. Earlier checkpoints are untouched."
    )
