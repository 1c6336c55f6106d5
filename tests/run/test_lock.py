import errno
import threading

import pytest

from megatron_fp4 import UserError
from megatron_fp4.run import lease as module
from megatron_fp4.run.lease import lease


def succeed(*_):
    """Under Lustre's `localflock`, a lock that another node holds is granted."""


def unsupported(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(module, "BEAT_SECONDS", 0.01)


@pytest.mark.parametrize(("flock", "node"), [(succeed, "other/1"), (unsupported, "own/1")])
def test_a_live_job_keeps_its_folder_where_flock_does_not_hold(monkeypatch, tmp_path, flock, node):
    monkeypatch.setattr(module, "_MISSED_BEATS", 10_000)  # A busy machine may delay a beat.
    monkeypatch.setattr(module.fcntl, "flock", flock)
    monkeypatch.setattr(module, "node_name", lambda: "own/1")
    with lease(tmp_path):
        monkeypatch.setattr(module, "node_name", lambda: node)
        with pytest.raises(UserError, match="Another job is training"), lease(tmp_path):
            pass
    with lease(tmp_path):
        assert (tmp_path / ".lock-holder").read_text().startswith(node)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


@pytest.mark.parametrize(
    ("record", "is_watched"),
    [(f"{module.node_name()} a 7", False), ("other/1 a 7", True), ("", True)],
    ids=["this node", "another node", "cut short"],
)
def test_a_killed_job_gives_up_its_folder(tmp_path, capsys, record, is_watched):
    (tmp_path / ".lock-holder").write_text(record)
    with lease(tmp_path):
        assert (tmp_path / ".lock-holder").read_text() != record
    assert ("Watching" in capsys.readouterr().err) == is_watched


def test_a_job_that_was_taken_for_dead_exits_and_leaves_the_new_holder(monkeypatch, tmp_path):
    codes, has_exited = [], threading.Event()
    monkeypatch.setattr(module.os, "_exit", lambda code: (codes.append(code), has_exited.set()))
    with lease(tmp_path):
        (tmp_path / "new").write_text("other/1 b 0")
        (tmp_path / "new").replace(tmp_path / ".lock-holder")
        assert has_exited.wait(60)
    assert set(codes) == {2}
    assert (tmp_path / ".lock-holder").read_text() == "other/1 b 0"
