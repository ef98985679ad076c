"""Gradient-boosted trees on pooled rows: what someone who need not federate would pick."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedapp.arrays import Array
from fedapp.tables.encoding import Features

MOST_VALUES = 255  # of a category, in scikit-learn's trees


@dataclass(frozen=True)
class Boosting:
    """Trains on some rows, of which a tenth tells when to stop, and predicts others."""

    training: Features
    test: Features
    seed: int

    def chances(self, labels: Array, classes: int) -> Array:
        """As [test rows, classes]."""
        from sklearn.ensemble import HistGradientBoostingClassifier

        trees = self._fit(HistGradientBoostingClassifier, labels, labels)
        chances = np.zeros((len(self.test), classes))
        chances[:, trees.classes_] = trees.predict_proba(self._columns(self.test))
        return chances

    def numbers(self, labels: Array) -> Array:
        from sklearn.ensemble import HistGradientBoostingRegressor

        trees = self._fit(HistGradientBoostingRegressor, labels, np.zeros(len(labels)))
        predicted: Array = trees.predict(self._columns(self.test))
        return predicted

    def _fit(self, kind: Any, labels: Array, strata: Array) -> Any:
        """Each stratum's first row trains, as the trees must have seen every class."""
        columns = self._columns(self.training)
        is_number = [False] * self.test.numbers.shape[1]
        is_held = np.random.default_rng(self.seed).permutation(len(labels)) % 10 == 0
        is_held[np.unique(strata, return_index=True)[1]] = False
        held = {"X_val": columns[is_held], "y_val": labels[is_held]} if is_held.any() else {}
        trees = kind(
            max_iter=2000, learning_rate=0.04, max_features=0.5, n_iter_no_change=40,
            early_stopping=bool(held), random_state=self.seed,
            categorical_features=is_number + [True] * (columns.shape[1] - len(is_number)),
        )  # fmt: skip
        return trees.fit(columns[~is_held], labels[~is_held], **held)

    def _columns(self, rows: Features) -> Array:
        """The numbers, then the categories' codes. NaN is missing, or too rare for the trees."""
        count = rows.encoder.first_flag
        numbers = rows.numbers.copy()
        flagged = rows.encoder.flagged
        numbers[:, flagged] = np.where(rows.codes[:, count:], numbers[:, flagged], np.nan)
        codes = rows.codes[:, :count].astype(np.float32)
        for column, seen in zip(codes.T, self.training.codes.T, strict=False):
            commonest = np.argsort(-np.bincount(seen[seen >= 0]), kind="stable")[:MOST_VALUES]
            column[~np.isin(column, commonest)] = np.nan
        return np.hstack([numbers, codes])
