import pytest

from megatron_fp4.workers.source_files import code_digest

FILES = {
    "games/play.py": "import json, numpy, rules\nasync def play(chat, row):\n    import late\n",
    "games/rules.py": "from board.cells import CELLS\nimport play\n",
    "games/late.py": "import not_installed\n",
    "games/unrelated.py": "",
    "board/cells.py": "CELLS = 9\n",
    "suite/__init__.py": "",
    "suite/episode.py": "from . import helper\n",
    "suite/helper.py": "",
}


@pytest.mark.parametrize(
    ("spec", "counted"),
    [
        ("games/play.py:play", ("games/play", "games/rules", "games/late", "board/")),
        ("suite.episode:play", ("suite/",)),
        ("suite/episode.py:play", ("suite/",)),
    ],
)
def test_the_digest_changes_with_exactly_the_files_that_a_spec_imports(
    spec, counted, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, text in FILES.items():
        before = code_digest([spec])
        (tmp_path / name).write_text(f"{text}EDITED = True\n")
        assert (code_digest([spec]) != before) == name.startswith(counted), name
