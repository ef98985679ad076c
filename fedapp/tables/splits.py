"""Which rows train, validate and test, and at which site."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.randomness import generator
from fedapp.settings import Holdout, Simulation
from fedapp.tables.spellings import value_key
from fedapp.tables.table import Table


@dataclass(frozen=True)
class Split:
    """Row numbers in a table."""

    training: Array
    validation: Array
    test: Array


def hold_out(table: Table, rows: Array, holdout: Holdout, site: str = "") -> Split:
    """Draw test rows, then validation rows, blind to all but which are one person's, or copies."""
    if holdout.test_size >= max(1, len(rows)):
        raise FedappError(
            f"The test-size of {holdout.test_size:g} leaves none of {len(rows)} rows to train on."
        )
    tests = holdout.test_size * (len(rows) if holdout.test_size < 1 else 1)
    rank = generator(holdout.seed, "holdout", site).permutation(len(rows))
    if table.originals is not None:
        _, firsts, kinds = np.unique(table.originals[rows], return_index=True, return_inverse=True)
        rank = rank[firsts][kinds]
        rank[rank == rank.max()] = len(rows) - 1  # so that some row trains
    if table.persons is None:
        tests = min(round(tests), len(rows) - 1)
        held = min(tests + round(holdout.validation_size * (len(rows) - tests)), len(rows) - 1)
        return Split(rows[rank >= held], rows[(rank >= tests) & (rank < held)], rows[rank < tests])
    # A person's lot follows from the id and the seed, and so is the same at every site.
    ids = np.array([value_key(name) for name in table.persons.categories], object)
    lots = np.append(pd.util.hash_array(ids, hash_key=f"{holdout.seed:016}") / 2**64, np.nan)
    lot = lots[table.persons.codes[rows]] * len(rows)
    lot = np.where(np.isnan(lot), rank, lot)
    is_training = lot >= tests + holdout.validation_size * (len(rows) - tests)
    if not is_training.any():
        raise FedappError("Too few persons are left to train on. Check --id-column.")
    return Split(rows[is_training], rows[(lot >= tests) & ~is_training], rows[lot < tests])


def own_split(table: Table, rows: Array, holdout: Holdout) -> Split:
    """A real site's. No run's seed moves it, as two splits would give away the rows between."""
    return hold_out(table, rows, replace(holdout, seed=holdout.split_seed))


def partition(table: Table, simulation: Simulation, holdout: Holdout) -> list[Split]:
    """Split one table among virtual sites. Test rows are drawn first, and dealt out evenly."""
    whole = hold_out(table, np.arange(table.rows), holdout)
    clients = simulation.clients
    rows = np.concatenate([whole.training, whole.validation])
    if clients > len(rows):
        raise FedappError(
            f"There are more clients ({clients}) than rows to train on ({len(rows)}). "
            "Lower --clients."
        )
    rng = generator(holdout.seed, "partition")
    rows = rng.permutation(np.sort(rows))
    classes = np.zeros(len(rows), int) if table.labels is None else table.labels.codes[rows]
    amounts = table.amounts[rows] if table.amount else np.zeros(len(rows))
    place = np.argsort(np.lexsort((amounts, classes)))  # of each row, when sorted by its outcome
    if simulation.partition == "shards":
        owner = _shards(place, clients, simulation.shards_per_client, rng)
    elif simulation.partition == "dirichlet":
        tenths = place * 10 // len(rows)
        owner = _dirichlet(
            tenths if table.amount else classes, clients, simulation.dirichlet_alpha, rng
        )
    else:
        owner = np.arange(len(rows)) % clients
    tests = rng.permutation(whole.test)
    validates = np.isin(rows, whole.validation)
    splits = []
    for client, own in enumerate(group(owner, clients)):
        held = validates[own] & ~validates[own].all()  # a site needs one row to train on
        splits.append(Split(rows[own[~held]], rows[own[held]], tests[client::clients]))
    return splits


def group(codes: Array, count: int) -> list[Array]:
    """The positions of each code.

    >>> [positions.tolist() for positions in group(np.array([1, 0, 1]), 3)]
    [[1], [0, 2], []]
    """
    ends = np.cumsum(np.bincount(codes, minlength=count))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])


def _shards(place: Array, clients: int, per_client: int, rng: np.random.Generator) -> Array:
    """The paper's way: sort by label, cut into shards, and deal out normally distributed hands."""
    shards = min(clients * per_client, len(place))
    mean = shards / clients
    extra = np.maximum(rng.normal(mean, mean / 3, clients) - 1, 1e-9)
    ends = np.round(np.cumsum(extra) / extra.sum() * (shards - clients)).astype(int)
    hands = 1 + np.diff(ends, prepend=0)
    holder = rng.permutation(np.repeat(np.arange(clients), hands))
    holders: Array = holder[place * shards // len(place)]
    return holders


def _dirichlet(labels: Array, clients: int, alpha: float, rng: np.random.Generator) -> Array:
    """Divide each class by shares drawn from a Dirichlet distribution (Hsu et al. 2019)."""
    owner = np.empty(len(labels), int)
    for members in group(labels, labels.max() + 1):
        shares = rng.multinomial(len(members), rng.dirichlet(np.full(clients, alpha)))
        owner[members] = np.repeat(np.arange(clients), shares)
    owner[:clients] = np.arange(clients)  # the rows are shuffled: any one keeps a site alive
    return owner
