"""Files through which a coordinator and the runs on its machine tell each other of things that
Flower has no call for."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedapp import files

VARIABLE = "FEDAPP_COORDINATOR"  # in a coordinator's processes, the folder of these files


@dataclass(frozen=True)
class Bell:
    """Whoever waits for it need not poll the SuperLink, for which each call is costly."""

    path: Path

    def ring(self) -> None:
        self.path.touch()

    def last_ring(self) -> int:
        return self.path.stat().st_mtime_ns


@dataclass(frozen=True)
class Signals:
    folder: Path

    @classmethod
    def of_this_process(cls) -> Self | None:
        """None in a simulation."""
        return cls(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def write_roster(self, nodes: dict[str, int]) -> None:
        files.write(self.folder / "roster.json", json.dumps(nodes).encode())

    def roster(self) -> dict[str, int]:
        """Each site's node id."""
        nodes: dict[str, int] = json.loads((self.folder / "roster.json").read_bytes())
        return nodes

    def beat(self) -> None:
        """The coordinator does so every second, while sites can reach it."""
        (self.folder / "beat").touch()

    def is_reachable(self) -> bool:
        return time.time() - (self.folder / "beat").stat().st_mtime < 3

    @property
    def sent(self) -> Bell:
        """A run has sent messages."""
        return Bell(self.folder / "sent")

    @property
    def replied(self) -> Bell:
        """A site's reply has reached the SuperLink."""
        return Bell(self.folder / "replied")
