import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedapp.settings import Holdout, Simulation
from fedapp.tables.splits import hold_out, partition
from tests.helpers import table_of


def labelled(rows, classes, **reading):
    index = np.arange(rows)
    frame = pd.DataFrame({"x": index % 7, "person": index % 37, "outcome": index % classes})
    return table_of(frame, together=False, **reading)


@given(
    st.sampled_from(["iid", "shards", "dirichlet"]),
    st.integers(2, 128),
    st.sampled_from([0, 1, 50, 900]),
    st.integers(2, 12),
    st.integers(0, 1000),
)
def test_partitions_lose_and_repeat_no_row(kind, clients, spare, classes, seed):
    table, holdout = labelled(clients + spare + 30, classes), Holdout(seed=seed, test_size=30)
    splits = partition(table, Simulation(clients=clients, partition=kind), holdout)

    everything = np.concatenate(
        [rows for s in splits for rows in (s.training, s.validation, s.test)]
    )
    assert sorted(everything) == list(range(table.rows))
    assert len(splits) == clients
    assert all(len(split.training) for split in splits)
    assert np.ptp([len(split.test) for split in splits]) <= 1
    tested = np.concatenate([split.test for split in splits])
    assert set(tested) == set(hold_out(table, np.arange(table.rows), holdout).test)
    assert len(tested) == 30


@pytest.mark.parametrize(
    ("kind", "fewest", "most"), [("iid", 10, 10), ("shards", 1, 4), ("dirichlet", 2, 8)]
)
def test_skewed_partitions_give_a_site_few_classes(kind, fewest, most):
    table = labelled(5000, 10)
    simulation = Simulation(clients=16, partition=kind, shards_per_client=2, dirichlet_alpha=0.1)
    splits = partition(table, simulation, Holdout())
    assert fewest <= np.mean([len(set(table.labels[s.training])) for s in splits]) <= most


def test_a_person_stays_on_one_side_even_across_sites():
    table = labelled(500, 2, id_column="person")
    splits = [
        hold_out(table, rows, Holdout(), site)
        for site, rows in (("a", np.arange(190)), ("b", np.arange(190, 500)))
    ]
    sides = [
        {row % 37 for split in splits for row in getattr(split, side)}
        for side in ("training", "validation", "test")
    ]
    assert all(sides)
    assert sum(map(len, sides)) == 37
