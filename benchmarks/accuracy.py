"""The yardstick: the defaults beside what a user with all the rows would pick.

    python -m benchmarks.accuracy FOLDER [--quick] [--tables A,B] [--recipes A,B] [--seeds 6,7,8]

The folder has `NAME.csv.gz` files, and an `index.csv` with their `name` and `task`. The label is
`y`, or `time` and `event`. A table is split by its `site` column, or else among `shards` sites.
Test rows are scored by scikit-learn and scikit-survival, and not by fedapp's own sums. Each result
is added to the `--results` file at once, and is not worked out again.
"""

import argparse
import json
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv
from threadpoolctl import threadpool_limits

from benchmarks.measure import header, row
from fedapp.api.model import Model
from fedapp.engines.local import run_locally
from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.errors import FedappWarning
from fedapp.settings import Holdout, Settings

RECIPES = {
    "parallel": {},
    "sequential": {"strategy": "sequential"},
    "32-sites": {"clients": 32},
    "128-sites": {"clients": 128},
    "2-sites": {"clients": 2},
    "no-validation": {"validation-size": 0},
    "no-blend": {"blend": False},
}
QUICK_ROWS = 4000
BOOSTING = {
    "max_iter": 2000, "learning_rate": 0.04, "max_features": 0.5, "early_stopping": True,
    "n_iter_no_change": 40,
}  # fmt: skip
OUTCOMES = ["y", "time", "event", "site"]


@lru_cache(maxsize=1)
def read(path):
    frame = pd.read_csv(path)
    return frame.astype({"y": str}) if "y" in frame and frame.y.dtype == bool else frame


def settings_of(path, task, seed, recipe):
    values = {"data": path, "task": task, "seed": seed, "split-seed": seed, "label": "y"}
    values |= {"label": "event", "time": "time"} if task == "survival" else {}
    values |= {"clients": 8, "partition": "shards"} | RECIPES.get(recipe, {})
    if "site" in read(path):
        values |= {"clients": 0, "partition": "iid", "site-column": "site"}
    return Settings.parse(
        values | {"baselines": False, "workers": 1, "importance": "never", "together": False}
    )


def pooled(task, train, test, seed):
    """Boosting, with a category's 255 commonest values, or Cox regression with a slight ridge."""
    if task == "classification":  # its early stopping needs two rows of each class
        train = pd.concat([train, train[~train.y.duplicated(keep=False)]])
    frame = pd.concat([train, test], ignore_index=True).drop(columns=OUTCOMES, errors="ignore")
    if task == "survival":
        onehot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        encoder = make_column_transformer(
            (onehot, make_column_selector(dtype_exclude="number")),
            remainder=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
        )
        model = make_pipeline(encoder, CoxPHSurvivalAnalysis(alpha=1))
        labels = Surv.from_arrays(train.event, train.time)
    else:
        for name in frame.select_dtypes(exclude="number"):
            common = train[name].value_counts().index[:255]
            frame[name] = pd.Categorical(frame[name].where(frame[name].isin(common)))
        trees = {"regression": HistGradientBoostingRegressor}.get(task)
        model = (trees or HistGradientBoostingClassifier)(**BOOSTING, random_state=seed)
        labels = train.y
    model.fit(frame[: len(train)], labels)
    if task == "classification":
        return pd.DataFrame(model.predict_proba(frame[len(train) :]), columns=model.classes_)
    return model.predict(frame[len(train) :])


def score(task, test, predicted):
    """Log loss, RMSE or the C-index."""
    if task == "survival":
        return concordance_index_censored(test.event > 0, test.time, predicted)[0]
    if task == "regression":
        return root_mean_squared_error(test.y, predicted)
    labels, predicted = test.y.astype(str), predicted.rename(columns=str)
    classes = sorted({*labels, *predicted})
    return log_loss(labels, predicted.reindex(columns=classes, fill_value=0), labels=classes)


def measure(path, task, seed, recipe):
    frame, settings = read(path), settings_of(path, task, seed, recipe)
    tables, started = load_tables(settings), time.process_time()
    sites = simulated_clients(tables, settings)
    held = np.concatenate([site.data.split(settings.part(Holdout)).test for site in sites])
    train, test = frame.drop(index=held), frame.loc[held]
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=FedappWarning):
        if recipe == "pooled":
            predicted = pooled(task, train, test, seed)
        else:
            run = run_locally(tables, settings, lambda _: None)
            model = Model(run.blend, run.weights, settings)
            if task == "classification":
                predicted = pd.DataFrame(model.predict_proba(test), columns=model.classes)
            else:
                predicted = model.predict(test)
    return {
        "table": path.name.partition(".")[0],
        "kind": task + " with real sites" * ("site" in frame),
        "seed": seed,
        "recipe": recipe,
        "score": score(task, test, predicted),
        "seconds": round(time.process_time() - started, 1),
    }


def show(results, recipes):
    """A C-index stands as it is. A loss is divided by the pooled model's on the same rows."""
    for kind, own in results.groupby("kind"):
        scores = own.pivot_table("score", ["table", "seed"], "recipe")
        columns = [recipe for recipe in recipes if recipe in scores]
        if kind.startswith("survival"):
            table = scores[[*columns, "pooled"]].groupby("table").mean()
            mean = table.mean()
        else:
            logs = np.log(scores[columns].div(scores.pooled, axis=0)).groupby("table").mean()
            table, mean = np.exp(logs), np.exp(logs.mean())
        print()
        header(kind, *table)
        for name, values in [*table.iterrows(), ("mean", mean), ("median", table.median())]:
            row(name, *(f"{value:.3f}" for value in values))
        seconds = own.pivot_table("seconds", "table", "recipe").sum()
        row("CPU seconds a split", *(f"{seconds[recipe]:.0f}" for recipe in table))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="one split of the small tables")
    parser.add_argument("--tables", default="")
    parser.add_argument("--recipes", default="parallel,sequential", help=",".join(RECIPES))
    parser.add_argument("--seeds", default="6,7,8")
    parser.add_argument("--results", type=Path, default=Path("accuracy.jsonl"))
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    index = pd.read_csv(options.folder / "index.csv").set_index("name")
    index = index.loc[options.tables.split(",")] if options.tables else index
    seeds, recipes = list(map(int, options.seeds.split(","))), options.recipes.split(",")
    if options.quick:
        index, seeds = index[index.rows <= QUICK_ROWS], seeds[:1]
    options.results.touch()
    lines = map(json.loads, options.results.read_text().splitlines())
    done = {(line["table"], line["seed"], line["recipe"]): line for line in lines}
    wanted = [(t, s, r) for s in seeds for t in index.index for r in ("pooled", *recipes)]
    with ProcessPoolExecutor(options.workers) as pool, options.results.open("a") as file:
        due = {
            pool.submit(measure, options.folder / f"{t}.csv.gz", index.task[t], s, r): (t, s, r)
            for t, s, r in wanted
            if (t, s, r) not in done
        }
        for future in as_completed(due):
            if not future.exception():
                print(json.dumps(future.result()), file=file, flush=True)
    done |= {key: future.result() for future, key in due.items()}
    show(pd.DataFrame([done[key] for key in wanted]), recipes)


if __name__ == "__main__":
    main()
