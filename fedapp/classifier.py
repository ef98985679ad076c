"""Federated training as a scikit-learn classifier."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fedapp.arrays import Array
from fedapp.engines.local import run_locally
from fedapp.errors import FedappError, listed
from fedapp.federation.run_folder import metrics
from fedapp.federation.simulated import DEFAULT_CLIENTS
from fedapp.model import Model
from fedapp.settings import Operation, Reading, Settings
from fedapp.tables.cells import Cells, frame_cells
from fedapp.tables.reading import check_named_columns, labelled_table

LABEL, SITE = "(label)", "(site)"
NOT_FOR_FIT = {
    *Operation.annotations(), "engine", "workers", "data", "label", "site-column", "classes",
    "column-names", "sheet",
}  # fmt: skip


class FederatedClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Simulates a federation over the rows of `X`, which may hold text, dates and missing values.

    Each parameter is the setting of that name, and `None` leaves it at its default. `settings`
    takes any others, by their kebab-case keys. `random_state` is the seed. No test rows are set
    aside and no baselines trained, unless `settings` asks for them.

    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    >>> model = FederatedClassifier(strategy="sequential", cycles=10)
    >>> model.fit(X, y, sites=X.index % 3).score(X, y) > 0.95
    True
    """

    def __init__(
        self,
        *,
        strategy: str | None = None,
        clients: int | None = None,
        partition: str | None = None,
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
        self.hidden, self.activation, self.dropout = hidden, activation, dropout
        self.cycles, self.local_epochs, self.batch_size = cycles, local_epochs, batch_size
        self.optimizer, self.learning_rate = optimizer, learning_rate
        self.weight_decay, self.early_stopping = weight_decay, early_stopping
        self.random_state, self.settings = random_state, settings

    def fit(self, X: Any, y: Any, sites: Any = None) -> Self:
        """`sites` gives each row's site. Without it, the rows are split among `clients`."""
        if y is None:
            raise FedappError(
                "FederatedClassifier requires y to be passed, but the target y is None."
            )
        cells, y = self._cells(X, reset=True), column_or_1d(y, warn=True)
        check_consistent_length(X, y, sites)
        if pd.isna(y).any():
            raise FedappError("Input y contains NaN. Leave out the rows without a label.")
        if sites is not None and pd.isna(np.asarray(sites)).any():
            raise FedappError("`sites` has missing values. Give each row a site.")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        settings = self._settings(len(y), has_sites=sites is not None)
        cells.append(LABEL, pa.chunked_array([codes]))
        if sites is not None:
            cells.append(
                SITE, pa.chunked_array([pd.array(np.asarray(sites), "string")]).cast(pa.string())
            )
        table = labelled_table(
            cells,
            settings.part(Reading),
            settings.site_column,
            is_private=bool(settings.dp_epsilon),
        )
        check_named_columns(settings, [table])
        run = run_locally({"X": table}, settings, lambda _: None)
        self.model_ = Model(run.schema, run.layers, settings.part(Reading))
        self.metrics_ = metrics(run)
        return self

    def predict_proba(self, X: Any) -> Array:
        check_is_fitted(self)
        return self.model_.score(self._cells(X, reset=False))

    def predict(self, X: Any) -> Array:
        best = self.predict_proba(X).argmax(axis=1)
        predicted: Array = self.classes_[best]
        return predicted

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
        others, seed = own.pop("settings") or {}, own.pop("random_state")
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
                f"The classifier trains on X, in memory and in this process, so {listed(useless)} "
                "would have no effect. Use `fedapp simulate` for that."
            )
        return replace(
            settings,
            data=("X",),
            label=LABEL,
            site_column=SITE if has_sites else "",
            clients=settings.clients or (0 if has_sites else min(DEFAULT_CLIENTS, rows)),
            categorical=(*settings.categorical, LABEL),
            classes=tuple(map(str, range(len(self.classes_)))),
        )
