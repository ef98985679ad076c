"""Generated tables at the extremes, for `benchmarks.accuracy`.

python -m benchmarks.made_tables FOLDER [SEED]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification


def clusters(seed, *shape, **options):
    x, y = make_classification(*shape, random_state=seed, **options)
    return pd.DataFrame(x.round(3)).add_prefix("x").assign(y=y)


def many_values(seed, rows=30_000, values=3000):
    """A category with thousands of unequally common values, each with an effect of its own."""
    rng, frame = np.random.default_rng(seed), clusters(seed, rows, 8, n_informative=4)
    weights = 1 / np.arange(20, values + 20)
    code = rng.choice(values, rows, p=weights / weights.sum())
    logit = 1.5 * frame.y - 0.75 + rng.normal(0, 1, values)[code]
    return frame.assign(code=[f"c{c}" for c in code], y=(rng.logistic(size=rows) < logit) * 1)


def unequal_sites(seed, rows=10_000):
    """One site has nine tenths of the rows, and 19 small ones have mostly one class."""
    rng, frame = np.random.default_rng(seed), clusters(seed, rows, 20, n_informative=8)
    is_small = rng.random(rows) < np.where(frame.y, 0.18, 0.02)
    return frame.assign(site=np.where(is_small, rng.integers(1, 20, rows), 0))


def tables(seed):
    yield "300-rows", clusters(seed, 300, 20, n_informative=6)
    yield "2%-positive", clusters(seed, 30_000, 30, n_informative=10, weights=[0.98])
    yield "1000-columns", clusters(seed, 3000, 1000, n_informative=20, n_redundant=200)
    yield "500-useless-columns", clusters(seed, 3000, 510, n_informative=10, n_redundant=0)
    yield "3000-values", many_values(seed)
    yield "unequal-sites", unequal_sites(seed)
    yield "million-rows", clusters(seed, 1_000_000, 20, n_informative=10, n_clusters_per_class=8)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    index = []
    for name, frame in tables(int(sys.argv[2]) if sys.argv[2:] else 1):
        frame.to_csv(
            folder / f"{name}.csv.gz",
            index=False,
            compression={"method": "gzip", "compresslevel": 1},
        )
        index.append({"name": name, "task": "classification", "rows": len(frame)})
    pd.DataFrame(index).to_csv(folder / "index.csv", index=False)
