from megatron_fp4.weights.hf import files
from tests.support.exports import SMALL_SHARDS, export_every_kind
from tests.support.hf_models import save_hf_model
from tests.support.runs import run_ranks, write_rows

LAYOUTS = ("4,4,1", "2,2,2", "1,2,1")


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.glob("*/*")}


def test_every_layout_exports_the_same_bytes_and_tied_embeddings_stay_equal_under_pp(
    tmp_path, monkeypatch
):
    models = tmp_path / "models"
    for family in ("qwen", "granite"):
        save_hf_model(models / family, family)
    # So few tokens that one of 4 replicas has no work, and that TP must pad them.
    write_rows(models / "prompts.jsonl", [{"prompt": "aaaaa"}, {"prompt": "aaaab"}])
    monkeypatch.setattr(files, "SHARD_BYTES", SMALL_SHARDS)
    export_every_kind(models, tmp_path / "one-rank")
    expected = contents(tmp_path / "one-rank")
    assert sum(path.suffix == ".safetensors" for path in expected) > 20

    run_ranks(4, "tests.support.exports", models, tmp_path, *LAYOUTS)
    for layout in LAYOUTS:
        found = contents(tmp_path / layout)
        assert found.keys() == expected.keys()
        assert not [path for path in expected if found[path] != expected[path]], layout
