"""Load and save a drafter in the format of the `speculators` package.

A checkpoint keeps its drafter in a subfolder. No embedding is stored: the drafter uses the
policy's, and so do `speculators` and servers when a drafter has none.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron_fp4.config.loading import RUN_CONFIG, load_config
from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.errors import UserError
from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.model.drafter import DraftModel
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel.downloads import drafter_folder
from megatron_fp4.terminal import say, warn
from megatron_fp4.weights.hf.configs import MODEL_CONFIG, write_json
from megatron_fp4.weights.hf.files import SafetensorsFolder, write_safetensors
from megatron_fp4.weights.source import ModelSource

DRAFTER = "drafter"
_HEAD = "lm_head.weight"


def saved_drafter(source: ModelSource) -> Path | None:
    """Return the folder of the drafter that the checkpoint `source` holds, if it has one."""
    if source.folder is None or not source.is_checkpoint:
        return None
    return source.folder / DRAFTER if (source.folder / DRAFTER).is_dir() else None


def find_drafter(setting: str, source: ModelSource) -> Path | None:
    """Return the folder from which `rollout.drafter` takes the weights, or None for new ones.

    A checkpoint's own drafter comes first, unless the setting names another than its run's did.
    """
    saved = saved_drafter(source)
    if setting == "learned":
        return saved
    if saved is not None and load_config(saved.parent / RUN_CONFIG).rollout.drafter == setting:
        return saved
    return drafter_folder(setting, with_weights=True)


def load_drafter(policy: Policy, setting: str, source: ModelSource) -> DraftModel:
    """Load or create the drafter that `rollout.drafter` names. Every rank must call this."""
    folder, architecture = find_drafter(setting, source), policy.architecture
    if folder is None:
        model = DraftModel(DrafterShape.new(architecture), policy)
        model.initialize()
        say("The drafter starts from random weights.")
        return model
    model = DraftModel(DrafterShape.read(folder, architecture), policy)
    _read_weights(model, folder)
    say(f"Loaded the drafter in {folder}.")
    return model


def drafter_for_sampling(
    policy: Policy, config: RolloutConfig, source: ModelSource
) -> DraftModel | None:
    """Load the drafter of a command that trains none. By default that is the checkpoint's own."""
    setting = config.drafter if "drafter" in config.model_fields_set else "learned"
    if setting == "ngram" or not (config.draft_tokens and policy.precision.aligned):
        return None
    if find_drafter(setting, source) is not None:
        return load_drafter(policy, setting, source)
    if config.drafter == "learned":
        warn("rollout.drafter=learned, but the model has no drafter, so n-grams make the drafts.")
    return None


def save_drafter(model: DraftModel, folder: Path) -> None:
    """Write the drafter's config and weights to the new folder `folder`."""
    folder.mkdir()
    write_json(folder / MODEL_CONFIG, model.shape.config)
    write_safetensors(folder, _stored_tensors(model))


def _stored_tensors(model: DraftModel) -> Iterator[tuple[str, Tensor]]:
    for name, weight in model.views(model.flat.cpu()):
        form = model.shape.weights[name]
        tensors = {part: weight.new_empty(shape) for part, shape in form.shapes.items()}
        for part, rows, elements in form.spans(range(weight.numel())):
            tensors[part][rows].view(-1).copy_(weight.view(-1)[elements])
        yield from tensors.items()
    ids, vocab_size = model.token_ids.cpu(), model.policy.architecture.vocab_size
    yield _HEAD, model.head[: len(ids)].cpu()
    if len(ids) < vocab_size:
        yield "d2t", ids - torch.arange(len(ids))
        yield "t2d", torch.isin(torch.arange(vocab_size), ids)


def _read_weights(model: DraftModel, folder: Path) -> None:
    stored, shape = SafetensorsFolder(folder), model.shape

    def read(name: str, expected: tuple[int, ...]) -> Tensor:
        if (found := stored.shapes.get(name)) != expected:
            problem = f"has no {name}" if found is None else f"has {name} of shape {list(found)}"
            raise UserError(
                f"The drafter in {folder} {problem}, but its config.json needs {list(expected)}."
            )
        return stored.read(name)

    for name, weight in model.views(model.flat):
        form = shape.weights[name]
        tensors = {part: read(part, expected) for part, expected in form.shapes.items()}
        for part, rows, elements in form.spans(range(weight.numel())):
            weight.view(-1)[elements].copy_(tensors[part][rows].flatten())
    size, vocab_size = shape.vocab_size, model.policy.architecture.vocab_size
    if size != vocab_size:
        ids = torch.arange(size) + read("d2t", (size,))
        if ids[0] < 0 or ids[-1] >= vocab_size or (ids.diff() <= 0).any():
            raise UserError(
                f"The d2t of the drafter in {folder} does not give ascending token ids "
                f"below the policy's {vocab_size}."
            )
        model.token_ids.copy_(ids)
    model.head[:size].copy_(read(_HEAD, (size, shape.hidden_size)))
    model.has_own_head = True
