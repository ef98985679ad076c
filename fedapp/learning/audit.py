"""A membership audit: does the model's confidence tell its training rows from unseen ones?

The attack is that of Yeom et al. (2018), a threshold on the confidence in a row's true class.
"""

from dataclasses import dataclass

import numpy as np

from fedapp.arrays import Array
from fedapp.learning.layers import Layers
from fedapp.learning.metrics import BINS, Counts, auc, score_bins
from fedapp.learning.rows import Rows

FALSE_POSITIVES = 0.01
FEWEST_PAIRS, RESAMPLES = 10, 400
COARSER = 8  # than the bins of the test scores
AUDIT_BINS = BINS // COARSER


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Audit:
    """With 95% bootstrap intervals."""

    pairs: int
    auc: Estimate
    true_positive_rate: Estimate


def audit_counts(layers: Layers, members: Rows, others: Rows, rng: np.random.Generator) -> Counts:
    """Histograms of the confidence, over equally many members and others of each class. Otherwise
    a site's mix of classes would pass for memory."""
    sizes = np.minimum(
        *(np.bincount(rows.labels, minlength=layers.classes) for rows in (members, others))
    )
    cells = []
    for is_member, rows in enumerate((others, members)):
        order = np.lexsort((rng.random(len(rows)), rows.labels))
        labels = rows.labels[order]
        chosen = order[np.arange(len(rows)) - np.searchsorted(labels, labels) < sizes[labels]]
        true = layers.log_probabilities(rows.inputs, chosen)[
            np.arange(len(chosen)), rows.labels[chosen]
        ]
        cells.append(is_member * AUDIT_BINS + score_bins(true) // COARSER)
    return Counts.of(np.concatenate(cells))


def audit(counts: Counts) -> Audit | None:
    histograms, rng = counts.dense(2, AUDIT_BINS), np.random.default_rng(0)
    if (pairs := int(histograms[0].sum())) < FEWEST_PAIRS:
        return None
    resamples = rng.multinomial(pairs, histograms / pairs, (RESAMPLES, 2))
    lows, highs = np.quantile(
        [_attack(*resample) for resample in resamples], [0.025, 0.975], axis=0
    ).tolist()
    return Audit(pairs, *map(Estimate, _attack(*histograms), lows, highs))


def _attack(others: Array, members: Array) -> tuple[float, float]:
    wrong, right = (
        np.cumsum(np.r_[0, counts[::-1]]) / counts.sum() for counts in (others, members)
    )
    return auc(others, members), float(np.interp(FALSE_POSITIVES, wrong, right))
