"""Create an export's folder atomically, so that it appears complete or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_fp4.durable import UNFINISHED, sync
from megatron_fp4.errors import UserError


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `output`. When the block ends, sync it and rename it."""
    try:
        target = output.expanduser().resolve()
        _check_unused(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(UNFINISHED, f".{target.name}.", target.parent) as private:
            # The temporary directory has mode 0700, but a subfolder follows the user's umask.
            staging = Path(private) / target.name
            staging.mkdir()
            yield staging
            for path in (*staging.iterdir(), staging):
                sync(path)
            # The rename fails if anything has appeared in the target meanwhile.
            staging.rename(target)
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
