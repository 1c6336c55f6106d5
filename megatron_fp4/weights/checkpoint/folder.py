"""Find checkpoint folders and check their integrity. This imports no torch."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from megatron_fp4.errors import UserError
from megatron_fp4.weights.checkpoint.lora import LORA

# Version 1 holds whole weights. Version 2 holds LoRA adapters, and the identity of their base.
_WHOLE_WEIGHTS, _ADAPTERS = _FORMAT_VERSIONS = (1, 2)
CHECKPOINTS = "checkpoints"
# The checkpoint in which a run keeps its starting weights, if it needs them and they may vanish.
REFERENCE = "reference"
MANIFEST = "manifest.json"
TENSORS = "tensors"


def checkpoint_folder(run_dir: Path, step: int) -> Path:
    return run_dir / CHECKPOINTS / f"step-{step:06d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """List a run's complete checkpoints, oldest first. An unfinished save has another name."""
    folders = (run_dir / CHECKPOINTS).glob("step-*")
    named = [folder for folder in folders if re.fullmatch(r"step-[0-9]+", folder.name)]
    return sorted(named, key=lambda folder: int(folder.name.removeprefix("step-")))


def is_checkpoint(folder: Path) -> bool:
    return (folder / TENSORS / "metadata.json").exists()


def write_manifest(folder: Path) -> None:
    """Record the format version, and the checksum or size of every file in `folder`."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): _fingerprint(path) for path in paths}
    version = _ADAPTERS if LORA in files else _WHOLE_WEIGHTS
    manifest = {"format_version": version, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def verify(folder: Path) -> None:
    """Check every file against the manifest, without reading any tensor."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest["format_version"]) not in _FORMAT_VERSIONS:
            raise UserError(
                f"The checkpoint {folder} has format version {version}, and this release reads "
                f"versions up to {_FORMAT_VERSIONS[-1]}. Use the release that wrote it."
            )
        for name, fingerprint in manifest["files"].items():
            if _fingerprint(folder / name) != fingerprint:
                raise damaged(folder, f"{name} has changed since it was written")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, cause: object) -> UserError:
    """Build the error for a damaged checkpoint. It names the previous one, if there is one."""
    fix = "Restore it from a copy"
    others = list_checkpoints(folder.parent.parent)
    if folder in others[1:]:
        fix += f", or move it away to go back to {others[others.index(folder) - 1].name}"
    first_line = str(cause).strip().partition("\n")[0]
    return UserError(f"The checkpoint {folder} is damaged ({first_line}). {fix}.")


def _fingerprint(path: Path) -> dict[str, Any]:
    # Data files are too large to hash. Each tensor in them has a CRC, which its reader checks.
    if path.suffix == ".distcp":
        return {"bytes": path.stat().st_size}
    return {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
