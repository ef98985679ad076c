"""The columns that a model is to predict, as a task reads them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedapp.arrays import Array
from fedapp.errors import FedappError, suggestion
from fedapp.tables.limits import check_limit
from fedapp.tables.reading import numbers
from fedapp.tables.reading.columns import ColumnReader
from fedapp.tables.reading.text import matches, without
from fedapp.tables.spellings import FEW, MAYBE_MISSING, category_key, key


@dataclass(frozen=True)
class Outcome:
    """A class for each row, a number for each row, or both."""

    task: str
    classes: pd.Categorical | None = None
    amount: str = ""  # the column of numbers
    least_amount: float = -np.inf


class OutcomeColumns:
    def __init__(self, label: pa.ChunkedArray, reader: ColumnReader) -> None:
        self.label = label
        self.reader = reader
        self.reading = reader.reading
        self.where = f"The label {self.reading.label!r} of {reader.source}"

    def chosen_task(self, known: Collection[str]) -> str:
        if (task := self.reading.task) and task not in known:
            raise FedappError(f"There is no task {task!r}. {suggestion(task, known)}")
        return task

    def refuse_time(self, task: str) -> None:
        if self.reading.time:
            raise FedappError(f"This is {task}, so --time has no meaning. Leave out one of them.")

    def categories(self) -> pd.Categorical:
        return self.reader.categories(self.reading.label, self.label)

    def distinct_numbers(self) -> Array:
        """The label's values if all are numbers, and else none. Their size may be off by the
        factor that a thousands separator makes."""
        if self._is_named_categorical():
            return np.empty(0)
        cleaned = self.reader.clean(self.reading.label, pa.chunked_array([self.label.unique()]))
        distinct = without(cleaned, MAYBE_MISSING).drop_null()
        units = numbers.units(distinct) if len(distinct) > FEW else []
        bare = numbers.bare(distinct, units[0] if len(units) == 1 else "")
        for mark, form in numbers.NUMBER.items():
            if pc.all(matches(bare, form)).as_py():
                return np.unique(numbers.to_numbers(bare, mark))
        return np.empty(0)

    def classes(self) -> pd.Categorical:
        labels = self.categories()
        if len(self.distinct_numbers()) > 1 and not self.reader.is_private:
            unsure = [n for n in labels.categories if category_key(n) in MAYBE_MISSING]
            labels = labels.remove_categories(unsure)
        count = len(labels.categories)
        if count > max(FEW, len(labels) / 2) and not self._is_named_categorical():
            raise FedappError(
                f"{self.where} has {count} values in {len(labels)} rows, like an identifier. "
                "Choose another --label, add --task regression if it is a number or, if each "
                "value is a class, name it in --categorical."
            )
        check_limit("classes", count, self.where, "Group them with --recode.")
        return labels

    def _is_named_categorical(self) -> bool:
        return key(self.reading.label) in map(key, self.reading.categorical)


ReadOutcome = Callable[[OutcomeColumns], Outcome]
