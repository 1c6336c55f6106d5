"""Start CPU ranks as torchrun would, but fork them from a server that has imported Megatron."""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch.distributed as dist


def fork_ranks(ranks, command, environment, timeout):
    """Run `python -m *command` as each rank. As under torchrun, a failed rank ends the others."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    with patch.dict(os.environ, environment, clear=True):
        forkserver.ensure_running()
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    job = {"MASTER_ADDR": host, "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    job |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}

    with TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("stdout", "stderr")]
        processes = []
        try:
            for rank in range(ranks):
                variables = environment | job | {"RANK": rank, "LOCAL_RANK": rank}
                processes.append(context.Process(target=_run, args=(command, variables, logs)))
                processes[-1].start()
            code = _first_failure(processes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return subprocess.CompletedProcess(command, code, *(log.read_text() for log in logs))


def _first_failure(processes, timeout):
    running = {process.sentinel: process for process in processes}
    while running:
        ended = wait(running, timeout)
        assert ended, f"the ranks ran for more than {timeout} s"
        for process in map(running.pop, ended):
            process.join()
            if process.exitcode:
                return process.exitcode
    return 0


def _run(command, variables, logs):
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = list(map(str, command))
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)
