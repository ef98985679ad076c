"""Federated training as scikit-learn estimators."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import (
    Tags,
    check_array,
    check_consistent_length,
    check_random_state,
    column_or_1d,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fedapp.api.model import Model
from fedapp.arrays import Array
from fedapp.engines.local import run_locally
from fedapp.engines.simulated import DEFAULT_CLIENTS, load_tables
from fedapp.errors import FedappError, listed
from fedapp.runs.metrics import metrics
from fedapp.settings import Operation, Reading, Settings
from fedapp.tables.reading.cells import Cells, frame_cells

LABEL, SITE, GROUP = "(label)", "(site)", "(group)"
NOT_FOR_FIT = {
    *Operation.annotations(), "engine", "data", "label", "task", "time", "site-column", "classes",
    "column-names", "header-rows", "sheet", "start-from",
}  # fmt: skip


class _Federated(BaseEstimator):  # type: ignore[misc]
    """Simulates a federation over the rows of `X`, which may hold text, dates and missing values.

    Each parameter is the setting of that name, and `None` leaves it at its default. `settings`
    takes any others, by their kebab-case keys. `random_state` is the seed. No test rows are set
    aside and no baselines trained, unless `settings` asks for them.
    """

    def __init__(
        self,
        *,
        strategy: str | None = None,
        clients: int | None = None,
        partition: str | None = None,
        blend: bool | None = None,
        hidden: tuple[int, ...] | int | None = None,
        activation: str | None = None,
        dropout: float | None = None,
        cycles: int | None = None,
        local_epochs: int | None = None,
        batch_size: int | None = None,
        optimizer: str | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        early_stopping: bool | None = None,
        random_state: Any = 0,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.strategy, self.clients, self.partition = strategy, clients, partition
        self.blend = blend
        self.hidden, self.activation, self.dropout = hidden, activation, dropout
        self.cycles, self.local_epochs, self.batch_size = cycles, local_epochs, batch_size
        self.optimizer, self.learning_rate = optimizer, learning_rate
        self.weight_decay, self.early_stopping = weight_decay, early_stopping
        self.random_state, self.settings = random_state, settings

    def fit(self, X: Any, y: Any, sites: Any = None, groups: Any = None) -> Self:
        """Train on `X`, [rows, columns], and `y`, [rows].

        `sites`, [rows], gives each row's site. Without it, the rows are split among `clients`.
        `groups`, [rows], names each row's person, whose rows stay on one side of each split.
        """
        if y is None:
            raise FedappError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        cells = self._cells(X, reset=True)
        y = column_or_1d(y, warn=True)
        check_consistent_length(X, y, sites, groups)
        if len(y) == 1:
            raise FedappError("Training needs more than 1 sample.")
        if pd.isna(y).any():
            raise FedappError("Input y contains NaN. Leave out the rows without a label.")
        if sites is not None and pd.isna(np.asarray(sites)).any():
            raise FedappError("`sites` has missing values. Give each row a site.")
        labels, settings = self._labels(y, self._settings(len(y), has_sites=sites is not None))
        cells.append(LABEL, pa.chunked_array([labels]))
        for name, names in ((SITE, sites), (GROUP, groups)):
            if names is not None:
                text = pa.chunked_array([pd.array(np.asarray(names), "string")])
                cells.append(name, text.cast(pa.string()))
        settings = settings if groups is None else replace(settings, id_column=GROUP)
        run = run_locally(load_tables(settings, {"X": cells}), settings, lambda _: None)
        self.model_ = Model(run.blend, run.weights, settings.part(Reading), offsets=run.offsets)
        self.metrics_ = metrics(run)
        return self

    def _labels(self, y: Array, settings: Settings) -> tuple[Array, Settings]:
        raise NotImplementedError

    def _score(self, X: Any) -> dict[str, Array]:
        check_is_fitted(self)
        return self.model_.score(self._cells(X, reset=False))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _cells(self, X: Any, reset: bool) -> Cells:
        is_frame = isinstance(X, pd.DataFrame)
        checked = validate_data(
            self, X, reset=reset, skip_check_array=is_frame, dtype=None, ensure_all_finite=False
        )
        frame = pd.DataFrame(checked).infer_objects()
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(frame.shape[1])])
        return frame_cells(frame.set_axis(names, axis=1), "X")

    def _settings(self, rows: int, has_sites: bool) -> Settings:
        own = self.get_params()
        others = own.pop("settings") or {}
        seed = own.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        stated = {
            name.replace("_", "-"): value.item() if isinstance(value, np.generic) else value
            for name, value in own.items()
            if value is not None
        }
        settings = Settings.parse(
            {"test-size": 0, "baselines": False, "seed": int(seed)} | others | stated
        )
        if useless := sorted(others.keys() & NOT_FOR_FIT):
            raise FedappError(
                f"An estimator trains on X, in memory and in this process, so {listed(useless)} "
                "would have no effect. Use `fedapp simulate` for that."
            )
        return replace(
            settings,
            data=("X",),
            label=LABEL,
            site_column=SITE if has_sites else "",
            clients=settings.clients or (0 if has_sites else min(DEFAULT_CLIENTS, rows)),
        )


class FederatedClassifier(ClassifierMixin, _Federated):  # type: ignore[misc]
    """A federation that predicts classes. Its parameters are settings, as docs/model.md lists.

    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    >>> model = FederatedClassifier(strategy="sequential", cycles=10)
    >>> model.fit(X, y, sites=X.index % 3).score(X, y) > 0.95
    True
    """

    def predict_proba(self, X: Any) -> Array:
        """The chance of each of `classes_`, as [rows, classes]."""
        return self._score(X)["probabilities"]

    def predict(self, X: Any) -> Array:
        best = self._score(X)["prediction"]
        predicted: Array = self.classes_[best]
        return predicted

    def _labels(self, y: Array, settings: Settings) -> tuple[Array, Settings]:
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        classes = tuple(map(str, range(len(self.classes_))))
        code = dict(zip(map(str, self.classes_), classes, strict=True))
        if settings.positive and settings.positive not in code:
            raise FedappError(f"y has no class {settings.positive!r} to be the positive one.")
        return codes, replace(
            settings,
            categorical=(*settings.categorical, LABEL),
            classes=classes,
            positive=code.get(settings.positive, ""),
            threshold=settings.threshold or "0.5" * (len(classes) == 2),  # as scikit-learn expects
        )


class FederatedRegressor(RegressorMixin, _Federated):  # type: ignore[misc]
    """A federation that predicts a number. Its parameters are `FederatedClassifier`'s.

    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> FederatedRegressor(clients=4, blend=False).fit(X, y).score(X, y) > 0.45
    True
    """

    def predict(self, X: Any) -> Array:
        return self._score(X)["prediction"]

    def _labels(self, y: Array, settings: Settings) -> tuple[Array, Settings]:
        numbers = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        return numbers, replace(settings, task="regression")
