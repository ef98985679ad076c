"""The one encoding that all sites use."""

from typing import Literal

from msgspec import Struct

Kind = Literal["number", "date", "category", "identifier", "empty"]
DEFAULT_TASK = "classification"  # what format 1 stored, without saying so


class Number(Struct, frozen=True, rename="kebab", omit_defaults=True):
    """A numeric column. Missing values are read as the mean."""

    name: str
    mean: float
    spread: float
    edges: tuple[float, ...] = ()  # each pair of neighbours is an input that rises from 0 to 1
    centres: tuple[float, ...] = ()  # the means of those inputs, which are taken off
    has_missing: bool = False
    is_date: bool = False
    usual: tuple[float, float] | None = None  # the lowest and highest of the sites' group means

    @property
    def is_standardised(self) -> bool:
        """Whether the standardised value is an input too. A single bin says the same."""
        return len(self.edges) != 2


class Category(Struct, frozen=True, rename="kebab", omit_defaults=True):
    """A column with one input for each value. The empty value stands for a missing one."""

    name: str
    values: tuple[str, ...]
    is_list: bool = False  # a cell may have several of them


class Hazards(Struct, frozen=True):
    """The times that a survival model works with."""

    starts: tuple[float, ...]  # of the intervals within which the hazard is constant
    rate: float  # events for each unit of time at risk, over all rows
    horizons: tuple[float, ...]
    grid: tuple[float, ...]  # the ends of the steps in which test rows are counted


class Schema(Struct, frozen=True, omit_defaults=True):
    label: str
    classes: tuple[str, ...]
    numbers: tuple[Number, ...]
    categories: tuple[Category, ...]
    task: str = DEFAULT_TASK
    amount: Number | None = None  # the outcome's number, if it has one
    hazards: Hazards | None = None
    positive: str = ""  # of two classes, the one to find; format 1 took the second
    threshold: float | None = None  # its probability from which it is predicted
    is_threshold_automatic: bool = False
    is_linear: bool = False  # no number is clipped, and a category's first value is its reference
    units: tuple[tuple[str, str], ...] = ()  # columns, and the unit that their cells stated

    @property
    def inputs(self) -> int:
        numeric = sum(len(n.centres) + n.is_standardised + n.has_missing for n in self.numbers)
        return numeric + sum(len(category.values) for category in self.categories)

    @property
    def kinds(self) -> dict[str, Kind]:
        kinds: dict[str, Kind] = {n.name: "date" if n.is_date else "number" for n in self.numbers}
        return kinds | {category.name: "category" for category in self.categories}
