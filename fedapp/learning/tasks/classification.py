"""Predicting one of several classes, by cross-entropy."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs

from fedapp.arrays import Array
from fedapp.errors import FedappError, listed
from fedapp.learning.boosting import Boosting
from fedapp.learning.tasks import ranking
from fedapp.learning.tasks.base import (
    Chart,
    Line,
    Metrics,
    Scores,
    Sums,
    Tally,
    Task,
    refuse_settings,
)
from fedapp.learning.tasks.ranking import BINS
from fedapp.settings import Network, Settings
from fedapp.tables.classes import agreed_classes
from fedapp.tables.encoding import recode
from fedapp.tables.outcomes import Outcome, OutcomeColumns
from fedapp.tables.schema import Schema
from fedapp.tables.summary import Summaries
from fedapp.tables.table import Table
from fedapp.tables.values import category_key

if TYPE_CHECKING:
    from torch import Tensor

FEWEST_STEPS = 7  # whole numbers with so many values may well be a quantity


class Classification(Task):
    @classmethod
    def recognises(cls, columns: OutcomeColumns) -> bool:
        return True

    @classmethod
    def read(cls, columns: OutcomeColumns, name: str) -> Outcome:
        columns.refuse_time(name)
        return Outcome(name, classes=columns.classes())

    @classmethod
    def complete(cls, schema: Schema, summaries: Summaries, settings: Settings) -> Schema:
        refuse_settings(settings, schema.task, "horizon")
        classes = agreed_classes(summaries, schema.label, settings.classes)
        return structs.replace(schema, classes=classes)

    def findings(self, summaries: Summaries) -> Iterator[str]:
        classes = self.schema.classes
        known, counts = set(map(category_key, classes)), Counter[str]()
        unnamed = {site: summary.unnamed_rows for site, summary in summaries.items()}
        for site, summary in summaries.items():
            named = {category_key(name): count for name, count in summary.classes.items()}
            counts.update(named)
            unnamed[site] += sum(named[name] for name in named.keys() - known)
        if any(summary.noised for summary in summaries.values()):
            yield (
                "Noise hides rare classes and categories. The model has the classes "
                f"{listed(classes, 30)}; if one is missing, list all in --classes."
            )
        elif sites := [site for site, rows in unnamed.items() if rows > 0]:
            yield (
                f"Some rows have a class that is too rare at their site to be named, or not in "
                f"--classes: at {listed(sites)}. They are used if it is one of {listed(classes)}."
            )
        sizes = [counts[name] for name in known]
        are_whole = all(name.lstrip("-").isdigit() for name in known)
        if are_whole and len(known) >= FEWEST_STEPS and max(sizes) > 4 * min(sizes):
            yield (
                f"The label has the whole numbers {classes[0]} to {classes[-1]}, which are taken "
                "as unrelated classes. If it is a quantity, add --task regression."
            )

    def head(self, network: Network) -> tuple[int, int]:
        classes = len(self.schema.classes)
        if network.output == "softmax":
            return classes, classes
        if classes != 2:
            raise FedappError(
                f"A {network.output} output needs two classes, not {classes}. Use --output softmax."
            )
        return 1, 1

    def targets(self, table: Table, rows: Array) -> tuple[Array, Array]:
        labels = recode(table.labels, rows, self.schema.classes)
        return labels[:, None], labels >= 0

    def no_targets(self) -> Array:
        return np.empty((0, 1), np.int64)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return -outputs.log_softmax(-2).gather(-2, targets)

    def largest_error(self, network: Network) -> float:
        """Among many classes, a wrong row's probability is spread thinly."""
        softmax = 2**0.5 if len(self.schema.classes) == 2 else 1.0
        return {"softmax": softmax, "sigmoid": 1.0, "tanh": 2.0}[network.output]

    def boosted(self, boosting: Boosting, targets: Array) -> Array:
        return np.log(boosting.chances(targets[:, 0], len(self.schema.classes)).T + 1e-15)

    def gauge(self, outputs: Array, targets: Array) -> Array:
        is_right: Array = outputs.argmax(axis=-2) == targets[..., 0]
        return is_right

    def blurred_gauge(self, tally: Tally, min_count: int) -> float:
        """An exact count would tell the label of each row whose prediction changes."""
        return float(min(round(tally.gauge / min_count) * min_count, tally.rows))

    def strata(self, targets: Array) -> Array:
        return targets[:, 0]

    def profile(self, outputs: "Tensor") -> Sums:
        return {
            "ranked": np.stack([np.bincount(b, minlength=2 * BINS) for b in self._bins(outputs)]),
            "predicted": np.bincount(outputs.numpy().argmax(axis=0), minlength=len(outputs)),
        }

    def groups(self, profile: Sums, min_count: int) -> Sums:
        """Classes that are seldom predicted share a last column of the confusion matrix. If even
        that has too few rows, they count as predictions of the commonest class."""
        predicted = profile["predicted"]
        is_rare = predicted < min_count
        shared = len(predicted) if predicted[is_rare].sum() >= min_count else predicted.argmax()
        return {
            "of-bins": np.stack([_group_halves(counts, min_count) for counts in profile["ranked"]]),
            "of-predictions": np.where(is_rare, shared, np.arange(len(predicted))),
        }

    def sums(self, outputs: "Tensor", targets: Array, groups: Sums) -> Sums:
        classes, labels, of_bins = len(outputs), targets[:, 0], groups["of-bins"]
        members = [
            np.bincount(group[bins[labels == k]], minlength=of_bins.max() + 1)
            for k, bins, group in zip(self._ranked(), self._bins(outputs), of_bins, strict=True)
        ]
        predicted = outputs.numpy().argmax(axis=0)
        column = groups["of-predictions"][predicted]
        cells = np.bincount(labels * (classes + 1) + column, minlength=classes * (classes + 1))
        return {
            "members": np.stack(members),
            "confusion": cells.reshape(classes, classes + 1),
            "rare-and-right": np.array([((column == classes) & (predicted == labels)).sum()]),
        }

    def tally_metrics(self, tally: Tally) -> dict[str, float]:
        return {"accuracy": tally.gauge / tally.rows, "loss": tally.loss / tally.rows}

    def metrics(self, scores: Scores) -> Metrics:
        """Balanced accuracy and AUC (one against the rest) average over the classes present."""
        metrics = self.known_metrics(scores, "accuracy", "balanced-accuracy", "loss", "auc")
        if scores.sums:
            confusion = scores.sums["confusion"]
            sizes = confusion.sum(axis=1)
            rare, also_right = confusion[:, -1], scores.sums["rare-and-right"][0]
            right = confusion.diagonal() + also_right * rare / max(rare.sum(), 1)
            recalls = right[sizes > 0] / sizes[sizes > 0]
            metrics["accuracy"] = float((confusion.trace() + also_right) / sizes.sum())
            areas = [auc(*pair) for pair in self._histograms(scores) if all(map(np.any, pair))]
            metrics["balanced-accuracy"] = float(recalls.mean())
            metrics["auc"] = float(np.mean(areas)) if areas else None
        return metrics

    def charts(self, scores: Mapping[str, Scores]) -> Iterator[Chart]:
        curves, calibrations, positive = [], [], self.schema.classes[1]
        for way, own in scores.items() if len(self.schema.classes) == 2 else ():
            ((others, members),) = self._histograms(own)
            if not (others.any() and members.any()):
                continue
            used = np.flatnonzero(others + members)[::-1]
            rates = [np.cumsum(np.r_[0, rows[used]]) / rows.sum() for rows in (others, members)]
            curves.append(Line(way, list(zip(*rates, strict=True))))
            rows = others + members
            expected = rows / (1 + np.exp(-ranking.bin_scores()))
            points = ranking.calibration_points(rows, expected, members)
            calibrations.append(Line(way, points))
        diagonal = [(0.0, 0.0), (1.0, 1.0)]
        if curves:
            yield Chart(
                "ROC curve", "share of other rows wrongly flagged", f"share of “{positive}” found",
                [*curves, Line("chance", diagonal, is_reference=True)],
            )  # fmt: skip
            yield Chart(
                "Calibration", f"predicted probability of “{positive}”", "observed share",
                [*calibrations, Line("ideal", diagonal, is_reference=True)],
            )  # fmt: skip

    def predictions(self, outputs: "Tensor") -> dict[str, "Tensor"]:
        return {"prediction": outputs.argmax(0), "probabilities": outputs.mT.softmax(1)}

    def columns(self, predictions: dict[str, Array]) -> dict[str, Any]:
        classes, chances = self.schema.classes, predictions["probabilities"].T
        return {"prediction": np.array(classes, object)[predictions["prediction"]]} | {
            f"probability_{name}": column.astype(np.float32)
            for name, column in zip(classes, chances, strict=True)
        }

    def _ranked(self) -> range:
        """The classes that rows are ranked by. Of two, the second says all."""
        classes = len(self.schema.classes)
        return range(classes == 2, classes)

    def _bins(self, outputs: "Tensor") -> Array:
        """Of each ranked class's logit against the rest, as [classes, rows]. Rows for which it is
        the prediction have bins of their own, so that no group cuts across the confusion matrix."""
        logs = outputs.log_softmax(0).numpy()[self._ranked().start :]
        logits = logs - np.log(np.maximum(-np.expm1(logs), 1e-300))
        is_predicted = outputs.numpy().argmax(axis=0) == np.array(self._ranked())[:, None]
        bins: Array = ranking.bins_of(logits) + BINS * is_predicted
        return bins

    def _histograms(self, scores: Scores) -> Iterator[tuple[Array, Array]]:
        """For each ranked class, the other rows and its own by bin. Within a group, each row is
        taken to be a member by the same share."""
        parts = scores.groups["of-bins"], scores.sums["ranked"], scores.sums["members"]
        for group, counts, members in zip(*parts, strict=True):
            share = (members / np.maximum(np.bincount(group, counts, len(members)), 1))[group]
            others, own = (
                (counts * part).reshape(2, BINS).sum(axis=0) for part in (1 - share, share)
            )
            yield others, own


def _group_halves(counts: Array, fewest: int) -> Array:
    lower, upper = counts.reshape(2, BINS)
    if min(lower.sum(), upper.sum()) < fewest:
        return ranking.group_bins(counts, fewest)
    first = ranking.group_bins(lower, fewest)
    return np.concatenate([first, first[-1] + 1 + ranking.group_bins(upper, fewest)])


def auc(negatives: Array, positives: Array) -> float:
    """The chance that a positive row outranks a negative one, from their histograms.

    >>> auc(np.array([1, 1, 0]), np.array([0, 1, 1]))
    0.875
    """
    beaten = np.cumsum(negatives) - negatives / 2
    return float((positives * beaten).sum() / positives.sum() / negatives.sum())
