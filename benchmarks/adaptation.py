"""What adapting to a site gains or costs: python -m benchmarks.adaptation STROKE.csv.gz

Each figure is the test loss over five splits. The table has a `site` column and the label `y`.
"""

import sys

import numpy as np

from benchmarks.measure import header, row
from fedapp.engines.local import run_locally
from fedapp.engines.simulated import load_tables
from fedapp.tables.datasets import settings_for

WAYS = "federated", "adapted", "alone"


def losses(values, seed):
    quick = {"seed": seed, "split-seed": seed, "importance": "never", "audit": False}
    settings = settings_for(values | quick)
    tallies = run_locally(
        load_tables(settings), settings, lambda _: None
    ).examination.overall.tallies
    return [tallies[way].loss / tallies[way].rows if way in tallies else np.nan for way in WAYS]


if __name__ == "__main__":
    stroke = {"data": sys.argv[1], "label": "y"}
    header("table", "shared", "adapted", "alone", "splits where adapted is best")
    for name, values in {
        "heart, by hospital": {"data": "heart"},
        "stroke, by country": stroke | {"site-column": "site"},
        "stroke, dealt out at random": stroke | {"drop": "site", "clients": 8, "baselines": False},
        "wdbc, dealt out at random": {"data": "wdbc", "baselines": False},
    }.items():
        found = np.array([losses(values, seed) for seed in range(1, 6)])
        row(name, *(f"{loss:.4f}" for loss in found.mean(0)), sum(np.nanargmin(found, 1) == 1))
