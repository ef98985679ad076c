"""Flower's simulation engine, through `flwr run` and a SuperLink that lasts for one run."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedapp.engines.private_ray import private_environment
from fedapp.engines.processes import flower_environment, free_port
from fedapp.engines.submission import connection_config, flwr, follow, superlink, write_app
from fedapp.federation.flower.control import Control
from fedapp.runs.progress import Progress, Watcher
from fedapp.settings import Settings


def run_on_ray(settings: Settings, nodes: int, watch: Watcher) -> None:
    """The `ServerApp` writes the run folder, so the paths in `settings` must be absolute."""
    watch(Progress("Starting Flower and Ray"))
    with tempfile.TemporaryDirectory(prefix="fedapp-") as scratch:
        home = Path(scratch)
        port = free_port()
        (home / "config.toml").write_text(
            connection_config("own", {"address": f"127.0.0.1:{port}", "insecure": True})
        )
        environment = flower_environment(home) | private_environment()
        workers = settings.workers or min(os.cpu_count() or 1, nodes)
        federation = (
            f"num-supernodes={nodes} client-resources-num-cpus=1 init-args-num-cpus={workers}"
        )
        with superlink(["--insecure", "--simulation"], control := Control(port), environment, home):
            events = write_app(home / "app", replace(settings, clients=nodes))
            started = flwr(environment, "run", home / "app", "--federation-config", federation)
            follow(events, watch, partial(control.ending, int(started["run-id"])))
