"""Metrics as statistics that merge: the sum over the sites equals that of the pooled rows."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Self

import numpy as np
from msgspec import Meta, Struct

from fedapp.arrays import Array

Count = Annotated[int, Meta(ge=0)]
# Scores are counted in bins of asinh(logit), which are fine wherever a model's scores crowd.
BINS_PER_UNIT, BINS = 200, 2048


class Tally(Struct, frozen=True):
    """The few sums that judge a cycle."""

    rows: Count = 0
    correct: Count = 0
    loss: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.rows + other.rows, self.correct + other.correct, self.loss + other.loss)

    def is_worse_than(self, other: "Tally") -> bool:
        return self.loss * other.rows > other.loss * self.rows


class Counts(Struct, frozen=True):
    """A sparse array of counts, so that its size follows the rows and not the classes."""

    cells: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, cells: Array) -> Self:
        distinct, counts = np.unique(cells, return_counts=True)
        return cls(distinct.astype(np.int32), counts.astype(np.int32))

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        cells, same = np.unique(np.concatenate([p.cells for p in parts]), return_inverse=True)
        counts = np.bincount(same, np.concatenate([p.counts for p in parts]))
        return cls(cells, counts.astype(np.int32))

    def dense(self, *shape: int) -> Array:
        return np.bincount(self.cells, self.counts, int(np.prod(shape))).reshape(shape)


class Scores(Struct, frozen=True):
    """All that the final metrics and figures need."""

    classes: int
    tally: Tally
    confusion: Counts  # true class by predicted class
    ranking: Counts  # class by whether a row belongs to it by the bin of its score

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        return cls(
            parts[0].classes,
            total(part.tally for part in parts),
            Counts.merge([part.confusion for part in parts]),
            Counts.merge([part.ranking for part in parts]),
        )

    @classmethod
    def only(cls, classes: int, sums: Tally) -> Self:
        return cls(classes, sums, Counts.of(np.arange(0)), Counts.of(np.arange(0)))

    def confusion_matrix(self) -> Array:
        return self.confusion.dense(self.classes, self.classes)

    def histograms(self) -> Array:
        return self.ranking.dense(self.classes, 2, BINS)

    def metrics(self) -> dict[str, float | None]:
        """Balanced accuracy and AUC (one against the rest) average over the classes present."""
        if not (rows := self.tally.rows):
            return dict.fromkeys(("accuracy", "balanced-accuracy", "loss", "auc"))
        confusion = self.confusion_matrix()
        sizes = confusion.sum(axis=1)
        recalls = confusion.diagonal()[sizes > 0] / sizes[sizes > 0]
        areas = [auc(*pair) for pair in self.histograms() if pair[0].any() and pair[1].any()]
        return {
            "accuracy": self.tally.correct / rows,
            "balanced-accuracy": float(recalls.mean()) if sizes.any() else None,
            "loss": self.tally.loss / rows,
            "auc": float(np.mean(areas)) if areas else None,
        }


def total(tallies: Iterable[Tally]) -> Tally:
    return sum(tallies, Tally())


def tally(log_probabilities: Array, labels: Array) -> Tally:
    correct = np.count_nonzero(log_probabilities.argmax(axis=1) == labels)
    loss = -log_probabilities[np.arange(len(labels)), labels].sum()
    return Tally(len(labels), int(correct), float(loss))


def score(log_probabilities: Array, labels: Array) -> Scores:
    classes = log_probabilities.shape[1]
    belongs = labels[:, None] == np.arange(classes)
    return Scores(
        classes,
        tally(log_probabilities, labels),
        Counts.of(labels.astype(int) * classes + log_probabilities.argmax(axis=1)),
        Counts.of((np.arange(classes) * 2 + belongs) * BINS + score_bins(log_probabilities)),
    )


def score_bins(log_probabilities: Array) -> Array:
    logits = log_probabilities - np.log(np.maximum(-np.expm1(log_probabilities), 1e-16))
    bins: Array = np.clip(np.arcsinh(logits) * BINS_PER_UNIT + BINS / 2, 0, BINS - 1).astype(int)
    return bins


def bin_probabilities() -> Array:
    logits = np.sinh((np.arange(BINS) + 0.5 - BINS / 2) / BINS_PER_UNIT)
    probabilities: Array = 1 / (1 + np.exp(-logits))
    return probabilities


def auc(negatives: Array, positives: Array) -> float:
    """The chance that a positive row outranks a negative one, from their histograms.

    >>> auc(np.array([1, 1, 0]), np.array([0, 1, 1]))
    0.875
    """
    beaten = np.cumsum(negatives) - negatives / 2
    return float((positives * beaten).sum() / positives.sum() / negatives.sum())
