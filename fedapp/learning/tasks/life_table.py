"""Survival's scores, from counts of how and when rows ended.

`endings` is [censored or event, risk group from low to high, step of time]. Within a step, events
come before censorings.
"""

import numpy as np

from fedapp.arrays import Array


def kaplan_meier(events: Array, censored: Array) -> Array:
    """The share without the event after each step.

    >>> kaplan_meier(np.array([1, 0, 1]), np.array([0, 1, 1])).tolist()
    [0.75, 0.75, 0.375]
    """
    at_risk = _from_each_step_on(events + censored)
    survival: Array = np.cumprod(1 - events / np.maximum(at_risk, 1))
    return survival


def concordance(endings: Array) -> float | None:
    """Harrell's C: how often a row with an event has a higher risk than one that outlasted it."""
    censored, events = endings.astype(float)
    outlasting = _from_each_step_on(events + censored) - events
    at_lower_risk = np.cumsum(outlasting, axis=0) - outlasting / 2
    pairs = events.sum(axis=0) @ outlasting.sum(axis=0)
    return float((events * at_lower_risk).sum() / pairs) if pairs else None


def brier(endings: Array, predicted: Array, step: int) -> float | None:
    """The mean squared error of each group's predicted survival to the end of a step. Rows count
    by the inverse of their chance not to be censored (Graf et al. 1999)."""
    censored, events = endings.sum(axis=1)
    survivors = endings[:, :, step + 1 :].sum(axis=(0, 2))
    if not survivors.any():
        return None
    uncensored = _uncensored(censored, events)
    before = np.r_[1, uncensored[:step]]
    weighted_events = endings[1, :, : step + 1] @ (1 / before)
    errors = predicted**2 @ weighted_events + (1 - predicted) ** 2 @ survivors / uncensored[step]
    return float(errors / endings.sum())


def _uncensored(censored: Array, events: Array) -> Array:
    at_risk = _from_each_step_on(events + censored) - events
    chances: Array = np.cumprod(1 - censored / np.maximum(at_risk, 1))
    return chances


def _from_each_step_on(counts: Array) -> Array:
    return np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]
