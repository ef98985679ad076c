"""Predicting one of several classes, by cross-entropy."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import structs

from fedapp.arrays import Array
from fedapp.errors import FedappError, listed, suggestion
from fedapp.learning import estimates
from fedapp.learning.boosting import Boosting
from fedapp.learning.estimates import Estimate
from fedapp.learning.tasks import ranking
from fedapp.learning.tasks.base import (
    Chart,
    Estimates,
    Scores,
    Sums,
    Tally,
    Task,
    refuse_settings,
)
from fedapp.learning.tasks.case_charts import case_charts
from fedapp.learning.tasks.cases import Cases, logit_of, parse_threshold, rule_measures
from fedapp.learning.tasks.ranking import BINS
from fedapp.settings import Network, Settings
from fedapp.tables.classes import agreed_classes, class_counts
from fedapp.tables.encoding import recode
from fedapp.tables.merging import counts_by_value
from fedapp.tables.reading.outcomes import Outcome, OutcomeColumns
from fedapp.tables.schema import Schema
from fedapp.tables.spellings import category_key, position_of, positions_of
from fedapp.tables.summary import Summaries
from fedapp.tables.table import Table

if TYPE_CHECKING:
    from torch import Tensor

FEWEST_STEPS = 7  # whole numbers with so many values may well be a quantity
FEWEST_OF_A_CLASS = 10  # test rows; a rarer class would swing a mean over the classes
HARDLY_ANY, RARE = 0.2, 0.2  # of the cases, and of the rows
RISK_MEASURES = (
    "auc", "average-precision", "brier", "calibration-slope", "calibration-intercept",
    "sensitivity", "specificity", "ppv", "npv",
)  # fmt: skip


class Classification(Task):
    RATIO = "odds ratio"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.classes = schema.classes
        self.is_binary = len(schema.classes) == 2
        self.positive = self.classes.index(schema.positive) if schema.positive else 1
        # The classes that rows are ranked by. Of two, the positive one says all.
        self.ranked = [self.positive] if self.is_binary else list(range(len(self.classes)))
        # Added to the outputs before the largest is picked.
        self.leaning = np.zeros((len(self.classes), 1))
        self.leaning[self.positive] = -logit_of(schema.threshold or 0.5)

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
        counts = counts_by_value(class_counts(summaries), classes)
        rarer = min(reversed(classes), key=lambda name: counts[name])
        return structs.replace(schema, classes=classes, positive=rarer * (len(classes) == 2))

    def with_rule(self, settings: Settings) -> Schema:
        if not self.is_binary:
            many = f"a label of {len(self.classes)} classes"
            refuse_settings(settings, many, "positive", "threshold")
            return self.schema
        asked = settings.positive or self.classes[self.positive]
        if (index := position_of(asked, positions_of(self.classes))) < 0:
            hint = suggestion(settings.positive, self.classes)
            raise FedappError(f"There is no class {settings.positive!r} for --positive. {hint}")
        measure, risk = parse_threshold(settings.threshold) if settings.threshold else ("", None)
        threshold = None if measure else risk
        return structs.replace(
            self.schema,
            positive=self.classes[index],
            threshold=threshold,
            is_threshold_automatic=False,
        )

    def findings(self, summaries: Summaries) -> Iterator[str]:
        classes = self.classes
        unnamed = {
            site: summary.unnamed_rows + counts_by_value(summary.classes, classes)[None]
            for site, summary in summaries.items()
        }
        if any(summary.noised for summary in summaries.values()):
            yield (
                "Noise hides rare classes and categories. The model has the classes "
                f"{listed(classes, 30)}; if one is missing, list all in --classes."
            )
        elif sites := [site for site, rows in unnamed.items() if rows > 0]:
            yield (
                f"All rows of the classes {listed(classes)} are used, and no others. There may be "
                f"others at {listed(sites)}: a class that is rare at a site is not named there."
            )
        counts = counts_by_value(class_counts(summaries), classes)
        sizes = [counts[name] for name in classes]
        are_whole = all(category_key(name).lstrip("-").isdigit() for name in classes)
        if are_whole and len(classes) >= FEWEST_STEPS and max(sizes) > 4 * min(sizes):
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

    def shifts(self) -> Array:
        return np.eye(len(self.classes))[:, self.ranked]

    def residuals(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        odds = np.exp(outputs - outputs.max(axis=0))
        chances = odds[self.ranked] / odds.sum(axis=0)
        observed = np.array(self.ranked)[:, None] == targets.T
        return observed - chances, (chances * (1 - chances)).sum(axis=1)

    def equations(self) -> dict[str, Array]:
        """The positive class against the other, or else each against the first."""
        units = dict(zip(self.classes, np.eye(len(self.classes)), strict=True))
        reference = units.pop(self.classes[1 - self.positive])
        return {name: unit - reference for name, unit in units.items()}

    def boosted(self, boosting: Boosting, targets: Array) -> Array:
        return np.log(boosting.chances(targets[:, 0], len(self.schema.classes)).T + 1e-15)

    def gauge(self, outputs: Array, targets: Array) -> Array:
        is_right: Array = self._predicted(outputs) == targets[..., 0]
        return is_right

    def blurred_gauge(self, tally: Tally, min_count: int) -> float:
        """An exact count would tell the label of each row whose prediction changes."""
        return float(min(round(tally.gauge / min_count) * min_count, tally.rows))

    def strata(self, targets: Array) -> Array:
        return targets[:, 0]

    def profile(self, outputs: "Tensor") -> Sums:
        return {
            "ranked": np.stack([np.bincount(b, minlength=2 * BINS) for b in self._bins(outputs)]),
            "predicted": np.bincount(self._predicted(outputs.numpy()), minlength=len(outputs)),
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
        classes = len(outputs)
        labels = targets[:, 0]
        of_bins = groups["of-bins"]
        members = [
            np.bincount(group[bins[labels == k]], minlength=of_bins.max() + 1)
            for k, bins, group in zip(self.ranked, self._bins(outputs), of_bins, strict=True)
        ]
        predicted = self._predicted(outputs.numpy())
        column = groups["of-predictions"][predicted]
        cells = np.bincount(labels * (classes + 1) + column, minlength=classes * (classes + 1))
        return {
            "members": np.stack(members),
            "confusion": cells.reshape(classes, classes + 1),
            "rare-and-right": np.array([((column == classes) & (predicted == labels)).sum()]),
        }

    def tally_metrics(self, tally: Tally) -> dict[str, float]:
        return {"accuracy": tally.gauge / tally.rows, "loss": tally.loss / tally.rows}

    def measures(self, scores: Scores) -> Estimates:
        common = "accuracy", "balanced-accuracy", "loss"
        names = (*RISK_MEASURES, *common) if self.is_binary else (*common, "auc")
        measures = self.known_measures(scores, *names)
        if not scores.sums:
            return measures
        confusion = scores.sums["confusion"]
        sizes = confusion.sum(axis=1)
        counted = self._counted(scores)
        rare, also_right = confusion[:, -1], scores.sums["rare-and-right"][0]
        right = confusion.diagonal() + also_right * rare / max(rare.sum(), 1)
        measures["accuracy"] = estimates.share(right.sum(), sizes.sum())
        recalls = right[counted] / sizes[counted]
        steadied = ((right + 1) / (sizes + 2))[counted]
        variance = np.mean(steadied * (1 - steadied) / sizes[counted]) / counted.sum()
        measures["balanced-accuracy"] = estimates.chance(recalls.mean(), variance, sizes.sum())
        if not self.is_binary:
            areas = [self._cases(scores, k).auc() for k in np.flatnonzero(counted).tolist()]
            values = [area.value for area in areas if area]
            return measures | {"auc": Estimate(float(np.mean(values))) if values else None}
        cases = self._cases(scores)
        positive, other = self.positive, 1 - self.positive
        flagged = confusion[[positive, other], positive]
        return measures | {
            "auc": cases.auc(),
            "average-precision": cases.average_precision(),
            "brier": cases.brier(),
            "calibration-slope": cases.calibration_slope(),
            "calibration-intercept": cases.calibration_intercept(),
            **rule_measures(flagged[0], flagged[1], sizes[positive], sizes[other]),
        }

    def leading(self) -> dict[str, float | None]:
        if not self.is_binary:
            return dict.fromkeys(["accuracy", "balanced-accuracy"])
        return dict.fromkeys(RISK_MEASURES[:3]) | {
            "calibration-slope": 1,
            "calibration-intercept": 0,
        }

    def details(self, scores: Scores) -> dict[str, Any]:
        details = {"confusion": scores.sums["confusion"].tolist()}
        if not self.is_binary:
            return details
        table = self._cases(scores).by_threshold()
        return details | {
            "positive": self.classes[self.positive],
            "threshold": self.schema.threshold or 0.5,
            "cases": int(scores.sums["confusion"][self.positive].sum()),
            "by-threshold": [
                {"threshold": threshold} | {key: own and vars(own) for key, own in row.items()}
                for threshold, row in table.items()
            ],
        }

    def caveats(self, scores: Scores) -> Iterator[str]:
        confusion = scores.sums["confusion"]
        sizes = confusion.sum(axis=1)
        if not self.is_binary:
            if rare := [self.classes[k] for k in np.flatnonzero(sizes * ~self._counted(scores))]:
                yield (
                    f"Balanced accuracy and AUC leave out the classes with under "
                    f"{FEWEST_OF_A_CLASS} test rows: {listed(rare)}."
                )
            return
        found = confusion[self.positive, self.positive]
        cases = sizes[self.positive]
        if sizes.min() < FEWEST_OF_A_CLASS:
            rarer = self.classes[sizes.argmin()]
            yield f"Only {sizes.min()} test rows are {rarer!r}, too few to rely on these figures."
        yield from self._automatic_threshold()
        if found < HARDLY_ANY * cases and not self.schema.threshold:
            yield (
                f"Predicting the likelier class finds only {found:,} of the {cases:,} rows of "
                f"{self.classes[self.positive]!r}. Use the risks, or a lower --threshold."
            )

    def with_threshold(self, validation: Scores, target: str) -> Schema:
        cases = self._cases(validation) if validation.sums else None
        risk = cases.threshold_for(*parse_threshold(target)) if cases and cases.has_both else None
        return structs.replace(self.schema, threshold=risk)

    def doubts_its_rule(self, summaries: Summaries) -> bool:
        counts = counts_by_value(class_counts(summaries), self.classes)
        return self.is_binary and counts[self.classes[self.positive]] < RARE * counts.total()

    def rule_sums(self, outputs: "Tensor") -> Sums:
        """The cases that the model expects, in all and where they are the likelier class."""
        risks = outputs.softmax(0)[self.positive].numpy()
        return {"cases": np.array([len(risks), risks.sum(), risks[risks > 0.5].sum()])}

    def with_useful_rule(self, sums: Sums) -> Schema:
        """Flagging risks above the mean weighs a missed share of the cases like one of the rest."""
        rows, cases, found = sums["cases"].tolist()
        if not (found < HARDLY_ANY * cases and cases < RARE * rows):
            return self.schema
        mean = float(f"{cases / rows:.2g}")
        return structs.replace(self.schema, threshold=mean, is_threshold_automatic=True)

    def charts(self, scores: Mapping[str, Scores]) -> Iterator[Chart]:
        if self.is_binary:
            models = {way: self._cases(own) for way, own in scores.items()}
            yield from case_charts(models, self.classes[self.positive])

    def predictions(self, outputs: "Tensor") -> dict[str, "Tensor"]:
        leaning = outputs + outputs.new_tensor(self.leaning)
        return {"prediction": leaning.argmax(0), "probabilities": outputs.mT.softmax(1)}

    def prediction_caveats(self, predictions: dict[str, Array]) -> Iterator[str]:
        yield from self._automatic_threshold()
        if not self.is_binary or self.schema.threshold:
            return
        risks = predictions["probabilities"][:, self.positive]
        flagged = risks[predictions["prediction"] == self.positive]
        if risks.sum() >= 2 and flagged.sum() < HARDLY_ANY * risks.sum():
            name = self.classes[self.positive]
            yield (
                f"About {risks.sum():,.0f} of these rows should be {name!r}, but that is the "
                f"likelier class in only {len(flagged):,}. Use the column probability_{name}, or "
                "a lower --threshold."
            )

    def columns(self, predictions: dict[str, Array]) -> dict[str, Any]:
        classes = self.schema.classes
        chances = predictions["probabilities"].T
        return {"prediction": np.array(classes, object)[predictions["prediction"]]} | {
            f"probability_{name}": column.astype(np.float32)
            for name, column in zip(classes, chances, strict=True)
        }

    def _automatic_threshold(self) -> Iterator[str]:
        if self.schema.is_threshold_automatic and (threshold := self.schema.threshold):
            yield (
                f"Predicting the likelier class would find almost no {self.schema.positive!r}. So "
                f"that is predicted from the mean risk of {100 * threshold:.2g}% up. --threshold "
                "sets another."
            )

    def _predicted(self, outputs: Array) -> Array:
        predicted: Array = (outputs + self.leaning).argmax(axis=-2)
        return predicted

    def _counted(self, scores: Scores) -> Array:
        """Which classes a mean over the classes takes in."""
        sizes = scores.sums["confusion"].sum(axis=1)
        is_common: Array = sizes >= FEWEST_OF_A_CLASS
        return is_common if is_common.sum() > 1 else sizes > 0

    def _bins(self, outputs: "Tensor") -> Array:
        """Of each ranked class's logit against the rest, as [classes, rows]. Rows for which it is
        the prediction have bins of their own, so that no group cuts across the confusion matrix."""
        logs = outputs.log_softmax(0).numpy()[self.ranked]
        logits = logs - np.log(np.maximum(-np.expm1(logs), 1e-300))
        is_predicted = self._predicted(outputs.numpy()) == np.array(self.ranked)[:, None]
        bins: Array = ranking.bins_of(logits) + BINS * is_predicted
        return bins

    def _cases(self, scores: Scores, ranked: int = 0) -> Cases:
        parts = scores.groups["of-bins"], scores.sums["ranked"], scores.sums["members"]
        return Cases.of(*(part[ranked] for part in parts))


def _group_halves(counts: Array, fewest: int) -> Array:
    lower, upper = counts.reshape(2, BINS)
    if min(lower.sum(), upper.sum()) < fewest:
        return ranking.group_bins(counts, fewest)
    first = ranking.group_bins(lower, fewest)
    return np.concatenate([first, first[-1] + 1 + ranking.group_bins(upper, fewest)])
