"""The figures of a risk model."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedapp.learning.tasks import ranking
from fedapp.learning.tasks.base import Chart, Line
from fedapp.learning.tasks.cases import Cases, risk_of


def case_charts(models: Mapping[str, Cases], positive: str) -> Iterator[Chart]:
    """The models are scored on the same rows."""
    if not (first := next(iter(models.values()))).has_both:
        return
    curves = [Line(way, cases.roc()) for way, cases in models.items()]
    yield Chart(
        "ROC curve", "share of other rows wrongly flagged", f"share of “{positive}” found",
        [*curves, Line("chance", [(0, 0), (1, 1)], is_reference=True)],
    )  # fmt: skip

    curves = [Line(way, _calibration(cases)) for way, cases in models.items()]
    top = max(value for line in curves for point in line.points for value in point)
    yield Chart(
        "Calibration", f"predicted risk of “{positive}”", "observed share",
        [*curves, Line("ideal", [(0, 0), (top, top)], is_reference=True)],
    )  # fmt: skip

    share = first.cases.sum() / (first.cases + first.others).sum()
    thresholds = np.linspace(0, min(1.5 * top, 0.9), 61)[1:]
    benefits = {way: cases.net_benefit(thresholds) for way, cases in models.items()}
    benefits["flag all"] = share - (1 - share) * thresholds / (1 - thresholds)
    benefits["flag none"] = 0 * thresholds
    curves = [
        Line(way, np.c_[thresholds, own][own > -0.1 * share].tolist(), way not in models)
        for way, own in benefits.items()
    ]
    yield Chart("Decision curve", "threshold of risk", "net benefit: cases for each row", curves)


def _calibration(cases: Cases) -> list[tuple[float, float]]:
    rows = cases.others + cases.cases
    return ranking.calibration_points(rows, rows * risk_of(ranking.bin_scores()), cases.cases)
