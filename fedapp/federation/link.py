"""How calls reach the sites. The server sees a `Link`, and never the engine behind it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from fedapp.federation.protocol import Call, Reply


@dataclass(frozen=True)
class Absence:
    reason: str

    @classmethod
    def invalid(cls, error: Exception) -> "Absence":
        return cls(f"its reply was invalid: {error}")


Read = Callable[[int, Reply], Any]  # raises `ValueError` for a node's reply that cannot be used
Refused = Callable[[int, str], Absence]  # takes a node's reason, and raises if the run must end


class Link(Protocol):
    def exchange(self, calls: Mapping[int, Call], read: Read, refused: Refused) -> dict[int, Any]:
        """For each node, what `read` makes of its reply, or an `Absence`."""

    def gone(self) -> Collection[int]:
        """The nodes that were missed before, and are still not back."""
