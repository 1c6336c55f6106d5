import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

from megatron_fp4 import UserError, load_config
from megatron_fp4.learner.forward import score
from megatron_fp4.model.weight_modules import ExpertProjection
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.training.algorithms.grpo import GRPO
from megatron_fp4.training.trainer import open_run
from megatron_fp4.weights.checkpoint.folder import write_manifest
from megatron_fp4.weights.checkpoint.tensors import CheckpointTensors
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import find_model
from tests.support.runs import tiny_config

DATA, INDEX, HEAD = "tensors/__0_0.distcp", "tensors/.metadata", "output_layer.weight"


def logprobs(policy):
    return score(policy, [Rollout([1, 2], [3, 4, 5], [])], 1.0, 64).logprobs[0].tolist()


def load(path):
    config = load_config(None, [f"model.path={path}"])
    return load_policy(find_model(config.model), config, trainable=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return a two-step run's folder, and the in-memory model's log-probs after each step."""
    run_dir, scores = tmp_path_factory.mktemp("trained"), []
    settings = ("run.steps=2", "run.save_every=1", "precision.recipe=nvfp4-w4a16")
    with open_run(
        tiny_config(f"run.dir={run_dir}", "model.tokenizer=digits", *settings), GRPO
    ) as run:
        for step in run.steps():
            run.finish_step(step, GRPO(run).step(step))
            scores.append(logprobs(run.learner.policy))
    return run_dir, scores


@pytest.fixture
def checkpoint(trained, tmp_path):
    return shutil.copytree(trained[0] / "checkpoints/step-000002", tmp_path / "copy")


def test_a_run_folder_loads_its_newest_checkpoint_and_an_older_one_can_be_named(trained):
    run_dir, (first, second) = trained
    assert first != second
    assert logprobs(load(run_dir)) == second
    assert logprobs(load(run_dir / "checkpoints/step-000001")) == first


def test_a_checkpoint_carries_its_shape_and_tokenizer(checkpoint):
    source = find_model(load_config(None, [f"model.path={checkpoint}"]).model)
    original = find_model(tiny_config("model.tokenizer=digits").model)
    assert (source.architecture, source.eos_ids) == (original.architecture, original.eos_ids)
    assert source.tokenizer.encode("12+3=") == original.tokenizer.encode("12+3=")


def test_loading_for_inference_holds_one_bf16_projection_at_a_time(checkpoint, monkeypatch):
    filled, held, fill = [], [], ExpertProjection.fill

    def counting_fill(module, values):
        fill(module, values)
        filled.append(module)
        held.append(sum(len(other.weight) > 0 for other in filled))

    monkeypatch.setattr(ExpertProjection, "fill", counting_fill)
    load(checkpoint)
    assert held == [1, 1, 1, 1]


def test_a_run_folder_with_no_checkpoint_is_refused_as_a_model(tmp_path):
    (tmp_path / "config.yaml").write_text("run: {steps: 5}")
    with pytest.raises(UserError, match="a run with no checkpoint"):
        load(tmp_path)


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", [DATA, INDEX, "manifest.json", "progress.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 50)])
def test_a_checkpoint_with_a_missing_or_truncated_file_is_refused(checkpoint, file, damage):
    damage(checkpoint / file)
    with pytest.raises(UserError, match=f"{checkpoint} is damaged"):
        load(checkpoint)


def test_one_flipped_bit_in_a_weight_is_found(checkpoint):
    row = CheckpointTensors(checkpoint).read(HEAD, slice(3, 4)).view(torch.uint8).numpy().tobytes()
    flip_bit(checkpoint / DATA, (checkpoint / DATA).read_bytes().index(row))
    with pytest.raises(UserError, match="fails its checksum"):
        load(checkpoint)


def test_another_format_version_is_refused(checkpoint):
    (checkpoint / "manifest.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="has format version 3"):
        load(checkpoint)


class Trap:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["index", "tensor", "tensor that the index calls bytes"])
def test_loading_runs_no_code_from_the_checkpoint(checkpoint, tmp_path, place):
    index = trap = Trap(tmp_path / "code ran")
    if place != "index":
        index = pickle.loads((checkpoint / INDEX).read_bytes())
        torch.save(trap, checkpoint / "tensors/trap.distcp")
        entry = index.storage_data[MetadataIndex(HEAD, (0, 0))]
        entry.relative_path, entry.offset = "trap.distcp", 0
        entry.length = (checkpoint / "tensors/trap.distcp").stat().st_size
        if place != "tensor":
            index.state_dict_metadata[HEAD] = BytesStorageMetadata()
            index.storage_data[MetadataIndex(HEAD)] = entry
    (checkpoint / INDEX).write_bytes(pickle.dumps(index))
    (checkpoint / "manifest.json").unlink()
    write_manifest(checkpoint)  # The checkpoint's author controls the checksums too.
    with pytest.raises(UserError, match="is damaged"):
        load(checkpoint)
    assert not (tmp_path / "code ran").exists()
