"""The default recipes against what a user with all the rows would pick, on the same splits.

    python -m benchmarks.accuracy [TABLE ...]

`bank` and `telco` are read from FEDAPP_DATA. The `made-` tables are generated.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fedapp.engines.local import run_locally
from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.federation.site.data import read_table
from fedapp.settings import Holdout, Reading
from fedapp.tables.cells import frame_cells
from fedapp.tables.datasets import data_folder, settings_for

SKEWED = {"clients": 8, "partition": "shards"}
TABLES = {
    "adult": {"data": "adult", **SKEWED},
    "heart": {"data": "heart"},
    "bank": (BANK := {"data": data_folder() / "bank/bank.csv", "label": "y"}),
    "telco": (
        TELCO := {"data": data_folder() / "telco/Telco-Customer-Churn.csv", "label": "Churn"}
    ),
    "bank-skewed": BANK | SKEWED,
    "telco-skewed": TELCO | SKEWED,
    "wdbc": {"data": "wdbc", **SKEWED},
}
MADE = {
    "made-300-rows": partial(make_classification, 300, 20, n_informative=6),
    "made-2%-positive": partial(make_classification, 30_000, 30, n_informative=10, weights=[0.98]),
    "made-1000-columns": partial(
        make_classification, 3000, 1000, n_informative=20, n_redundant=200
    ),
    "made-million-rows": partial(
        make_classification, 1_000_000, 20, n_informative=10, n_clusters_per_class=8
    ),
}


def references(settings, tables):
    """Pooled scikit-learn models, trained on every row that is not one of the run's test rows."""
    holdings = [client.data for client in simulated_clients(tables, settings)]
    splits, table = [h.split(settings.part(Holdout)) for h in holdings], holdings[0].table
    test = np.isin(np.arange(table.rows), np.concatenate([split.test for split in splits]))
    x = pd.DataFrame(table.numbers.T, columns=table.number_names).assign(**table.texts)
    y = table.labels.codes
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=numbers,
    )
    models = {
        "boosting": HistGradientBoostingClassifier(random_state=settings.seed),
        "logistic": make_pipeline(encoder, LogisticRegression(max_iter=2000)),
    }
    for name, model in models.items():
        chances = model.fit(x[~test], y[~test]).predict_proba(x[test])[:, 1]
        yield name, accuracy_score(y[test], chances > 0.5), roc_auc_score(y[test], chances)


def compare(name):
    if name in MADE:
        x, y = MADE[name](random_state=1)
        cells = frame_cells(pd.DataFrame(x).assign(y=y), name)
        values, tables = {"label": "y", **SKEWED}, {name: read_table(cells, Reading(label="y"))}
    else:
        values, tables = TABLES[name], load_tables(settings_for(TABLES[name]))
    for seed in range(1 if "million" in name else 5):
        for strategy in ("fedavgm", "sequential"):
            settings = settings_for(
                values
                | {"seed": seed, "split-seed": seed, "strategy": strategy, "baselines": False}
            )
            run = run_locally(tables, settings, lambda _: None)
            scores = run.learner.task.metrics(run.scores()["federated"])
            yield strategy, scores["accuracy"], scores["auc"]
        yield from references(settings, tables)


if __name__ == "__main__":
    print("| table | fedavgm | sequential | pooled boosting | pooled logistic |")
    print("|---" * 5 + "|")
    for name in sys.argv[1:] or [*TABLES, *MADE]:
        means = pd.DataFrame(compare(name)).groupby(0, sort=False).mean()
        print(
            f"| {name} |",
            *(f"{100 * a:.1f} / {auc:.3f} |" for a, auc in means.to_numpy()),
            flush=True,
        )
