"""`fedapp train`, `evaluate` and `status`, which talk to the coordinator on this machine."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx

from fedapp.deployment.consortium import Consortium, host_and_port
from fedapp.deployment.coordinator import CONNECTION
from fedapp.engines.processes import flower_environment
from fedapp.engines.submission import flwr, follow, write_app
from fedapp.errors import FedappError
from fedapp.federation.flower.control import Control
from fedapp.federation.server.strategy import check_strategy
from fedapp.runs.earlier import handed_down
from fedapp.runs.folder import claim_folder
from fedapp.runs.progress import Progress, Watcher
from fedapp.settings import Settings, read_toml


def connect(consortium: Consortium) -> Control:
    consortium.register()
    if (config := consortium.flower_home / "config.toml").exists():
        _, port = host_and_port(read_toml(config)["superlink"][CONNECTION]["address"])
        if (control := Control(port, consortium.authority)).is_up():
            return control
    raise FedappError(
        f"The coordinator is not running. Start `fedapp coordinator {consortium.folder}`."
    )


def train(
    consortium: Consortium, settings: Settings, watch: Watcher, evaluates: bool = False
) -> Path:
    """With `evaluates`, the model of `start_from` is only tested."""
    settings = handed_down(settings)
    check_strategy(settings)
    control, folder = connect(consortium), claim_folder(settings)
    watch(Progress("Submitting the run"))
    home = consortium.flower_home
    with tempfile.TemporaryDirectory(prefix="submission-", dir=home) as app:
        settings = replace(settings, data=(), out=str(folder.absolute()))
        events = write_app(Path(app), settings, evaluates)
        run_id = int(flwr(flower_environment(home), "run", app, CONNECTION)["run-id"])
        try:
            follow(events, watch, partial(control.ending, run_id))
        except KeyboardInterrupt:
            with suppress(httpx.HTTPError):
                control.stop(run_id)
            raise
    return folder


def status(consortium: Consortium) -> tuple[list[list[str]], int]:
    """Each site with its state and since when, and the number of runs under way."""
    control = connect(consortium)
    nodes = {node.name: node for node in control.nodes() if node.status != "unregistered"}
    rows = []
    for site in sorted(consortium.register().sites):
        node = nodes.get(site)
        is_online = node is not None and node.status == "online"
        since = node and (node.last_activated_at if is_online else node.last_deactivated_at)
        rows.append(
            [site, "online" if is_online else "offline", (since or "")[:19].replace("T", " ")]
        )
    return rows, control.active_runs()
