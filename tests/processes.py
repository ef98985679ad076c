"""Finding, and in the end stopping, the processes that a test has started."""

import os
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

from fedapp.engines.processes import free_port

MARK = "FEDAPP_TEST_MARK"


@contextmanager
def marked():
    """Processes started in this block inherit a mark, even if they detach."""
    mark = uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(MARK, mark)
        try:
            yield mark
        finally:
            for process in survivors(mark):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def survivors(mark):
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(MARK) == mark and process.pid != os.getpid()
    ]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.05)
    return result


@contextmanager
def dead_proxies():
    """For this process and those that it starts, every kind of proxy is set, and none answers."""
    with pytest.MonkeyPatch.context() as patch:
        for name, scheme in {"HTTP": "http", "HTTPS": "http", "ALL": "socks5"}.items():
            patch.setenv(f"{name}_PROXY", f"{scheme}://127.0.0.1:{free_port()}")
        for name in ("no_proxy", "NO_PROXY"):
            patch.delenv(name, raising=False)
        yield
