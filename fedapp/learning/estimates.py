"""Figures with their 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedapp.arrays import Array

Z_95 = 1.959964


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None

    @property
    def error(self) -> float:
        """The standard error that the interval stands for, or 0 without one."""
        return 0.0 if self.low is None or self.high is None else (self.high - self.low) / 2 / Z_95


def normal(value: float, variance: float, freedom: float = math.inf) -> Estimate:
    """With so many degrees of freedom, the t interval."""
    from scipy.special import stdtrit

    if freedom < 1:
        return Estimate(float(value))
    margin = (Z_95 if math.isinf(freedom) else stdtrit(freedom, 0.975)) * max(variance, 0) ** 0.5
    return Estimate(float(value), float(value - margin), float(value + margin))


def mean_of(total: float, squares: float, rows: int) -> Estimate:
    """From the sums of the rows' values and of their squares."""
    mean = total / rows
    return normal(mean, (squares / rows - mean**2) / max(rows - 1, 1), rows - 1)


def positive(value: float, variance: float) -> Estimate:
    """An interval that is symmetric in the logarithm."""
    factor = math.exp(min(Z_95 * max(variance, 0) ** 0.5 / value, 50)) if value > 0 else 1
    return Estimate(float(value), float(value / factor), float(value * factor))


def share(part: float, whole: float) -> Estimate | None:
    """Wilson's interval.

    >>> [round(figure, 3) for figure in vars(share(8, 10)).values()]
    [0.8, 0.49, 0.943]
    """
    if whole < 1e-6:
        return None
    value = min(part / whole, 1)
    widened = whole + Z_95**2
    centre = (part + Z_95**2 / 2) / widened
    margin = Z_95 * math.sqrt(whole * value * (1 - value) + Z_95**2 / 4) / widened
    return Estimate(float(value), float(max(centre - margin, 0)), float(min(centre + margin, 1)))


def chance(value: float, variance: float, fewest: float) -> Estimate | None:
    """An interval that is symmetric in the logit. At 0 or 1 the variance says nothing, so the
    value then counts as a share of so few rows."""
    if not 1e-9 < value < 1 - 1e-9:
        return share(value * fewest, fewest)
    odds = value / (1 - value)
    bounds = positive(odds, variance / (1 - value) ** 4)
    return Estimate(float(value), *(o / (1 + o) for o in (bounds.low or 0, bounds.high or 0)))


def variance_of_mean(values: Array, rows: Array) -> float:
    """Of the mean of so many rows with each value."""
    count = rows.sum()
    mean = (values * rows).sum() / count
    return float((np.square(values - mean) * rows).sum() / count / max(count - 1, 1))


def across_sites(
    estimates: Sequence[Estimate], lowest: float = -math.inf, highest: float = math.inf
) -> Estimate | None:
    """The random-effects mean of DerSimonian and Laird, with the interval of Hartung and Knapp."""
    known = [(own.value, own.error**2) for own in estimates if own.error]
    if len(known) < 2:
        return None
    values, variances = np.array(known).T
    weights = 1 / variances
    scatter = weights @ np.square(values - np.average(values, weights=weights))
    between = (scatter - len(values) + 1) / (weights.sum() - weights @ weights / weights.sum())
    weights = 1 / (variances + max(between, 0))
    mean = np.average(values, weights=weights)
    variance = np.average(np.square(values - mean), weights=weights) / (len(values) - 1)
    figures = vars(normal(mean, variance, len(values) - 1)).values()
    return Estimate(*(min(max(figure, lowest), highest) for figure in figures))
