"""A site's table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedapp.arrays import Array
from fedapp.federation.protocol import Origin
from fedapp.learning.tasks import read_outcome
from fedapp.settings import Holdout, Reading
from fedapp.tables.reading.cells import Cells
from fedapp.tables.reading.files import read_cells
from fedapp.tables.reading.tables import labelled_table
from fedapp.tables.schema import Kind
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
    share: Callable[[Holdout, bool], Split] | None = None  # of one table that is split up

    def split(self, holdout: Holdout, by_name: bool = False) -> Split:
        """Runs of format 1 drew a site's split by their seed and its name, and ignored copies."""
        if self.share:
            return self.share(holdout, by_name)
        rows = np.arange(self.table.rows) if self.rows is None else self.rows
        if by_name:
            return hold_out(replace(self.table, originals=None), rows, holdout, self.name)
        return own_split(self.table, rows, holdout)


def read_table(
    source: Path | Cells, reading: Reading, kinds: Mapping[str, Kind] = {}, **options: Any
) -> Table:
    """The options are those of `labelled_table`."""
    cells = read_cells(source, reading, kinds) if isinstance(source, Path) else source
    return labelled_table(cells, reading, read_outcome, kinds=kinds, **options)
