"""Download once for the whole job. Hundreds of ranks would hit the hub's rate limit."""

import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from megatron_fp4.errors import UserError

# The downloaded files, and any other result that the caller needs.
type Download[T] = tuple[list[Path], T]
# The patterns of a model's config and tokenizer files.
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
WEIGHT_FILES = "model*.safetensors"


def is_hub_name(path: str) -> bool:
    """Return whether `path` has the form owner/model, and is not a local folder."""
    has_the_form = path.count("/") == 1 and not path.startswith((".", "/", "~"))
    return has_the_form and not Path(path).is_dir()


@cache  # Otherwise `plan --search` would ask the hub again for each layout that it tries.
def drafter_folder(name: str, *, with_weights: bool) -> Path:
    """Return the folder of the published drafter `name`, and download it if that is a hub name."""
    if is_hub_name(name):
        patterns = [*SMALL_FILES, WEIGHT_FILES] if with_weights else SMALL_FILES
        return download_model("rollout.drafter", name, patterns)
    if not (folder := Path(name).expanduser()).is_dir():
        raise UserError(
            f"rollout.drafter={name} is not a folder. Give ngram, learned, or the folder or hub "
            "name of an EAGLE-3 drafter. With learned, a run goes on with its checkpoint's drafter."
        )
    return folder


def download_model(key: str, name: str, patterns: list[str]) -> Path:
    """Download the files of the hub model `name` that match `patterns`, and return their folder.

    `key` is the config key that named the model, for the error message.
    """

    def snapshot() -> Download[Path]:
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(name, allow_patterns=patterns))
        except Exception as error:  # The client raises its own, httpx's and the system's errors.
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{key}={name} is not a folder, and downloading it from the hub failed ({cause}). "
                "Check the name, or download the model and give its folder."
            ) from error
        return list(folder.rglob("*")), folder

    return download_once(f"{name} {patterns}", snapshot)[1]


def download_once[T](name: str, download: Callable[[], Download[T]]) -> Download[T]:
    """Call `download` on rank 0, and give its result or its error to the other ranks.

    `name` identifies the download among the ranks. A rank that cannot see rank 0's files calls
    `download` itself. The hub client's file lock then limits that to one download on each node.
    """
    # A command that has not imported `world` has no ranks, and must not be made to import torch.
    world = sys.modules.get("megatron_fp4.parallel.world")
    if world is None or world.size() == 1:
        return download()
    store = world.named_store("downloads")
    if world.rank() == 0:
        try:
            outcome = download()
        except UserError as error:
            store.set(name, pickle.dumps(error))
            raise
        store.set(name, pickle.dumps(outcome))
        return outcome
    outcome = pickle.loads(store.get(name))
    if isinstance(outcome, UserError):
        raise outcome
    return outcome if all(file.exists() for file in outcome[0]) else download()
