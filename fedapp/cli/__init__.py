"""The `fedapp` command. Heavy imports wait until a command needs them."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence

from fedapp.cli import commands, deployment
from fedapp.cli.flags import Parser
from fedapp.errors import FedappError, printable
from fedapp.version import __version__


def parser() -> argparse.ArgumentParser:
    main = Parser(prog="fedapp", description="Federated learning of neural networks on tables.")
    main.add_argument("--version", action="version", version=f"fedapp {__version__}")
    choices = main.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.add_to(choices)
    deployment.add_to(choices)
    return main


def command(arguments: Sequence[str] | None = None) -> int:
    """`main` as a process of its own. Python would otherwise search torch's and pandas' million
    objects for garbage again and again, and once more as it exits."""
    gc.set_threshold(100_000)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # none is used, and one would rule out forks
    status = main(arguments)
    gc.freeze()
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack users' letters
    try:
        options = parser().parse_args(arguments)
        options.command(options)
    except FedappError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    except MemoryError:
        return _fail("There is not enough memory. Use fewer rows, columns, bins or clients.")
    except KeyboardInterrupt:
        return _fail("Interrupted.", status=130)
    return 0


def _fail(message: str, status: int = 1) -> int:
    print(f"fedapp: {printable(message)}", file=sys.stderr)
    return status
