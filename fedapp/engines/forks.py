"""Copies of this process that work for it. Unlike threads, they never wait for Python's lock."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Generic, ParamSpec, TypeVar

import torch

from fedapp.errors import FedappError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def can_fork() -> bool:
    """A fork is unsafe on macOS, and beside a caller's threads that may be training too. Torch
    refuses one once it has seen a GPU, and `multiprocessing` within a pool's worker."""
    return (
        sys.platform == "linux"
        and threading.current_thread() is threading.main_thread()
        and not torch.accelerator.is_available()
        and not multiprocessing.current_process().daemon
    )


class Fork(Generic[Arguments, Result]):
    """It begins with all that this process has in memory, at no cost until either changes it."""

    def __init__(self, work: Callable[Arguments, Iterable[Result]]) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, far_end), daemon=True)
        with far_end:
            self._process.start()

    def start(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        with suppress(ConnectionError):  # `results` will tell
            self._pipe.send((arguments, keywords))

    def results(self) -> Iterator[Result]:
        """The fork waits with each one until it is taken."""
        while (outcome := self._receive()) is not None:
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self) -> Result | Exception | None:
        try:
            outcome: Result | Exception | None = self._pipe.recv()
        except (EOFError, OSError):
            raise FedappError(
                "A worker process was killed, perhaps for lack of memory. Add --workers 1, and "
                "--resume to go on."
            ) from None
        return outcome


def _serve(work: Callable[..., Iterable[object]], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends its forks
    sys.stderr = sys.__stderr__  # the progress bar's stand-in may have been locked at the fork
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        arguments, keywords = pipe.recv()
        try:
            for result in work(*arguments, **keywords):
                pipe.send(result)
            pipe.send(None)
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)


def _end_with_parent() -> None:
    """Even if that is killed, since a fork also holds its lock on the run."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
