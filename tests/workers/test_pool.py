"""The worker pool, driven through a `Grader`."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_fp4.config.training import RewardConfig
from megatron_fp4.rewards import Grade, Grader
from tests.support.grading import grade, open_grader, reward_file
from tests.support.runs import environment

# This reward evaluates the response as Python, so each test can script what a call does.
SCRIPTED_REWARD = """
import asyncio, inspect, multiprocessing, os, signal, subprocess, sys, time

def score(data_source, solution_str, ground_truth, extra_info):
    return eval(solution_str)

async def async_score(solution_str):
    result = eval(solution_str)
    return await result if inspect.isawaitable(result) else result

def fork(in_child):
    if not (pid := os.fork()):
        return in_child()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def terminate_children():
    children = [multiprocessing.Process(target=time.sleep, args=[600]) for _ in range(10)]
    for child in children:
        child.start()
        child.terminate()
        child.join()
    return sum(child.exitcode for child in children) / 10

def double(number):
    return 2 * number

def use_pool(method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        pool.apply_async(time.sleep, [600])
        doubled = pool.apply(double, [21])
    return doubled + len(multiprocessing.active_children())

def stray(mark="stray"):
    return subprocess.Popen([mark, "600"], executable="sleep", start_new_session=True).pid

lock = asyncio.Lock()
running = most_running = 0

async def meet(count):
    global running, most_running
    running += 1
    most_running = max(most_running, running)
    while most_running < count:
        await asyncio.sleep(0.01)
    async with lock:
        await asyncio.sleep(0.01)
    running -= 1
    return most_running
"""


def exits_soon(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
        os.kill(pid, signal.SIGKILL)
        return False
    return True


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return reward_file(tmp_path_factory.mktemp("reward"), SCRIPTED_REWARD)


@pytest.fixture(scope="module")
def grader(scripted):
    with Grader(RewardConfig(function=scripted, timeout_s=60)) as grader:
        yield grader


def test_grades_keep_their_order_when_workers_finish_out_of_order(grader):
    grades = grade(grader, "time.sleep(0.1) or 0", *map(str, range(1, 256)))
    assert grades == [Grade(float(number)) for number in range(256)]
    assert grade(grader) == []


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("(data_source, ground_truth, extra_info) == ('sums', '5', {'level': 2})", Grade(1.0)),
        ("{'score': -1, 'acc': True, 'pred': '7'}", Grade(-1.0, {"acc": 1.0})),
        ("{'score': 1, 'size': 1e308}", Grade(1.0)),
        ("len({'torch', 'transformers', 'pytest', 'pyarrow'} & set(sys.modules))", Grade(0.0)),
        ("os.killpg(0, signal.SIGTERM) or os.killpg(0, signal.SIGINT) or 1", Grade(1.0)),
    ],
)
def test_a_reward_functions_return_value_becomes_a_grade(response, expected, grader):
    assert grade(grader, response) == [expected]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("float('nan')", "returned nan"),
        ("None", "returned None"),
        ("'1'", "returned '1'"),
        ("{'acc': 1}", '"score"'),
        ("sys.exit(3)", "SystemExit"),
        ("1e308", "returned 1e+308, not a number within ±1e+15"),
        ("input()", "EOFError"),
        ("os._exit(7)", "crashed its process (exit code 7)"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "crashed its process (Killed)"),
    ],
)
def test_a_failing_call_fails_only_its_own_response(response, cause, grader):
    before, failed, after = grade(grader, "1", response, "0")
    assert (before, failed.reward, after) == (Grade(1.0), None, Grade(0.0))
    assert cause in failed.error


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("fork(lambda: sys.exit(0))", 0),
        ("fork(lambda: sys.exit(4))", 4),
        ("fork(lambda: 9)", 0),
        ("fork(lambda: 1 / 0)", 1),
        ("terminate_children()", -signal.SIGTERM),
        ("use_pool('fork')", 42),
        ("use_pool('spawn')", 42),
        ("asyncio.run(asyncio.sleep(0, 3))", 3),
        ("signal.signal(signal.SIGALRM, signal.SIG_DFL) == signal.SIG_DFL", 1),
    ],
)
def test_a_reward_can_fork_and_use_signals_and_its_children_send_no_result(
    response, reward, grader
):
    grades = grade(grader, response, response, "11", "12", "13")
    assert grades == [Grade(reward), Grade(reward), Grade(11), Grade(12), Grade(13)]


def test_async_calls_share_a_loop_and_run_together_up_to_the_limit(scripted):
    with open_grader(scripted.replace(":score", ":async_score"), concurrency=16) as grader:
        assert grade(grader, *["meet(16)"] * 40) == [Grade(16.0)] * 40


def test_a_call_is_not_charged_for_the_time_in_which_others_block_the_loop(scripted):
    with open_grader(scripted.replace(":score", ":async_score"), timeout_s=2) as grader:
        grades = grade(grader, "meet(2)", *["time.sleep(0.5) or 1"] * 5, "meet(2)")
    assert grades == [Grade(2.0), *[Grade(1.0)] * 5, Grade(2.0)]


def test_what_a_reward_prints_reaches_the_terminal_as_text(scripted, capsys):
    with open_grader(scripted) as grader:
        grade(grader, r"print('\x1b[2Jgone') or os.write(2, b'\x1b]0;\xff')")
        assert grade(grader, "print('x' * 100_000) or os.write(1, b'abc')") == [Grade(3.0)]
    shown = capsys.readouterr().err
    assert "[2Jgone" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("function", "hang"), [("score", "time.sleep(600)"), ("async_score", "asyncio.sleep(600)")]
)
def test_a_hung_worker_is_replaced_and_its_subprocesses_are_killed(function, hang, scripted):
    with open_grader(scripted.replace(":score", f":{function}"), timeout_s=1) as grader:
        program, hung = grade(grader, "stray()", hang)
        assert "reward.timeout_s" in hung.error
        assert not psutil.pid_exists(int(program.reward))
        [replacement] = grade(grader, "os.getpid()")
    assert not psutil.pid_exists(int(replacement.reward))


# The script of response number n, and the error that it must get. With None, its reward must be n.
BEHAVIOURS = [
    ("{n}", None),
    ("asyncio.sleep(0.05, {n})", None),
    ("fork(lambda: sys.exit(0)) + {n}", None),
    ("fork(lambda: -1) + {n}", None),
    ("stray(MARK) and {n}", None),
    ("{{}}[{n}]", "KeyError: {n} "),
    ("stray(MARK) and os._exit({n})", "(exit code {n})"),
    ("stray(MARK) and time.sleep(600)", "reward.timeout_s"),
    ("stray(MARK) and asyncio.sleep(600)", "reward.timeout_s"),
]


@pytest.mark.parametrize("function", ["score", "async_score"])
@settings(max_examples=2)
@given(mix=st.permutations([*BEHAVIOURS, *BEHAVIOURS[:6] * 3]), workers=st.integers(2, 3))
def test_any_mix_of_faults_gives_each_call_its_own_result_and_leaks_no_process(
    function, scripted, mix, workers
):
    mark = f"stray-of-{os.getpid()}"
    before = set(psutil.Process().children(recursive=True))
    responses = [code.format(n=n).replace("MARK", repr(mark)) for n, (code, _) in enumerate(mix)]
    spec = scripted.replace(":score", f":{function}")
    with open_grader(spec, timeout_s=1, workers=workers) as grader:
        grades = grade(grader, *responses)
    for n, ((_, error), outcome) in enumerate(zip(mix, grades, strict=True)):
        assert error.format(n=n) in outcome.error if error else outcome == Grade(n)
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]


def test_a_worker_that_died_while_idle_fails_no_call(scripted):
    with open_grader(scripted) as grader:
        os.kill(int(grade(grader, "os.getpid()")[0].reward), signal.SIGKILL)
        assert grade(grader, "1") == [Grade(1.0)]


def test_a_busy_worker_and_its_subprocesses_die_with_a_killed_trainer(scripted):
    script = f"""
from tests.support.grading import grade, open_grader
grade(open_grader({scripted!r}), "print(os.getpid(), stray()) or sum(range(10**12))")
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment()) as trainer:
        worker, program = map(int, trainer.stderr.readline().split())
        trainer.kill()
        assert exits_soon(worker)
        assert exits_soon(program)
