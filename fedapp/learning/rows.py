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
    labels: Array

    def __len__(self) -> int:
        return len(self.labels)


def chunks(rows: int, width: int) -> Sequence[slice]:
    step = max(1, CHUNK_CELLS // width)
    return [slice(start, start + step) for start in range(0, rows, step)]
