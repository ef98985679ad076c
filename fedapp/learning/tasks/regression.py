"""Predicting a number, by the squared error of its standardised value."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from fedapp.arrays import Array, significant
from fedapp.errors import FedappError
from fedapp.learning import estimates
from fedapp.learning.boosting import Boosting
from fedapp.learning.estimates import Estimate
from fedapp.learning.tasks import ranking
from fedapp.learning.tasks.base import (
    Chart,
    Estimates,
    Line,
    Scores,
    Sums,
    Tally,
    Task,
    refuse_settings,
)
from fedapp.settings import Network, Settings
from fedapp.tables.reading.outcomes import Outcome, OutcomeColumns
from fedapp.tables.schema import Number, Schema
from fedapp.tables.spellings import FEW
from fedapp.tables.summary import Summaries
from fedapp.tables.table import Table

if TYPE_CHECKING:
    from torch import Tensor

FARTHEST = 1e6  # of a standardised label, so that its square fits in a sum
MOST_GROUPS = 10
FARTHEST_IN_A_MOMENT = 100.0  # so that fourth powers fit as well


class Regression(Task):
    GAUGE_RANGE = 3.0
    CURVATURE = 3.0
    RESTRAINT = 0.25
    HAS_DISPERSION = True

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        assert schema.amount
        self.label: Number = schema.amount

    @classmethod
    def recognises(cls, columns: OutcomeColumns) -> bool:
        """Whole numbers that could be the codes of classes are taken for those."""
        numbers = columns.distinct_numbers()
        if (numbers % 1).any():
            return len(numbers) > FEW / 2
        return len(numbers) > FEW and not (
            0 <= numbers.min() < 10 and numbers.max() <= 2 * len(numbers)
        )

    @classmethod
    def read(cls, columns: OutcomeColumns, name: str) -> Outcome:
        columns.refuse_time(name)
        return Outcome(name, amount=columns.reading.label)

    @classmethod
    def complete(cls, schema: Schema, summaries: Summaries, settings: Settings) -> Schema:
        refuse_settings(settings, schema.task, "horizon", "classes", "output")
        if not schema.amount:
            raise FedappError(
                f"The label {schema.label!r} has one value, or too few rows at each site to be "
                "summarised. Check --label."
            )
        return schema

    def head(self, network: Network) -> tuple[int, int]:
        return 1, 1

    def targets(self, table: Table, rows: Array) -> tuple[Array, Array]:
        standard = (table.amounts[rows] - self.label.mean) / self.label.spread
        targets = np.clip(standard, -FARTHEST, FARTHEST).astype(np.float32)[:, None]
        return targets, np.ones(len(rows), bool)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs - targets).square() / 2

    def residuals(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        return targets.T - outputs, np.array([len(targets)], float)

    def unit(self) -> tuple[float, float]:
        return self.label.spread, self.label.mean

    def boosted(self, boosting: Boosting, targets: Array) -> Array:
        return boosting.numbers(targets[:, 0])[None]

    def gauge(self, outputs: Array, targets: Array) -> Array:
        errors: Array = np.abs(outputs[..., 0, :] - targets[..., 0])
        return errors

    def profile(self, outputs: "Tensor") -> Sums:
        return {"ranked": ranking.histogram(outputs[0].numpy())}

    def groups(self, profile: Sums, min_count: int) -> Sums:
        fewest = max(min_count, int(profile["ranked"].sum()) // (2 * MOST_GROUPS))
        return {"of-bins": ranking.group_bins(profile["ranked"], fewest)}

    def sums(self, outputs: "Tensor", targets: Array, groups: Sums) -> Sums:
        labels = targets[:, 0].astype(float)
        of_bins = groups["of-bins"]
        group = of_bins[ranking.bins_of(outputs[0].numpy())]
        errors, near = np.clip(
            [labels - outputs[0].numpy(), labels], -FARTHEST_IN_A_MOMENT, FARTHEST_IN_A_MOMENT
        )
        terms = np.stack([errors**2, near**2, near, np.ones_like(near)])
        return {
            "moments": significant(terms @ terms.T),  # exact ones could be solved for the labels
            "labels": np.bincount(group, labels, of_bins[-1] + 1).astype(float),
            "squares": np.array([labels @ labels]),
        }

    def tally_metrics(self, tally: Tally) -> dict[str, float]:
        return {
            "rmse": math.sqrt(max(2 * tally.loss, 0) / tally.rows) * self.label.spread,
            "mae": tally.gauge / tally.rows * self.label.spread,
            "loss": tally.loss / tally.rows,
        }

    def measures(self, scores: Scores) -> Estimates:
        """The intervals are by the delta method, on the logarithm of an error."""
        measures = self.known_measures(scores, "rmse", "mae", "r2")
        if not scores.sums:
            return measures
        tally = scores.tally
        known = self.tally_metrics(scores.tally)
        rows = scores.tally.rows
        moments = scores.sums["moments"] / rows
        mean = scores.sums["labels"].sum() / rows
        squared = 2 * tally.loss / rows
        variation = scores.sums["squares"][0] / rows - mean**2
        if rows < 2 or squared <= 0:
            return measures | {"r2": Estimate(1.0) if variation > 1e-9 else None}

        def of_logarithm(weights: Array) -> float:
            """The variance of the mean of this combination of the moments' terms."""
            return float(weights @ moments @ weights / (rows - 1))

        error = np.array([1 / squared, 0, 0, -1])
        spread = np.array([0, 1, -2 * mean, mean**2 - variation]) / max(variation, 1e-9)
        rmse, mae = known["rmse"], known["mae"]
        measures["rmse"] = estimates.positive(rmse, rmse**2 / 4 * of_logarithm(error))
        measures["mae"] = estimates.positive(mae, (rmse**2 - mae**2) / (rows - 1))
        if variation > 1e-9:
            left = squared / variation
            rest = estimates.positive(left, left**2 * of_logarithm(error - spread))
            measures["r2"] = Estimate(1 - rest.value, 1 - (rest.high or 0), 1 - (rest.low or 0))
        return measures

    def leading(self) -> dict[str, float | None]:
        return dict.fromkeys(["rmse", "mae", "r2"])

    def charts(self, scores: Mapping[str, Scores]) -> Iterator[Chart]:
        lines = []
        for way, own in scores.items():
            group, counts = own.groups["of-bins"], own.sums["ranked"]
            rows, predicted = (
                np.bincount(group, w) for w in (counts, counts * ranking.bin_scores())
            )
            points = np.array(ranking.calibration_points(rows, predicted, own.sums["labels"]))
            lines.append(Line(way, (points * self.label.spread + self.label.mean).tolist()))
        values = [value for line in lines for point in line.points for value in point]
        ideal = Line("ideal", [(min(values),) * 2, (max(values),) * 2], is_reference=True)
        yield Chart(
            "Calibration", f"predicted “{self.schema.label}”", "observed mean", [*lines, ideal]
        )

    def predictions(self, outputs: "Tensor") -> dict[str, "Tensor"]:
        # As tensors, since ONNX would take a plain number in single precision.
        values = outputs[0].double()
        spread, mean = values.new_tensor([self.label.spread]), values.new_tensor([self.label.mean])
        return {"prediction": values * spread + mean}
