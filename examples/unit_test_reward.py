"""A reward that runs the response's last Python block against the row's tests, in a child process.

megatron-fp4 train reward.function=examples/unit_test_reward.py:compute_score reward.workers=16

Each row has a `tests` column, of Python that raises if the code is wrong, such as
`assert add(2, 3) == 5`.

This is no sandbox. It limits time and memory, but the code runs as you: it can read, change and
delete your files, use the network, and start or signal processes. It also shares a process with
the tests, so code that is written to cheat can pass. Train with it only inside a container that
holds nothing of value.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

CODE_BLOCK = re.compile(r"^```(?:python3?|py)?[ \t]*\r?\n(.*?)^```", re.DOTALL | re.MULTILINE)

# Success is marked by a file and not by the exit code, because the code could call `sys.exit(0)`.
RUNNER = """
import json, pathlib, resource, sys
case = json.load(sys.stdin)
resource.setrlimit(resource.RLIMIT_AS, (case["memory"], case["memory"]))
passed = pathlib.Path("passed").absolute()
names = {"__name__": "solution"}
exec(case["code"], names)
exec(case["tests"], names)
passed.touch()
"""


def compute_score(
    solution_str: str, row: dict[str, Any], seconds: float = 5.0, memory_gib: float = 2.0
) -> dict[str, float]:
    """Keep `seconds` below reward.timeout_s, so that slow code is wrong and not an error."""
    tests = row["tests"]
    blocks = CODE_BLOCK.findall(solution_str.rpartition("</think>")[2])
    correct = bool(blocks) and passes(blocks[-1], tests, seconds, int(memory_gib * 2**30))
    return {"score": correct, "correct": correct, "has_code": bool(blocks)}


def passes(code: str, tests: str, seconds: float, memory: int) -> bool:
    case = json.dumps({"code": code, "tests": tests, "memory": memory})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with subprocess.Popen(
            [sys.executable, "-I", "-c", RUNNER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={},
            process_group=0,
        ) as child:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(case.encode(), timeout=seconds)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        return (Path(folder) / "passed").exists()
