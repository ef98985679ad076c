"""The measures of a risk model, from how its cases and its other rows are spread over the bins."""

from dataclasses import dataclass

import numpy as np

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.learning import estimates
from fedapp.learning.estimates import Estimate
from fedapp.learning.tasks import ranking

TARGETS = ("sensitivity", "specificity", "ppv")
SHOWN_THRESHOLDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9)


def risk_of(logits: Array | float) -> Array:
    risks: Array = np.exp(-np.logaddexp(0, -np.asarray(logits)))
    return risks


def logit_of(risks: Array | float) -> Array:
    logits: Array = np.log(risks) - np.log1p(-np.asarray(risks))
    return logits


@dataclass(frozen=True)
class Cases:
    """Rows by the bin of their predicted logit. Within a group of bins only the total of the
    cases is known, so each row there counts as a case by the same share."""

    others: Array
    cases: Array
    groups: Array  # [rows, cases, mean logit] by group

    @classmethod
    def of(cls, of_bins: Array, rows: Array, cases: Array) -> "Cases":
        """`of_bins` and `rows` run over the bins twice: not predicted, and predicted."""
        sizes = np.bincount(of_bins, rows, len(cases))
        logits = np.bincount(of_bins, rows * np.tile(ranking.bin_scores(), 2), len(cases))
        share = (cases / np.maximum(sizes, 1))[of_bins]
        others, own = ((rows * part).reshape(2, -1).sum(axis=0) for part in (1 - share, share))
        groups = np.stack([sizes, cases, logits / np.maximum(sizes, 1)])
        return cls(others, own, groups[:, sizes > 0])

    @property
    def has_both(self) -> bool:
        return bool(self.others.any() and self.cases.any())

    def auc(self) -> Estimate | None:
        """The chance that a case outranks another row. Its variance is DeLong's (1988)."""
        if not self.has_both:
            return None
        beaten, beating = (
            (np.cumsum(rows) - rows / 2) / rows.sum() for rows in (self.others, self.cases)
        )
        variance = estimates.variance_of_mean(beaten, self.cases)
        variance += estimates.variance_of_mean(beating, self.others)
        fewest = min(self.cases.sum(), self.others.sum())
        return estimates.chance(beaten @ self.cases / self.cases.sum(), variance, fewest)

    def average_precision(self) -> Estimate | None:
        """Its interval is that of a share of the cases (Boyd et al. 2013)."""
        found, alarms = self._from_each_bin_up()
        precisions = found / np.maximum(found + alarms, 1e-9)
        return estimates.share(precisions[:-1] @ self.cases, self.cases.sum())

    def brier(self) -> Estimate:
        risks = risk_of(ranking.bin_scores())
        errors = np.r_[risks, 1 - risks] ** 2
        rows = np.r_[self.others, self.cases]
        variance = estimates.variance_of_mean(errors, rows)
        return estimates.positive(errors @ rows / rows.sum(), variance)

    def calibration_slope(self) -> Estimate | None:
        """Of a logistic regression of the outcome on the predicted logit."""
        logits = self.groups[2]
        return self._logistic(np.stack([logits, np.ones_like(logits)]), 0 * logits)

    def calibration_intercept(self) -> Estimate | None:
        """With the slope held at 1, which is calibration in the large."""
        logits = self.groups[2]
        return self._logistic(np.ones((1, len(logits))), logits)

    def at(self, threshold: float) -> dict[str, Estimate | None]:
        """If all rows from this risk up are flagged."""
        found, alarms = self._flagged(np.array(threshold))
        return rule_measures(found, alarms, self.cases.sum(), self.others.sum())

    def by_threshold(self) -> dict[float, dict[str, Estimate | None]]:
        """At those round thresholds that flag neither hardly any row nor nearly all."""
        rows = self.cases.sum() + self.others.sum()
        flagged = np.sum(self._flagged(np.array(SHOWN_THRESHOLDS)), axis=0)
        return {
            threshold: {"flagged": Estimate(float(count / rows))} | self.at(threshold)
            for threshold, count in zip(SHOWN_THRESHOLDS, flagged, strict=True)
            if 5 <= count <= 0.95 * rows
        }

    def net_benefit(self, thresholds: Array) -> Array:
        """Cases found, less false alarms at the threshold's odds, for each row (Vickers 2006)."""
        found, alarms = self._flagged(thresholds)
        rows = self.cases.sum() + self.others.sum()
        benefit: Array = (found - alarms * thresholds / (1 - thresholds)) / rows
        return benefit

    def roc(self) -> list[tuple[float, float]]:
        found, alarms = self._from_each_bin_up()
        used = np.r_[np.flatnonzero(self.others + self.cases), -1][::-1]
        return list(zip(alarms[used] / alarms[0], found[used] / found[0], strict=True))

    def threshold_for(self, measure: str, least: float) -> float | None:
        """The highest that has this sensitivity, or the lowest with this specificity or PPV."""
        found, alarms = self._from_each_bin_up()
        reached = {
            "sensitivity": found / found[0],
            "specificity": 1 - alarms / alarms[0],
            "ppv": found / np.maximum(found + alarms, 1e-9),
        }[measure]
        filled = np.flatnonzero(self.others + self.cases)
        if not len(able := np.flatnonzero(reached[filled] >= least - 1e-9)):
            return None
        # Halfway to the next row below, since the last row's own risk would suit it alone.
        first = able[-1] if measure == "sensitivity" else able[0]
        below = filled[first - 1] if first else max(filled[0] - 2, 0)
        logit = ranking.bin_scores()[[below, filled[first]]].mean()
        return float(np.clip(risk_of(logit), 1e-12, 1 - 1e-12))

    def _from_each_bin_up(self) -> tuple[Array, Array]:
        """The cases and the other rows. Each ends in a 0, for flagging none."""
        found, alarms = (
            np.r_[np.cumsum(rows[::-1])[::-1], 0] for rows in (self.cases, self.others)
        )
        return found, alarms

    def _flagged(self, thresholds: Array) -> tuple[Array, Array]:
        first = ranking.bin_scores().searchsorted(logit_of(thresholds))
        found, alarms = self._from_each_bin_up()
        return found[first], alarms[first]

    def _logistic(self, inputs: Array, offsets: Array) -> Estimate | None:
        """The first coefficient, unless the rows are too few to settle it."""
        rows, cases, _ = self.groups
        weights = np.zeros(len(inputs))
        for _ in range(60 if self.has_both else 0):
            risks = risk_of(weights @ inputs + offsets)
            hessian = (inputs * rows * risks * (1 - risks)) @ inputs.T
            if np.linalg.eigvalsh(hessian)[0] < 1e-9:
                break
            step = np.linalg.solve(hessian, inputs @ (cases - rows * risks))
            weights += step / max(np.abs(step).max(), 1)
            if np.abs(step).max() < 1e-8:
                return estimates.normal(weights[0], np.linalg.inv(hessian)[0, 0])
        return None


def rule_measures(
    found: Array, alarms: Array, cases: float, others: float
) -> dict[str, Estimate | None]:
    """Of a rule that flags so many of the cases, and so many of the other rows."""
    right, wrong = float(found), float(alarms)
    return {
        "sensitivity": estimates.share(right, cases),
        "specificity": estimates.share(others - wrong, others),
        "ppv": estimates.share(right, right + wrong),
        "npv": estimates.share(others - wrong, others - wrong + cases - right),
    }


def parse_threshold(text: str) -> tuple[str, float]:
    """
    >>> parse_threshold("0.2"), parse_threshold("Sensitivity = 90%")
    (('', 0.2), ('sensitivity', 0.9))
    """
    measure, _, number = text.lower().replace(" ", "").rpartition("=")
    try:
        value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        value = np.nan
    if measure not in (TARGETS if "=" in text else ("",)) or not 0 < value < 1 + 1e-9 * bool(
        measure
    ):
        raise FedappError(
            f"--threshold cannot be {text!r}. Give a risk between 0 and 1, such as 0.2, or a "
            "target: sensitivity=0.9, specificity=0.9 or ppv=0.5."
        )
    return measure, value
