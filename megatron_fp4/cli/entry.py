"""Runs a command, and turns its failure into a message and an exit code."""

import os
import sys
import time
import traceback
from typing import NoReturn

from megatron_fp4.cli import commands, diagnose, export, plan  # noqa: F401  # Adds commands.
from megatron_fp4.cli.arguments import app
from megatron_fp4.errors import MismatchError, UserError
from megatron_fp4.terminal import printable

_RANK_0_HEAD_START_SECONDS = 3


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. It exits 2 for a `UserError`, 3 for a mismatch and 1 for any other."""
    try:
        app(arguments, prog_name="megatron-fp4")
    except (UserError, MismatchError) as error:
        # Usually every rank raises the same error. torchrun ends all ranks once one has exited,
        # so this head start for rank 0 prints the message once.
        if os.environ.get("RANK", "0") != "0":
            time.sleep(_RANK_0_HEAD_START_SECONDS)
        _fail(str(error), 2 if isinstance(error, UserError) else 3)
    except Exception as error:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        _fail(f"{type(error).__name__}: {error}", 1)
    except SystemExit:
        # Close the process groups, if any. Importing the module here would slow down `--help`.
        if world := sys.modules.get("megatron_fp4.parallel.world"):
            world.leave()
        raise


def _fail(message: str, code: int) -> NoReturn:
    where = f" on rank {os.environ['RANK']}" if int(os.environ.get("WORLD_SIZE", 1)) > 1 else ""
    sys.stdout.flush()
    print(f"error{where}: {printable(message)}", file=sys.stderr, flush=True)
    # A normal exit could hang on ranks that are still inside a collective.
    os._exit(code)
