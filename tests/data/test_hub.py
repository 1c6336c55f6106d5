import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from megatron_fp4.errors import UserError

COMMIT = "c0ffee" + "0" * 34
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: socratic
  data_files: [{split: train, path: socratic/train-*}]
---
"""
SHARDS = [
    "main/train-00001-of-00002.jsonl",
    "main/train-00000-of-00002.jsonl",
    "main/test-00000-of-00001.jsonl",
    "socratic/train-00000-of-00001.jsonl",
]
REPOS = {
    "x/configs": ["README.md", *SHARDS],
    "x/folders": SHARDS,
    "x/flat": ["dataset_infos.json", "data/latest.jsonl", "data/latest.csv"],
    "x/splits": ["train/math.jsonl", "test/0.jsonl"],
    "x/words": ["training.jsonl", "testing.jsonl"],
    "x/test-only": ["test.jsonl"],
    "x/script": ["loader.py"],
}


class Hub(BaseHTTPRequestHandler):
    """A mock hub that serves repository info, file listings and files.

    Each data file has one row, whose prompt is the file's name.
    """

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api").removeprefix("/datasets/")
        owner, name, call, _, file = (*path.split("/", 4), "", "", "")[:5]
        repo = f"{owner}/{name}"
        if repo not in REPOS:
            return self.send_error(404)
        if call == "resolve":
            text = CARD if file == "README.md" else json.dumps({"prompt": file, "answer": 1})
        elif call == "tree":
            text = json.dumps(
                [{"type": "file", "path": f, "size": 1, "oid": f} for f in REPOS[repo]]
            )
        else:
            text = json.dumps({"id": repo, "sha": COMMIT})
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(text.encode()).hexdigest())
        self.send_header("Content-Length", len(text))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("spec", "files"),
    [
        ("x/configs:main", ["main/train-00000-of-00002.jsonl", "main/train-00001-of-00002.jsonl"]),
        ("x/configs:main:test", ["main/test-00000-of-00001.jsonl"]),
        ("x/flat", ["data/latest.jsonl"]),
        ("x/folders:socratic", ["socratic/train-00000-of-00001.jsonl"]),
        ("x/folders:main:test", ["main/test-00000-of-00001.jsonl"]),
        ("x/words", ["training.jsonl"]),
        ("x/words:test", ["testing.jsonl"]),
        ("x/splits", ["train/math.jsonl"]),
        ("x/splits:test", ["test/0.jsonl"]),
        ("x/test-only", ["test.jsonl"]),
    ],
)
def test_a_hub_source_selects_the_files_of_one_split(spec, files, open_set):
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
def test_an_invalid_hub_source_is_refused_with_the_cause_or_the_options(spec, message, open_set):
    with pytest.raises(UserError, match=message):
        open_set(f"hf:{spec}")


def test_only_the_chosen_split_is_fetched_and_it_then_opens_offline(
    open_set, monkeypatch, tmp_path
):
    assert open_set("hf:x/words:test").revisions == {"x/words": COMMIT}
    assert [path.name for path in tmp_path.rglob("*.jsonl")] == ["testing.jsonl"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_set("hf:x/words:test")[0].text == "testing.jsonl"
    with pytest.raises(UserError, match=r"Cannot fetch.*hf download x/words"):
        open_set("hf:x/words")
