"""The C-index beside pooled Cox regression's: python -m benchmarks.survival FILE [FILE ...]

Each file has the columns `time` and `event`. One with a `site` column is split by it, and any other
among eight `shards` sites. Figures are means of five splits, by scikit-survival on the test rows.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

from benchmarks.measure import header, row
from fedapp.api.model import Model
from fedapp.engines.local import run_locally
from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.settings import Holdout, Settings


def cox():
    """With a slight ridge, without which rare categories have no finite fit."""
    encoder = make_column_transformer(
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            make_column_selector(dtype_exclude="number"),
        ),
        remainder=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
    )
    return make_pipeline(encoder, CoxPHSurvivalAnalysis(alpha=1))


def indices(path, seed):
    frame = pd.read_csv(path)
    values = {"data": path, "label": "event", "time": "time", "seed": seed, "split-seed": seed}
    values |= {"site-column": "site"} if "site" in frame else {"clients": 8, "partition": "shards"}
    settings = Settings.parse(values | {"baselines": False})
    tables = load_tables(settings)
    clients = simulated_clients(tables, settings)
    is_test = frame.index.isin(
        np.concatenate([c.data.split(settings.part(Holdout)).test for c in clients])
    )
    train, test = frame[~is_test], frame[is_test]
    columns = frame.columns.difference(["event", "time", "site"])
    risks = []
    for strategy in ("fedavgm", "sequential"):
        own = Settings.parse(settings.flat() | {"strategy": strategy})
        run = run_locally(tables, own, lambda _: None)
        risks.append(Model(run.learner, run.weights, settings).predict(test))
    pooled = cox().fit(train[columns], Surv.from_arrays(train.event, train.time))
    risks.append(pooled.predict(test[columns]))
    return [concordance_index_censored(test.event > 0, test.time, risk)[0] for risk in risks]


if __name__ == "__main__":
    header("table", "fedavgm", "sequential", "pooled Cox")
    means = []
    for path in sys.argv[1:]:
        means.append(np.mean([indices(path, seed) for seed in range(5)], axis=0))
        row(Path(path).name.partition(".")[0], *(f"{mean:.3f}" for mean in means[-1]))
    row("mean", *(f"{mean:.3f}" for mean in np.mean(means, axis=0)))
