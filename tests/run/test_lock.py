"""The folder's lock, on file systems that the tests imitate by patching the system calls."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from filelock._filesystem import _exchange

from megatron_fp4 import UserError
from megatron_fp4.run import lock
from megatron_fp4.run.lock import lock_folder
from tests.support.runs import environment

# Holds the folder under a given host name until its standard input closes.
HOLDER = """
import pathlib, socket, sys
from megatron_fp4.run import lock
socket.gethostname = lambda: sys.argv[2]
lock.HEARTBEAT_SECONDS = 0.01
with lock.lock_folder(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""
THIS_HOST = socket.gethostname()


def local_flock(*_):
    """Under Lustre's `localflock`, a lock that another node holds is granted."""


def no_flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.fixture(autouse=True)
def _quick_heartbeats_and_no_rename_exchange(monkeypatch):
    """NFS and Lustre answer `renameat2(RENAME_EXCHANGE)` with EINVAL."""
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(_exchange, "_rename_call", lambda: (lambda *_: errno.EINVAL, 2))


@pytest.fixture
def start_holder(tmp_path):
    holders = []

    def start(host):
        command = [sys.executable, "-c", HOLDER, tmp_path, host]
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        holders.append(subprocess.Popen(command, env=environment(), **pipes))
        assert holders[-1].stdout.readline() == b"locked\n"
        return holders[-1]

    yield start
    for holder in holders:
        holder.kill()
        holder.communicate()


def assert_refused(folder):
    with pytest.raises(UserError, match="Another job is training"), lock_folder(folder):
        pass


@pytest.mark.parametrize(
    ("flock", "host"),
    [(local_flock, "other"), (local_flock, THIS_HOST), (no_flock, THIS_HOST)],
    ids=["another node", "another node of the same name", "no flock"],
)
def test_a_live_job_keeps_its_folder_where_flock_does_not_hold(
    monkeypatch, start_holder, tmp_path, flock, host
):
    holder = start_holder(host)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 1.0)  # A busy machine may delay a heartbeat.
    monkeypatch.setattr(fcntl, "flock", flock)
    assert_refused(tmp_path)
    holder.stdin.close()
    assert holder.wait() == 0
    holder.stdin = None
    with lock_folder(tmp_path):
        assert (tmp_path / ".lock-holder").exists()
    assert not (tmp_path / ".lock-holder").exists()


def test_a_suspended_job_keeps_its_folder_on_its_own_node(start_holder, tmp_path):
    start_holder(THIS_HOST).send_signal(signal.SIGSTOP)
    assert_refused(tmp_path)


@pytest.mark.parametrize("host", [THIS_HOST, "other"], ids=["this node", "another node"])
def test_a_killed_jobs_folder_is_taken_over(start_holder, tmp_path, capsys, host):
    holder = start_holder(host)
    holder.kill()
    holder.wait()
    with lock_folder(tmp_path):
        assert f"pid={os.getpid()}\n" in (tmp_path / ".lock-holder").read_text()
    assert ("Waiting" in capsys.readouterr().err) == (host == "other")


@pytest.mark.parametrize("marker", ["", "filelock/2\npid=", "node/boot-id 0f3a 7"])
def test_a_marker_that_names_no_holder_causes_no_long_wait(tmp_path, capsys, marker):
    (tmp_path / ".lock-holder").write_text(marker)
    with lock_folder(tmp_path):
        assert (tmp_path / ".lock-holder").read_text() != marker
    assert "Waiting" not in capsys.readouterr().err


def test_a_start_on_a_full_disk_causes_no_wait_for_the_next_job(monkeypatch, tmp_path, capsys):
    def write_to_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full_disk:
        full_disk.setattr(os, "write", write_to_full_disk)
        with pytest.raises(UserError, match="No space left"), lock_folder(tmp_path):
            pass
    monkeypatch.setattr(socket, "gethostname", lambda: "other")
    with lock_folder(tmp_path):
        assert "Waiting" not in capsys.readouterr().err


@pytest.fixture
def has_exited(monkeypatch):
    """Stands in for `os._exit`, and ends only the heartbeat's thread."""
    event = threading.Event()
    monkeypatch.setattr(os, "_exit", lambda code: (code == 2 and event.set(), sys.exit()))
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    return event


def wait_for_a_heartbeat(marker, has_exited):
    seen = set()
    while len(seen - {None}) < 3:
        assert not has_exited.is_set()
        seen.add(lock._modified(marker))
        time.sleep(0.01)


def test_a_job_whose_folder_was_taken_exits_and_leaves_the_new_holders_marker(tmp_path, has_exited):
    with lock_folder(tmp_path):
        (tmp_path / "new").write_text("the new holder")
        (tmp_path / "new").replace(tmp_path / ".lock-holder")
        assert has_exited.wait(60)
    assert (tmp_path / ".lock-holder").read_text() == "the new holder"


def test_a_stalled_job_exits_if_another_has_come_and_gone(monkeypatch, start_holder, tmp_path):
    stalled = start_holder("other")
    stalled.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(fcntl, "flock", local_flock)
    with lock_folder(tmp_path):
        pass
    stalled.send_signal(signal.SIGCONT)
    assert stalled.wait(60) == 2


@pytest.mark.parametrize("pattern", [".lock-holder", ".lock*"])
def test_a_job_whose_marker_was_deleted_takes_its_lease_again(tmp_path, has_exited, pattern):
    with lock_folder(tmp_path):
        for _ in range(2):
            for path in sorted(tmp_path.glob(pattern), reverse=True):
                path.unlink()
            wait_for_a_heartbeat(tmp_path / ".lock-holder", has_exited)
    assert not (tmp_path / ".lock-holder").exists()


def test_a_job_outlasts_a_disk_that_fails_for_longer_than_its_lease(
    monkeypatch, tmp_path, has_exited
):
    has_tried_again = threading.Event()

    def fail(*arguments, **_):
        if isinstance(arguments[-1], bytes | memoryview):  # Only a new marker is written to.
            has_tried_again.set()
        raise OSError(errno.ENOSPC, "No space left on device")

    with lock_folder(tmp_path):
        with monkeypatch.context() as full_disk:
            full_disk.setattr(os, "utime", fail)
            full_disk.setattr(os, "write", fail)
            assert has_tried_again.wait(20)
        wait_for_a_heartbeat(tmp_path / ".lock-holder", has_exited)
