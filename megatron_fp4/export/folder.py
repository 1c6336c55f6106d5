"""The export's folder, which appears whole or not at all, and the safetensors files in it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from megatron_fp4.durable import UNFINISHED, sync
from megatron_fp4.errors import UserError

SHARD_BYTES = 2 << 30


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yield a hidden draft beside `output`, and rename it once all of it is on the disk."""
    try:
        target = output.expanduser().resolve()
        _check_unused(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(UNFINISHED, f".{target.name}.", target.parent) as private:
            # A folder of its own gets the user's usual permissions.
            draft = Path(private) / target.name
            draft.mkdir()
            yield draft
            for path in (*draft.iterdir(), draft):
                sync(path)
            # The system refuses this if anything has appeared in the target meanwhile.
            draft.rename(target)
    except UserError:
        raise
    except Exception as error:
        # safetensors and tokenizers report a full disk as errors of their own.
        if isinstance(error, OSError) or "os error" in str(error):
            raise UserError(
                f"Cannot write {output} ({error}). "
                "Check the free space and permissions there, or choose another --output."
            ) from error
        raise


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    """Write `tensors` as transformers would, holding one file's worth. Gives their size."""
    names: list[list[str]] = []
    total = 0
    for shard in _shards(tensors):
        save_file(shard, folder / str(len(names)), {"format": "pt"})
        names.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()

    count = len(names)
    weight_map: dict[str, str] = {}
    for index, members in enumerate(names):
        file = f"model-{index + 1:05d}-of-{count:05d}" if count > 1 else "model"
        path = (folder / str(index)).rename(folder / f"{file}.safetensors")
        # safetensors leaves its files private, which would shut out a server run by another user.
        path.chmod(folder.stat().st_mode & 0o666)
        weight_map |= dict.fromkeys(members, path.name)
    if count > 1:
        contents = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", contents)
    return total


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A view would keep all of its base alive, and safetensors refuses shared memory.
        shard[name] = tensor.clone()
        size += tensor.nbytes
    yield shard


def _check_unused(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(
            f"{target} already exists, and an export overwrites nothing. "
            "Remove it, or give a new folder as --output."
        )
    if target.is_mount() or target == Path.cwd():
        raise UserError(
            f"{target} is a mount point or the working directory, so a finished export could not "
            f"take its place. Give a folder inside it as --output, such as {target / 'model'}."
        )
