"""How a `ServerApp` tells the command that submitted it what is going on.

Flower returns only logs and a status, but both run on one machine and can share a file.
"""

from pathlib import Path

import msgspec

from fedapp.errors import printable
from fedapp.runs.progress import Progress

EVENTS = "events-file"  # its key in the run config
EVALUATES = "evaluates"  # another key: whether the model of `start-from` is only to be tested


class Event(msgspec.Struct, frozen=True):
    progress: Progress | None = None
    failure: str = ""
    is_finished: bool = False


class Events:
    """The writing end. After a plain `flwr run` there is no file, and only the log is written."""

    def __init__(self, path: str) -> None:
        self.path = path

    def watch(self, progress: Progress) -> None:
        self._tell(Event(progress), "" if progress.is_minor() else progress.text)

    def fail(self, message: str) -> None:
        self._tell(Event(failure=message), f"fedapp: the run FAILED. {message}")

    def finish(self) -> None:
        self._tell(Event(is_finished=True), "fedapp: the run succeeded.")

    def _tell(self, event: Event, line: str) -> None:
        if line:
            print(printable(line), flush=True)
        if self.path:
            with Path(self.path).open("ab") as file:
                file.write(msgspec.json.encode(event) + b"\n")


class EventReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        path.touch()

    def new_events(self) -> list[Event]:
        with self.path.open("rb") as file:
            file.seek(self.position)
            whole, newline, _ = file.read().rpartition(b"\n")
        self.position += len(whole) + len(newline)
        return [msgspec.json.decode(line, type=Event) for line in whole.splitlines()]
