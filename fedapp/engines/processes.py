"""Flower's programs as child processes that never outlive their parent.

Run as a module, this is the keeper: it starts a command, and ends it and all its descendants once
its own standard input closes, which happens however the parent dies.
"""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


def flower_environment(home: Path) -> dict[str, str]:
    """Flower's programs start each other by name, also where no virtual environment is active."""
    return os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        # Flower's own calls stay on this machine, whatever proxy is set for others.
        "no_proxy": "*",
        "NO_PROXY": "*",
        "FLWR_LOG_LEVEL": "WARNING",  # or a SuperLink logs every poll of every site
        "FLWR_HOME": str(home),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
    }


@contextmanager
def kept(
    command: Sequence[str | Path | int], environment: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output:
        keeper = subprocess.Popen(
            [sys.executable, "-P", __file__, *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            cwd=log.parent,
            start_new_session=True,
        )
    with keeper:
        yield keeper


def _keep(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    ended = threading.Event()

    def end_after(waiting: Callable[[], object]) -> None:
        waiting()
        ended.set()

    signal.signal(signal.SIGTERM, lambda *_: ended.set())
    for waiting in (child.wait, lambda: os.read(0, 1)):
        threading.Thread(target=end_after, args=[waiting], daemon=True).start()
    family: set[psutil.Process] = set()
    while True:
        is_last = ended.wait(1)
        # A descendant whose parent has died is no longer found, so keep a list as they appear.
        family = {p for p in family if p.is_running()} | set(
            psutil.Process().children(recursive=True)
        )
        if is_last:
            break
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return child.wait()


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
