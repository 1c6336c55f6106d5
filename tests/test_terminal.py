import subprocess
import sys

import pytest

from megatron_fp4.terminal import printable, say, warn
from tests.support.runs import environment


@pytest.mark.parametrize("show", [say, warn])
def test_control_characters_are_printed_escaped(show, capsys):
    show("a\x1b]0;title\x07\x9b2J\rb\u202e\ud83d [red]é")
    assert r"a\x1b]0;title\x07\x9b2J\rb\u202e\ud83d [red]é" in capsys.readouterr().err


def test_printable_keeps_newlines_and_tabs():
    assert printable("a\tb\r\nc\n") == "a\tb\nc\n"


def test_printing_to_a_closed_pipe_does_not_end_the_program():
    code = "from megatron_fp4.terminal import say; open(0).read(); say('a'); print('went on')"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], env=environment(), **pipes) as program:
        program.stderr.close()
        program.stdin.close()
        assert program.stdout.read() == b"went on\n"
