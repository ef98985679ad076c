"""Flower's simulation engine, through `flwr run` and a SuperLink that lasts for one run."""

import os
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedapp.engines.private_ray import private_environment
from fedapp.engines.processes import flower_environment, free_port, kept
from fedapp.engines.submission import connection_config, flwr, follow, write_app
from fedapp.errors import FedappError
from fedapp.federation.control import Control
from fedapp.federation.run import Progress, Watcher
from fedapp.settings import Settings

START_SECONDS = 60


def run_on_ray(settings: Settings, nodes: int, watch: Watcher) -> None:
    """The `ServerApp` writes the run folder, so the paths in `settings` must be absolute."""
    watch(Progress("Starting Flower and Ray"))
    with tempfile.TemporaryDirectory(prefix="fedapp-") as scratch:
        home, port = Path(scratch), free_port()
        (home / "config.toml").write_text(
            connection_config("own", {"address": f"127.0.0.1:{port}", "insecure": True})
        )
        environment = flower_environment(home) | private_environment()
        command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
        command += ["--port", str(port), "--control-api-address", f"127.0.0.1:{free_port()}"]
        workers = settings.workers or min(os.cpu_count() or 1, nodes)
        federation = (
            f"num-supernodes={nodes} client-resources-num-cpus=1 init-args-num-cpus={workers}"
        )
        with kept(command, environment, log := home / "superlink.log") as superlink:
            events, control = (
                write_app(home / "app", replace(settings, clients=nodes)),
                Control(port),
            )
            deadline = time.monotonic() + START_SECONDS
            while not control.is_up():
                if superlink.poll() is not None or time.monotonic() > deadline:
                    raise FedappError(
                        f"Flower's SuperLink did not start: {log.read_text()[-2000:]}"
                    )
                time.sleep(0.1)
            started = flwr(environment, "run", home / "app", "--federation-config", federation)
            follow(events, watch, partial(control.ending, int(started["run-id"])))
