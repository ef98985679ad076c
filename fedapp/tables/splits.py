"""Which rows train, validate and test, and at which site."""

from dataclasses import dataclass

import numpy as np

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.randomness import generator
from fedapp.settings import Holdout, Simulation
from fedapp.tables.table import Table


@dataclass(frozen=True)
class Split:
    """Row numbers in a table."""

    training: Array
    validation: Array
    test: Array


def hold_out(table: Table, rows: Array, holdout: Holdout, site: str = "") -> Split:
    """Draw test rows, then validation rows, blind to their content. Persons are not divided."""
    if holdout.test_size >= max(1, len(rows)):
        raise FedappError(
            f"The test-size of {holdout.test_size:g} leaves none of {len(rows)} rows to train on."
        )
    person = _persons(table, rows)
    rank = generator(holdout.seed, "holdout", site).permutation(person.max() + 1)[person]
    ranks = np.sort(rank)
    tests = round(holdout.test_size * (len(rows) if holdout.test_size < 1 else 1))
    held = tests + round(holdout.validation_size * (len(rows) - tests))
    first_validation, first_training = (ranks[min(end, len(rows) - 1)] for end in (tests, held))
    return Split(
        rows[rank >= first_training],
        rows[(rank >= first_validation) & (rank < first_training)],
        rows[rank < first_validation],
    )


def partition(table: Table, simulation: Simulation, holdout: Holdout) -> list[Split]:
    """Split one table among virtual sites. Test rows are drawn first, and dealt out evenly."""
    whole, clients = hold_out(table, np.arange(table.rows), holdout), simulation.clients
    rows = np.concatenate([whole.training, whole.validation])
    if clients > len(rows):
        raise FedappError(
            f"There are more clients ({clients}) than rows to train on ({len(rows)}). "
            "Lower --clients."
        )
    rng = generator(holdout.seed, "partition")
    rows = rng.permutation(np.sort(rows))
    labels = table.labels.codes[rows]
    if simulation.partition == "shards":
        owner = _shards(labels, clients, simulation.shards_per_client, rng)
    elif simulation.partition == "dirichlet":
        owner = _dirichlet(labels, clients, simulation.dirichlet_alpha, rng)
    else:
        owner = np.arange(len(rows)) % clients
    tests, validates = rng.permutation(whole.test), np.isin(rows, whole.validation)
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


def _persons(table: Table, rows: Array) -> Array:
    """Number the persons in order of appearance. A row without an id is a person of its own."""
    if table.persons is None:
        return np.arange(len(rows))
    codes = table.persons.codes[rows].astype(np.int64)
    codes = np.where(codes < 0, -1 - np.arange(len(rows)), codes)
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def _shards(labels: Array, clients: int, per_client: int, rng: np.random.Generator) -> Array:
    """The paper's way: sort by label, cut into shards, and deal out normally distributed hands."""
    shards = min(clients * per_client, len(labels))
    mean = shards / clients
    extra = np.maximum(rng.normal(mean, mean / 3, clients) - 1, 1e-9)
    ends = np.round(np.cumsum(extra) / extra.sum() * (shards - clients)).astype(int)
    hands = 1 + np.diff(ends, prepend=0)
    holder = rng.permutation(np.repeat(np.arange(clients), hands))
    place = np.argsort(np.argsort(labels, kind="stable"))
    return holder[place * shards // len(labels)]


def _dirichlet(labels: Array, clients: int, alpha: float, rng: np.random.Generator) -> Array:
    """Divide each class by shares drawn from a Dirichlet distribution (Hsu et al. 2019)."""
    owner = np.empty(len(labels), int)
    for members in group(labels, labels.max() + 1):
        shares = rng.multinomial(len(members), rng.dirichlet(np.full(clients, alpha)))
        owner[members] = np.repeat(np.arange(clients), shares)
    owner[:clients] = np.arange(clients)  # the rows are shuffled: any one keeps a site alive
    return owner
