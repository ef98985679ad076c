"""Encoded rows, as learning sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from fedapp.arrays import Array

CHUNK_CELLS = 1 << 19  # inputs are expanded and shuffled in pieces that stay in the CPU's cache


class Inputs(Protocol):
    """A float32 matrix, or anything that builds its rows on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Array | slice, /) -> Array: ...


@dataclass(frozen=True)
class Rows:
    inputs: Inputs
    targets: Array  # [rows, what the task needs]

    def __len__(self) -> int:
        return len(self.targets)

    def picked(self, rows: Array) -> "Rows":
        """Some of them, without a copy of their inputs."""
        return Rows(_Picked(self.inputs, rows), self.targets[rows])


@dataclass(frozen=True)
class _Picked:
    inputs: Inputs
    rows: Array

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Array | slice, /) -> Array:
        return self.inputs[self.rows[rows]]


def chunks(count: int, cells_each: int) -> Sequence[slice]:
    step = max(1, CHUNK_CELLS // cells_each)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
