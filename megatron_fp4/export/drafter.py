"""Put a checkpoint's drafter into an export, in the format of the `speculators` package."""

import shutil
from pathlib import Path

from megatron_fp4.durable import sync
from megatron_fp4.weights.drafter import DRAFTER
from megatron_fp4.weights.hf.configs import MODEL_CONFIG, read_json, write_json


def export_drafter(saved: Path, staging: Path, output: Path, draft_tokens: int) -> None:
    """Copy the drafter in `saved` into `staging`, the export that will be renamed to `output`."""
    (folder := staging / DRAFTER).mkdir()
    for file in saved.glob("model*.safetensors*"):
        shutil.copyfile(file, folder / file.name)
    config = read_json(saved / MODEL_CONFIG)
    config.pop("auto_map", None)  # A published drafter's names code that is not copied.
    config["speculators_config"] = {
        "algorithm": "eagle3",
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
        "verifier": {
            "name_or_path": str(output.expanduser().absolute()),
            "architectures": read_json(staging / MODEL_CONFIG).get("architectures", []),
        },
    }
    write_json(folder / MODEL_CONFIG, config)
    for file in folder.iterdir():
        sync(file)
