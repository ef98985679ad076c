"""How totals over a site's validation and test rows are rounded before they leave.

Someone who knows the rows' columns knows each row's loss for either label. From an exact total,
which is one number with fifty bits, they could work out which it was.
"""

import math

from fedapp.arrays import significant
from fedapp.learning.estimates import Estimate
from fedapp.learning.tasks.base import Sums, Tally, Task


def for_a_sum(tally: Tally, task: Task, min_count: int) -> Tally:
    """Under a mask, beside other sites' totals."""
    if min_count == 1:
        return tally
    return Tally(tally.rows, task.blurred_gauge(tally, min_count), float(f"{tally.loss:.4g}"))


def all_for_a_sum(sums: Sums, min_count: int) -> Sums:
    """The same for any real numbers."""
    if min_count == 1:
        return sums
    return {key: significant(own) if own.dtype.kind == "f" else own for key, own in sums.items()}


def within_its_interval(estimate: Estimate) -> Estimate:
    """For a measure that leaves by itself: to the last digit that its interval leaves meaningful.

    >>> within_its_interval(Estimate(0.84321, 0.7712, 0.8961))
    Estimate(value=0.84, low=0.77, high=0.9)
    """
    digits = -math.floor(math.log10(estimate.error))
    return Estimate(*(round(figure, digits) + 0.0 for figure in vars(estimate).values()))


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
