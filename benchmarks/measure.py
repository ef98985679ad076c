"""Timing whole processes, and printing Markdown tables."""

import re
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedapp.engines.private_ray import private_environment
from fedapp.engines.processes import flower_environment, free_port

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float  # the peak over the process and its descendants, with shared pages once
    printed: str


def measure(*command, cwd=ROOT):
    """Run a command in a Flower home of its own, and then end whatever it has left running."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as output:
        ports = ("FLWR_LOCAL_SUPERLINK_HTTP_API_PORT", "FLWR_LOCAL_CONTROL_API_PORT")
        environment = flower_environment(Path(home)) | private_environment()
        environment |= {name: str(free_port()) for name in ports}
        started, peak, family, looked = time.monotonic(), 0, set(), 0
        process = psutil.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        while process.poll() is None:
            with suppress(OSError, TypeError):  # it may have just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024)
            if time.monotonic() - looked > 0.5:
                with suppress(psutil.NoSuchProcess):
                    family |= set(process.children(recursive=True))
                    alive = [member for member in (process, *family) if member.is_running()]
                    peak = max(peak, sum(member.memory_full_info().pss for member in alive))
                looked = time.monotonic()
            time.sleep(0.01)
        seconds = time.monotonic() - started
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{printed}")
    return Timing(seconds, peak / 1e6, printed)


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells):
    print(
        "|",
        " | ".join(
            f"{c:.3g}"
            if isinstance(c, float) and c < 1000
            else f"{c:.0f}"
            if isinstance(c, float)
            else str(c)
            for c in cells
        ),
        "|",
        flush=True,
    )
