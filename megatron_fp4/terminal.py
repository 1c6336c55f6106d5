"""Messages and progress bars. Only rank 0 prints them, and always to standard error."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from megatron_fp4.redaction import hide_secrets


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go quiet where Rich would exit. A run must still save after Ctrl-C ends a `| tee`."""
        self.quiet = True


# Prompts and responses pass through here, so nothing is read as markup.
_console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_bars = Progress(
    *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn(),
    console=_console, transient=True,
)  # fmt: skip

# Control characters other than tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Hide secrets, and escape what a terminal would act on, so that ESC is shown as `\\x1b`."""
    text = hide_secrets(text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _is_rank_0() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print a line of plain text."""
    _print(message)


def warn(message: str) -> None:
    """Print a line that stands out as a warning."""
    _print(f"warning: {message}", "bold yellow")


def _print(message: str, style: str | None = None) -> None:
    if _is_rank_0():
        with suppress(OSError):  # The terminal has hung up, or the log's disk is full.
            _console.print(printable(message), style=style)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on a terminal. Yields a function that takes the fraction done, 0 to 1."""
    if not (_is_rank_0() and _console.is_terminal):
        yield lambda share: None
        return
    task = _bars.add_task(escape(printable(title)), total=total)
    _bars.start()
    try:
        yield lambda share: _bars.update(task, completed=round(share * total))
    finally:
        _bars.remove_task(task)
        if not _bars.tasks:
            with suppress(OSError):
                _bars.stop()
