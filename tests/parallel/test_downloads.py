import os

import huggingface_hub
import pytest
import torch.distributed as dist

from megatron_fp4 import UserError
from megatron_fp4.chat import load_tokenizer
from megatron_fp4.data import hub
from megatron_fp4.parallel import world
from megatron_fp4.weights.source import find_model
from tests.support.runs import tiny_config


@pytest.fixture
def as_rank(monkeypatch):
    """Return a function that makes this process act as a given rank of a four-rank job."""
    store = dist.HashStore()
    monkeypatch.setattr(world, "_job_store", lambda: store)
    monkeypatch.setenv("WORLD_SIZE", "4")
    return lambda rank: monkeypatch.setenv("RANK", str(rank))


def test_only_rank_0_downloads_a_model_unless_the_cache_is_not_shared(
    as_rank, monkeypatch, tmp_path
):
    asked = []

    def snapshot_download(name, allow_patterns):
        file = "config.json" if "*.json" in allow_patterns else "model.safetensors"
        asked.append((os.environ["RANK"], file))
        (tmp_path / file).touch()
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    config = tiny_config().model.model_copy(update={"path": "owner/model"})
    for rank in range(4):
        as_rank(rank)
        if rank == 2:  # The second node has no weights yet.
            (tmp_path / "model.safetensors").unlink()
        assert find_model(config).weights_folder() == tmp_path
    assert asked == [("0", "config.json"), ("0", "model.safetensors"), ("2", "model.safetensors")]


def test_only_rank_0_downloads_a_tokenizer(as_rank, monkeypatch, tmp_path):
    load_tokenizer("digits").save(tmp_path)
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *a, **k: asked.append(a) or tmp_path
    )
    for rank in range(2):
        as_rank(rank)
        assert load_tokenizer("owner/model").encode("12") == load_tokenizer("digits").encode("12")
    assert asked == [("owner/model",)]


def test_all_ranks_get_the_data_set_revision_or_the_error_of_rank_0(as_rank, monkeypatch, tmp_path):
    def download(spec):
        assert os.environ["RANK"] == "0"
        if spec == "owner/missing":
            raise UserError("Cannot fetch it.")
        return [tmp_path], "commit"

    monkeypatch.setattr(hub, "_download", download)
    for rank in range(2):
        as_rank(rank)
        assert hub.download("owner/data") == ([tmp_path], "commit")
        with pytest.raises(UserError, match="Cannot fetch it"):
            hub.download("owner/missing")
