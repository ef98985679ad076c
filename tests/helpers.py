import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from fedapp.api.model import Model
from fedapp.engines.local import run_locally
from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.federation.site.data import read_table
from fedapp.settings import Reading
from fedapp.tables.datasets import settings_for
from fedapp.tables.reading.cells import frame_cells

ROOT = Path(__file__).parents[1]


def patients(rows, seed=0):
    """A made-up table with every kind of column, and a label that follows from them."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(20, 90, rows),
            "cost": np.round(rng.lognormal(7, 1, rows), 2),
            "weight": np.round(rng.normal(75, 12, rows), 1),
            "ward": rng.choice(["Süd", "Nord", "Ost"], rows),
            "smoker": rng.choice(["yes", "no"], rows),
            "admitted": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
        }
    )
    risk = (table.age - 55) / 10 + 2 * (table.smoker == "yes") - 1 + rng.normal(0, 0.7, rows)
    table["outcome"] = np.where(risk > 0, "ill", "well")
    table.loc[rng.random(rows) < 0.1, "weight"] = np.nan
    table.loc[rng.random(rows) < 0.1, "ward"] = None
    return table


def table_of(frame, label="outcome", **reading):
    return read_table(frame_cells(frame, "test"), Reading(label=label, **reading))


def settings_of(**values):
    return settings_for({name.replace("_", "-"): value for name, value in values.items()})


# Unless a test asks for more.
QUICK = {"baselines": False, "blend": False, "importance": "never", "workers": 1}


def run(**values):
    settings = settings_of(**QUICK | values)
    return run_locally(load_tables(settings), settings, lambda _: None)


def model_of(finished):
    return Model(finished.blend, finished.weights, finished.settings, offsets=finished.offsets)


def held_rows(finished, frame, part="test"):
    """Of a run on one file."""
    sites = simulated_clients(load_tables(finished.settings), finished.settings)
    splits = (site.data.split(finished.plan.greeting.holdout) for site in sites)
    return frame.loc[np.concatenate([getattr(split, part) for split in splits])]


def scored(finished, way="federated"):
    return finished.blend.task.metrics(finished.scores()[way])


def with_outcomes(table, seed=0):
    """Adds a number to predict, `stay`, and a time to an event, `days` and `died`."""
    rng = np.random.default_rng(seed)
    risk = (table.age - 55) / 25 + (table.smoker == "yes")
    event, end = rng.exponential(300 / np.exp(risk)), rng.uniform(0, 900, len(table))
    return table.assign(
        stay=np.round(8 + 3 * risk + rng.normal(0, 1, len(table)), 2),
        days=np.round(np.minimum(event, end)),
        died=(event <= end) * 1,
    )


TASKS = {
    "classification": {"label": "outcome", "drop": "stay,days,died"},
    "regression": {"label": "stay", "drop": "outcome,days,died"},
    "survival": {"label": "died", "time": "days", "drop": "outcome,stay"},
}


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", value)]


def metrics_of(folder):
    return json.loads((Path(folder) / "metrics.json").read_text())


def weights_of(folder):
    return (Path(folder) / "model.safetensors").read_bytes()


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(2 << 20))


@st.composite
def damaged(draw, content):
    """As disks and copies damage a file: a block of zeros, a cut, or one wrong bit."""
    start = draw(st.integers(0, len(content) - 2))
    kinds = [
        content[:start] + bytes(len(content[start : start + 4096])) + content[start + 4096 :],
        content[:start],
        content[:start] + bytes([content[start] ^ 4]) + content[start + 1 :],
    ]
    return draw(st.sampled_from([kind for kind in kinds if kind != content]))
