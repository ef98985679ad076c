"""A site's table."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedapp.arrays import Array
from fedapp.federation.protocol import Origin
from fedapp.learning.tasks import read_outcome
from fedapp.settings import Holdout, Reading
from fedapp.tables.cells import Cells, read_cells
from fedapp.tables.reading import labelled_table
from fedapp.tables.splits import Split, hold_out, own_split
from fedapp.tables.table import Table


@dataclass(frozen=True)
class SiteData:
    """A site's rows, and how it holds some of them out."""

    name: str
    label: str
    table: Table
    rows: Array | None = None  # by default, all
    origin: Origin = "file"
    share: Callable[[Holdout], Split] | None = None  # of one table that is split up

    def split(self, holdout: Holdout, by_name: bool = False) -> Split:
        """Runs of format 1 drew a site's split by their seed and its name."""
        if self.share:
            return self.share(holdout)
        rows = np.arange(self.table.rows) if self.rows is None else self.rows
        if by_name:
            return hold_out(self.table, rows, holdout, self.name)
        return own_split(self.table, rows, holdout)


def read_table(source: Path | Cells, reading: Reading, **options: Any) -> Table:
    """The options are those of `labelled_table`."""
    cells = read_cells(source, reading) if isinstance(source, Path) else source
    return labelled_table(cells, reading, read_outcome, **options)
