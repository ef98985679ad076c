"""Seconds per cycle with real sites, beside stock Flower: python -m benchmarks.deployment"""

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
from fedapp.federation.flower.control import Control
from fedapp.settings import Settings


def ours(folder, sites, rows, blend):
    (folder := folder / f"{sites}-{rows}-{blend}").mkdir()
    names = [f"site{index}" for index in range(sites)]
    consortium = Consortium.create(folder / "c", f"127.0.0.1:{free_port()}", [], names)
    environment, log, ends = flower_environment(folder), folder / "all.log", {}
    with ExitStack() as stack:
        stack.enter_context(kept(["fedapp", "coordinator", consortium.folder], environment, log))
        for site in names:
            command = [
                "fedapp",
                "site",
                consortium.kit_path(site),
                "--data",
                table(folder, rows),
                "--label",
                "y",
                "--test-size",
                rows - 260,
            ]
            stack.enter_context(kept(command, environment, log))
        while "Sites can connect" not in log.read_text():
            time.sleep(0.5)
        # The same 240 training rows, so that the file's size is the one difference.
        settings = Settings(
            cycles=20,
            early_stopping=False,
            test_size=rows - 260,
            baselines=False,
            blend=blend,
            out=str(folder / "run"),
        )
        train(consortium, settings, lambda step: ends.update({step.cycle: time.monotonic()}))
    return (ends[19] - ends[1]) / 18


def stock(folder, sites):
    """Without TLS or node authentication, and with our quicker executor poll: all in its favour."""
    settings, control = cycles.settings_of("wdbc", sites, "fedavg", 6), Control(free_port())
    cycles.write_rows(settings, folder / "wdbc.npz")
    address, environment = f"127.0.0.1:{control.port}", flower_environment(folder)
    (folder / "config.toml").write_text(
        connection_config("own", {"address": address, "insecure": True})
    )
    with ExitStack() as stack:
        stack.enter_context(superlink(["--insecure"], control, environment, folder))
        for node in range(sites):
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
                f"partition-id={node} num-partitions={sites}",
            ]
            stack.enter_context(kept(command, environment, folder / "nodes.log"))
        command = cycles.stock_command(settings, folder / "wdbc.npz")[:-2]
        printed = subprocess.check_output(
            command, env=environment, text=True, stderr=subprocess.STDOUT, timeout=900
        )
    return np.diff(np.array(re.findall(r"cycle [1-9]\d* .* at (\S+) s", printed), float)).mean()


if __name__ == "__main__":
    header("work", "s per cycle")
    with tempfile.TemporaryDirectory() as scratch:
        for case in ((3, 300, True), (3, 300, False), (3, 300_000, False), (12, 300, False)):
            name = "fedapp, {} sites, files of {:,} rows, blend: {}".format(*case)
            row(name, ours(Path(scratch), *case))
        row("stock Flower, 3 sites", stock(Path(scratch), 3))
