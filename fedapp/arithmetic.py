"""The state of the processor that training needs, to be quick and to repeat bit for bit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def use_one_thread() -> None:
    """Sums then have one order on every engine. At these sizes one thread is the fastest, too."""
    torch.set_num_threads(1)
    _thread_pools().limit(limits=1, user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """The same for a while, in a process that belongs to someone else."""
    threads = torch.get_num_threads()
    with _thread_pools().limit(limits=1, user_api="blas"):
        use_one_thread()
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@contextmanager
def quick_arithmetic() -> Iterator[None]:
    """Adam's moments decay to denormal numbers, which are slow. Overflow is reported later."""
    torch.set_flush_denormal(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        torch.set_flush_denormal(False)
