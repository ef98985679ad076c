"""Survival's scores, from counts of how and when rows ended.

`endings` is [censored or event, risk group from low to high, step of time]. Within a step, events
come before censorings.
"""

import numpy as np

from fedapp.arrays import Array
from fedapp.learning import estimates
from fedapp.learning.estimates import Estimate


def kaplan_meier(events: Array, censored: Array) -> Array:
    """The share without the event after each step.

    >>> kaplan_meier(np.array([1, 0, 1]), np.array([0, 1, 1])).tolist()
    [0.75, 0.75, 0.375]
    """
    at_risk = _from_each_step_on(events + censored)
    survival: Array = np.cumprod(1 - events / np.maximum(at_risk, 1))
    return survival


def concordance(endings: Array) -> Estimate | None:
    """Harrell's C: how often a row with an event has a higher risk than one that outlasted it.
    Its variance is the sum of each row's squared influence, from the pairs that it is in."""
    censored, events = endings.astype(float)
    outlasting = _from_each_step_on(events + censored) - events
    at_lower_risk = np.cumsum(outlasting, axis=0) - outlasting / 2
    if not (pairs := events.sum(axis=0) @ outlasting.sum(axis=0)):
        return None
    value = (events * at_lower_risk).sum() / pairs
    as_the_earlier = at_lower_risk - value * outlasting.sum(axis=0)
    at_higher_risk = np.cumsum(events[::-1], axis=0)[::-1] - events / 2
    in_this_step = at_higher_risk - value * events.sum(axis=0)
    as_the_later = np.cumsum(in_this_step, axis=1)
    squares = censored * as_the_later**2
    squares += events * (as_the_earlier + as_the_later - in_this_step) ** 2
    return estimates.chance(value, squares.sum() / pairs**2, events.sum())


def brier(endings: Array, predicted: Array, step: int) -> Estimate | None:
    """The mean squared error of each group's predicted survival to the end of a step. Rows count
    by the inverse of their chance not to be censored (Graf et al. 1999)."""
    censored, events = endings.sum(axis=1)
    survivors = endings[:, :, step + 1 :].sum(axis=(0, 2))
    if not survivors.any():
        return None
    uncensored = _uncensored(censored, events)
    before = np.r_[1, uncensored[:step]]
    of_events = np.outer(predicted**2, 1 / before)
    errors = np.c_[of_events, (1 - predicted) ** 2 / uncensored[step], 0 * predicted]
    rows = np.c_[endings[1, :, : step + 1], survivors, endings[0, :, : step + 1].sum(axis=1)]
    value = (errors * rows).sum() / rows.sum()
    return estimates.positive(value, estimates.variance_of_mean(errors, rows))


def _uncensored(censored: Array, events: Array) -> Array:
    at_risk = _from_each_step_on(events + censored) - events
    chances: Array = np.cumprod(1 - censored / np.maximum(at_risk, 1))
    return chances


def _from_each_step_on(counts: Array) -> Array:
    return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]
