"""What a task must define, and the sums that all tasks share.

Tensors have the rows on their last axis. Test rows are scored in two sums over the sites: first a
`profile` of the predictions, which uses no label, and then `sums` of the labels, within groups
of rows that the profile shows to be large enough.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from msgspec import Struct, field

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.learning.boosting import Boosting
from fedapp.learning.estimates import Estimate
from fedapp.settings import Network, Settings
from fedapp.tables.reading.outcomes import Outcome, OutcomeColumns
from fedapp.tables.schema import Schema
from fedapp.tables.summary import Summaries
from fedapp.tables.table import Table

if TYPE_CHECKING:
    from torch import Tensor

Sums = dict[str, np.ndarray]  # whole or real numbers that add up over rows, and so over sites
Estimates = dict[str, Estimate | None]


class Tally(Struct, frozen=True):
    """The few sums that judge a cycle."""

    rows: int = 0
    gauge: float = field(default=0.0, name="correct")  # of `Task.gauge`; format 1 gave the name
    loss: float = 0.0


class Scores(Struct, frozen=True):
    """All that one model's metrics and figures need. Noised scores have only the tally."""

    tally: Tally
    groups: Sums = {}
    sums: Sums = {}  # the profile's, and the labels'
    stated: dict[str, Estimate] = {}  # by a site about itself, in place of the sums


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, float]]
    is_reference: bool = False
    is_stepped: bool = False
    colour: int | None = None  # by default each line has its own


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    x_ticks: Sequence[float] = ()  # given for counts that double
    is_percent: bool = False


class Task(ABC):
    GAUGE_RANGE: ClassVar[float] = 1.0  # of one row, in a noised score
    CURVATURE: ClassVar[float] = 1.0  # how much more sharply the loss bends than cross-entropy
    PRIOR: ClassVar[float] = 0.0  # the least of a blend's member, where each row tells little
    RESTRAINT: ClassVar[float] = 1.0  # on its dropout and penalties; less where a row tells much
    RATIO: ClassVar[str] = ""  # what a linear model's coefficient is the logarithm of
    HAS_DISPERSION: ClassVar[bool] = False  # the loss is a likelihood only after scaling

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    # Reading and agreeing

    @classmethod
    @abstractmethod
    def recognises(cls, columns: OutcomeColumns) -> bool:
        """Whether this is plainly the task, where the settings name none."""

    @classmethod
    @abstractmethod
    def read(cls, columns: OutcomeColumns, name: str) -> Outcome: ...

    @classmethod
    @abstractmethod
    def complete(cls, schema: Schema, summaries: Summaries, settings: Settings) -> Schema:
        """Add to the merged schema what this task needs, or say why it cannot be learnt."""

    def with_rule(self, settings: Settings) -> Schema:
        """The schema with what the settings say about turning outputs into predictions."""
        refuse_settings(settings, self.schema.task, "positive", "threshold")
        return self.schema

    def findings(self, summaries: Summaries) -> Iterator[str]:
        yield from ()

    # Learning

    @abstractmethod
    def head(self, network: Network) -> tuple[int, int]:
        """The last layer's units and biases."""

    @abstractmethod
    def targets(self, table: Table, rows: Array) -> tuple[Array, Array]:
        """What the loss needs, as [rows, anything], and which rows can be used."""

    def no_targets(self) -> Array:
        """Those of no rows."""
        return np.empty((0, 1), np.float32)

    @abstractmethod
    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """One value a row, [..., 1, rows], so that differential privacy can clip it."""

    def largest_error(self, network: Network) -> float:
        """The length of the loss's gradient at the last layer that hardly a row exceeds."""
        return 2.0

    def dispersion(self, tally: Tally) -> float:
        """What the loss must be divided by to be a negative log likelihood."""
        return max(2 * tally.loss / tally.rows, 1e-9) if self.HAS_DISPERSION else 1.0

    def shifts(self) -> Array:
        """The ways in which a site's own offset may move the outputs, as [outputs, shifts]."""
        return np.ones((self.head(Network())[1], 1))

    @abstractmethod
    def residuals(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        """Observed minus expected, as [shifts, rows], and the variance of each shift's total."""

    def equations(self) -> dict[str, Array]:
        """A linear model's, by name: each as a combination of the last layer's units."""
        return {"": np.ones(1)}

    def unit(self) -> tuple[float, float]:
        """The factor and the offset that turn an output into the user's unit."""
        return 1.0, 0.0

    def boosted(self, boosting: Boosting, targets: Array) -> Array:
        """Gradient-boosted trees' outputs for the test rows, as the network would give them."""
        raise FedappError(f"There is no boosting for {self.schema.task}. Leave out --boosting.")

    def gauge(self, outputs: Array, targets: Array) -> Array:
        """A second value for each row that users follow from cycle to cycle, if there is one."""
        return np.zeros(targets.shape[:-1])

    def blurred_gauge(self, tally: Tally, min_count: int) -> float:
        """The sum of the gauge as it may leave a site."""
        return float(f"{tally.gauge:.4g}")

    def strata(self, targets: Array) -> Array:
        """Kinds of rows whose loss differs by nature, so that the audit compares like with like."""
        return np.zeros(len(targets), int)

    # Scoring

    @abstractmethod
    def profile(self, outputs: "Tensor") -> Sums: ...

    @abstractmethod
    def groups(self, profile: Sums, min_count: int) -> Sums:
        """From the sites' total profile, groups of at least so many rows."""

    @abstractmethod
    def sums(self, outputs: "Tensor", targets: Array, groups: Sums) -> Sums: ...

    @abstractmethod
    def tally_metrics(self, tally: Tally) -> dict[str, float]:
        """For a tally with rows. The first is the one that users follow."""

    @abstractmethod
    def measures(self, scores: Scores) -> Estimates:
        """Always with the same keys, the headline first."""

    @abstractmethod
    def leading(self) -> dict[str, float | None]:
        """The measures that a report leads with, each with the value to aim at if that is not
        simply the highest or the lowest."""

    def details(self, scores: Scores) -> dict[str, Any]:
        """Further tables for `metrics.json` and the task's template, from label sums."""
        return {}

    def caveats(self, scores: Scores) -> Iterator[str]:
        """What a reader of the headline must know, from label sums."""
        yield from ()

    def with_threshold(self, validation: Scores, target: str) -> Schema:
        """The schema with a rule that meets a target, in a task that accepts the setting."""
        return self.schema

    def doubts_its_rule(self, summaries: Summaries) -> bool:
        """Whether `rule_sums` should tell if the usual way to predict is of any use."""
        return False

    def rule_sums(self, outputs: "Tensor") -> Sums:
        return {}

    def with_useful_rule(self, sums: Sums) -> Schema:
        return self.schema

    @abstractmethod
    def charts(self, scores: Mapping[str, Scores]) -> Iterator[Chart]:
        """For the models that have label sums, by their names. The federated one comes first."""

    # Predicting

    @abstractmethod
    def predictions(self, outputs: "Tensor") -> dict[str, "Tensor"]:
        """ONNX's outputs, with the rows first. Whole numbers are positions among the classes."""

    def columns(self, predictions: dict[str, Array]) -> dict[str, Any]:
        """The same as a table's columns."""
        return predictions

    def prediction_caveats(self, predictions: dict[str, Array]) -> Iterator[str]:
        yield from ()

    # Shared by all tasks

    def estimates(self, scores: Scores) -> Estimates:
        return {key: scores.stated.get(key, own) for key, own in self.measures(scores).items()}

    def metrics(self, scores: Scores) -> dict[str, float | None]:
        return {key: own.value if own else None for key, own in self.estimates(scores).items()}

    def as_tensor(self, targets: Array, outputs: "Tensor") -> "Tensor":
        """The targets as `loss` takes them beside these outputs."""
        like = outputs if targets.dtype.kind == "f" else outputs.new_empty(0).long()
        return like.new_tensor(targets).mT

    def row_losses(self, outputs: "Tensor", targets: Array) -> Array:
        return self.loss(outputs, self.as_tensor(targets, outputs)).numpy()[..., 0, :]

    def tally(self, outputs: "Tensor", targets: Array) -> Tally:
        gauge = self.gauge(outputs.numpy(), targets)
        loss = self.row_losses(outputs, targets)
        return Tally(len(targets), float(gauge.sum()), float(loss.sum()))

    def scores(self, outputs: "Tensor", targets: Array, min_count: int = 1) -> Scores:
        """Where all rows are at hand."""
        if not len(targets):
            return Scores(Tally())
        profile = self.profile(outputs)
        groups = self.groups(profile, min_count)
        sums = profile | self.sums(outputs, targets, groups)
        return Scores(self.tally(outputs, targets), groups, sums)

    def known_measures(self, scores: Scores, *names: str) -> Estimates:
        """The tally's metrics among `names`, and None for the others."""
        known = self.tally_metrics(scores.tally) if scores.tally.rows else {}
        return {name: Estimate(known[name]) if name in known else None for name in names}


def refuse_settings(settings: Settings, task: str, *keys: str) -> None:
    """For settings that only another task has a use for."""
    for key in keys:
        if getattr(settings, key) != getattr(Settings, key):
            raise FedappError(f"This is {task}, so --{key} has no meaning. Leave it out.")
