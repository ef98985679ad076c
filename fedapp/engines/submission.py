"""Handing a run to a SuperLink with `flwr run`, and following it to its real end."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from fedapp.engines.events import EVALUATES, EVENTS, EventReader
from fedapp.engines.processes import free_port, kept
from fedapp.errors import FedappError
from fedapp.federation.flower.control import Control
from fedapp.runs.progress import Watcher
from fedapp.settings import Settings
from fedapp.version import __version__

START_SECONDS, CHECK_SECONDS = 60, 3


@contextmanager
def superlink(
    options: Sequence[str | Path], control: Control, environment: Mapping[str, str], home: Path
) -> Iterator[None]:
    """A SuperLink on loopback, with its state in memory, for the length of the block."""
    command = ["flower-superlink", *options, "--host", "127.0.0.1", "--port", str(control.port)]
    command += ["--control-api-address", f"127.0.0.1:{free_port()}"]
    (log := home / "superlink.log").write_bytes(b"")
    with kept(command, environment, log) as process:
        deadline = time.monotonic() + START_SECONDS
        while not control.is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise FedappError(f"Flower's SuperLink did not start: {log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield


def flwr(environment: Mapping[str, str], *arguments: str | Path) -> dict[str, Any]:
    done = subprocess.run(
        ["flwr", *arguments, "--format", "json"],
        env=environment, capture_output=True, text=True, check=False,
    )  # fmt: skip
    answer: dict[str, Any] = json.loads(done.stdout) if done.stdout.startswith("{") else {}
    if not answer.get("success"):
        raise FedappError(f"Flower failed: {answer.get('error-message') or done.stderr[-2000:]}")
    return answer


def connection_config(name: str, connection: Mapping[str, Any]) -> str:
    """The `config.toml` of a Flower home folder that knows one SuperLink."""
    return tomli_w.dumps({"superlink": {"default": name, name: connection}})


def write_app(folder: Path, settings: Settings, evaluates: bool = False) -> EventReader:
    """A Flower app with no code of its own: it names the installed package's."""
    events = folder / "events"
    app = {
        "publisher": "fedapp",
        "components": {
            "serverapp": "fedapp.engines.flower_app:server",
            "clientapp": "fedapp.engines.flower_app:client",
        },
        "config": settings.flat() | {EVENTS: str(events), EVALUATES: evaluates},
    }
    project = {
        "name": "fedapp-run",
        "version": __version__,
        "description": "A run",
        "license": "Apache-2.0",
    }
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(
        tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}}), encoding="utf-8"
    )
    return EventReader(events)


def follow(events: EventReader, watch: Watcher, ending: Callable[[], str]) -> None:
    """Return when the run has succeeded. `ending` asks Flower whether a silent run is over."""
    checked = time.monotonic()
    while True:
        reason = ""
        if time.monotonic() - checked > CHECK_SECONDS:
            reason = ending()
            checked = time.monotonic()
        for event in events.new_events():
            checked = time.monotonic()
            if event.progress:
                watch(event.progress)
            if event.failure:
                raise FedappError(event.failure)
            if event.is_finished:
                return
        if reason:
            raise FedappError(f"The run ended early: {reason} Add --resume to go on.")
        time.sleep(0.05)
