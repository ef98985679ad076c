"""How totals over a site's validation and test rows are rounded before they leave.

Someone who knows the rows' columns knows each row's loss for either label. From an exact total,
which is one number with fifty bits, they could work out which it was.
"""

import math

import numpy as np

from fedapp.learning.tasks.base import Sums, Tally, Task


def for_a_sum(tally: Tally, task: Task, min_count: int) -> Tally:
    """Under a mask, beside other sites' totals."""
    if min_count == 1:
        return tally
    return Tally(tally.rows, task.blurred_gauge(tally, min_count), float(f"{tally.loss:.4g}"))


def all_for_a_sum(sums: Sums, min_count: int) -> Sums:
    """The same for any real numbers.

    >>> all_for_a_sum({"gradient": np.array([-12.3456, 0.0])}, 5)["gradient"].tolist()
    [-12.35, 0.0]
    """
    if min_count == 1:
        return sums
    rounded = np.vectorize(lambda value: float(f"{value:.4g}"))
    return {key: rounded(own) if own.dtype.kind == "f" else own for key, own in sums.items()}


def step_for(total: float, rows: int) -> float:
    """For a total that leaves by itself: about one row's share of it.

    >>> step_for(27.3, 60)
    0.5
    """
    return 2.0 ** round(math.log2(abs(total) / rows)) if total and rows else 0.0


def by_itself(tally: Tally, rows: int) -> Tally:
    """Scaled to so many rows."""

    def rounded(total: float) -> float:
        total *= rows / max(tally.rows, 1)
        step = step_for(total, rows)
        return round(total / step) * step if step else total

    return Tally(rows, rounded(tally.gauge), rounded(tally.loss))
