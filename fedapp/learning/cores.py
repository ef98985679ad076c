"""Using all cores, without letting their number change a result.

Each piece of work runs on one thread, so its sums have one order on every machine and engine.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")
_cores = ContextVar("cores", default=1)


@contextmanager
def computing(workers: int = 0) -> Iterator[None]:
    """Let `spread` use so many cores, or with 0 all that this process may."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = torch.get_num_threads()
    # After it has freed one large block, glibc keeps such blocks and spares us their page faults.
    np.empty(31 << 20, np.uint8)
    try:
        with (
            on_cores(workers or available or 1),
            _libraries().limit(limits=1, user_api="blas"),
            np.errstate(all="ignore"),
        ):
            _prepare_thread()
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """For a part of the work, within `computing`."""
    token = _cores.set(count)
    try:
        yield
    finally:
        _cores.reset(token)


def cores() -> int:
    return _cores.get()


def spread(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """As `map`. Only a few results wait to be used, since each may be large. Within work that
    is spread already, it is `map`."""
    if cores() == 1 or len(items) == 1:
        yield from map(work, items)
        return
    under_way: deque[Future[Result]] = deque()
    for item in items:
        under_way.append(_pool(cores()).submit(work, item))
        if len(under_way) > 2 * cores():
            yield under_way.popleft().result()
    while under_way:
        yield under_way.popleft().result()


def _prepare_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments decay to denormal numbers, which are slow


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    def prepare() -> None:
        _prepare_thread()
        np.seterr(all="ignore")  # overflow is reported as a diverged run

    return ThreadPoolExecutor(threads, initializer=prepare)


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
