"""Seconds per cycle with two real sites, beside stock Flower: python -m benchmarks.deployment"""

import re
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import cycles
from benchmarks.commands import table
from benchmarks.measure import header, row
from fedapp.deployment.consortium import Consortium
from fedapp.deployment.training import train
from fedapp.engines.processes import flower_environment, free_port, kept
from fedapp.engines.submission import connection_config, superlink
from fedapp.federation.control import Control
from fedapp.settings import Settings


def ours(folder, rows):

    consortium = Consortium.create(folder / f"c{rows}", f"127.0.0.1:{free_port()}", [], ["a", "b"])
    environment, log, ends = flower_environment(folder), folder / f"{rows}.log", {}
    with ExitStack() as stack:
        stack.enter_context(kept(["fedapp", "coordinator", consortium.folder], environment, log))
        for site in "ab":
            command = [
                "fedapp",
                "site",
                consortium.kit_path(site),
                "--data",
                table(folder, rows),
                "--label",
                "y",
            ]
            stack.enter_context(kept(command, environment, log))
        while "Sites can connect" not in log.read_text():
            time.sleep(0.5)
        # The same 240 training rows, so that the file's size is the one difference.
        settings = Settings(
            cycles=20, test_size=rows - 260, baselines=False, out=str(folder / f"run{rows}")
        )
        train(consortium, settings, lambda step: ends.update({step.cycle: time.monotonic()}))
    return (ends[19] - ends[1]) / 18


def stock(folder):
    """Without TLS or node authentication, and with our quicker executor poll: all in its favour."""
    settings, control = cycles.settings_of("wdbc", 2, "fedavg", 6), Control(free_port())
    cycles.write_rows(settings, folder / "wdbc.npz")
    address, environment = f"127.0.0.1:{control.port}", flower_environment(folder)
    (folder / "config.toml").write_text(
        connection_config("own", {"address": address, "insecure": True})
    )
    with ExitStack() as stack:
        stack.enter_context(superlink(["--insecure"], control, environment, folder))
        for node in range(2):
            command = [
                "flower-supernode",
                "--insecure",
                "--superlink",
                address,
                "--port",
                free_port(),
            ]
            command += [
                "--host",
                "127.0.0.1",
                "--node-config",
                f"partition-id={node} num-partitions=2",
            ]
            stack.enter_context(kept(command, environment, folder / "nodes.log"))
        command = cycles.stock_command(settings, folder / "wdbc.npz")[:-2]
        printed = subprocess.check_output(
            command, env=environment, text=True, stderr=subprocess.STDOUT, timeout=300
        )
    return np.diff(np.array(re.findall(r"cycle [1-9]\d* .* at (\S+) s", printed), float)).mean()


if __name__ == "__main__":
    header("two sites", "s per cycle")
    with tempfile.TemporaryDirectory() as scratch:
        for rows in (300, 300_000):
            row(f"fedapp, files of {rows:,} rows", ours(Path(scratch), rows))
        row("stock Flower", stock(Path(scratch)))
