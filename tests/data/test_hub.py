import json

import huggingface_hub
import pytest

from megatron_fp4.errors import UserError

REPOS = {
    "x/configs": [
        "README.md",
        "main/train-00001-of-00002.jsonl",
        "main/train-00000-of-00002.jsonl",
        "main/test-00000-of-00001.jsonl",
        "socratic/train-00000-of-00001.jsonl",
    ],
    "x/flat": ["dataset_infos.json", "data/latest.jsonl", "data/latest.csv"],
    "x/splits": ["math_train.jsonl", "test/0.jsonl"],
    "x/test-only": ["test.jsonl"],
    "x/script": ["loader.py"],
}


@pytest.fixture(autouse=True)
def fake_hub(monkeypatch, tmp_path):
    def list_repo_files(repo, repo_type):
        if repo_type != "dataset" or repo not in REPOS:
            raise OSError("404 Repository Not Found")
        return REPOS[repo]

    def hf_hub_download(repo, name, repo_type):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"prompt": name, "answer": 1}))
        return str(path)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)


@pytest.mark.parametrize(
    ("spec", "files"),
    [
        ("x/configs:main", ["main/train-00000-of-00002.jsonl", "main/train-00001-of-00002.jsonl"]),
        ("x/configs:main:test", ["main/test-00000-of-00001.jsonl"]),
        ("x/flat", ["data/latest.jsonl"]),
        ("x/splits", ["math_train.jsonl"]),
        ("x/splits:test", ["test/0.jsonl"]),
        ("x/test-only", ["test.jsonl"]),
    ],
)
def test_a_spec_selects_the_files_of_one_split(spec, files, open_set):
    assert [prompt.text for prompt in open_set(f"hf:{spec}")] == files


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("x/configs", "Choose a config.*main, socratic"),
        ("x/configs:main:dev", "'dev' is not a split.*test, train"),
        ("x/script", "holds no .parquet"),
        ("x/absent", "Cannot fetch.*404"),
        ("x/flat:a:b:c", "too many parts"),
    ],
)
def test_a_spec_that_selects_nothing_says_what_there_is(spec, message, open_set):
    with pytest.raises(UserError, match=message):
        open_set(f"hf:{spec}")
