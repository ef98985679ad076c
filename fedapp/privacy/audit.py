"""A membership audit: does the model's loss tell its training rows from unseen ones?

The attack is that of Yeom et al. (2018), a threshold on a row's loss. Each site ranks its own rows,
so that only six sums leave it.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedapp.arrays import Array
from fedapp.learning.estimates import Z_95, Estimate

FALSE_POSITIVES = 0.01
FEWEST_PAIRS = 10
NO_AUDIT = np.zeros(6)


@dataclass(frozen=True)
class Audit:
    pairs: int
    auc: Estimate
    true_positive_rate: Estimate


def matched(members: Array, others: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Positions of equally many members and others from each stratum. Otherwise a site's mix of
    classes would pass for memory."""
    count = max(members.max(initial=0), others.max(initial=0)) + 1
    sizes = np.minimum(np.bincount(members, minlength=count), np.bincount(others, minlength=count))

    def draw(strata: Array) -> Array:
        order = np.lexsort((rng.random(len(strata)), strata))
        place = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
        chosen: Array = order[place < sizes[strata[order]]]
        return chosen

    return draw(members), draw(others)


def audit_sums(members: Array, others: Array) -> Array:
    """From the losses of equally many training rows and unseen rows."""
    pairs = len(members)
    ahead = _rows_below(others, members)  # of each member: the others that look more like one
    beaten = 1 - ahead / pairs
    beating = _rows_below(members, others) / pairs
    # The chance that a threshold which flags 1% of unseen rows flags this member.
    found = np.clip(FALSE_POSITIVES * (pairs + 1) - ahead, 0, 1)
    return np.array(
        [pairs, beaten.sum(), beaten @ beaten, beating @ beating, found.sum(), found @ found]
    )


def audit(sums: Array) -> Audit | None:
    """The AUC's interval is that of DeLong et al. (1988)."""
    if (pairs := round(sums[0])) < FEWEST_PAIRS:
        return None
    auc, member_squares, other_squares, found, found_squares = (sums[1:] / pairs).tolist()
    of_threshold = found**2 / FALSE_POSITIVES  # which is itself estimated, from the unseen rows
    return Audit(
        pairs,
        _estimate(auc, (member_squares + other_squares - 2 * auc**2) / pairs),
        _estimate(found, (found_squares - found**2 + of_threshold) / pairs),
    )


def _rows_below(losses: Array, limits: Array) -> Array:
    ordered = np.sort(losses)
    return (ordered.searchsorted(limits, "left") + ordered.searchsorted(limits, "right")) / 2


def _estimate(value: float, variance: float) -> Estimate:
    margin = Z_95 * math.sqrt(max(variance, 0))
    return Estimate(value, max(value - margin, 0), min(value + margin, 1))
