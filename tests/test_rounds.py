"""Whole runs, against the same steps done with plain torch."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.randomness import generator
from fedapp.settings import Holdout
from fedapp.tables.encoding import Encoder, recode
from tests.helpers import run, scored
from tests.test_learning import plain_module

PLAIN = {
    "label": "outcome", "hidden": 6, "batch_size": 1000, "local_epochs": 3, "learning_rate": 0.3,
    "decay": "none", "weight_decay": 0, "max_gradient": 0, "early_stopping": False,
    "activation": "tanh",
}  # fmt: skip


class ByHand:
    """The sites of a run, trained with autograd. One batch holds all rows, in any order."""

    def __init__(self, finished):
        self.schema, settings = finished.schema, finished.settings
        start, (learner,) = (
            finished.blend.first_weights(generator(settings.seed, "weights")),
            finished.blend.learners,
        )
        self.start, self.model = torch.tensor(start), plain_module(learner, start)
        self.holdings = [c.data for c in simulated_clients(load_tables(settings), settings)]
        self.sites = [self.rows(h.table, h.split(Holdout()).training) for h in self.holdings]
        self.sizes = torch.tensor([len(labels) for _, labels in self.sites])

    def rows(self, table, rows):
        inputs = Encoder(self.schema).encode(table, rows)[:]
        return torch.tensor(inputs), torch.tensor(recode(table.labels, rows, self.schema.classes))

    def loss(self, weights, rows):
        torch.nn.utils.vector_to_parameters(weights.clone(), self.model.parameters())
        return torch.nn.functional.cross_entropy(self.model(rows[0]), rows[1])

    def visit(self, site, weights, extra=lambda _: 0):
        for _ in range(3):
            parts = torch.autograd.grad(
                self.loss(weights, self.sites[site]), self.model.parameters()
            )
            weights = weights - 0.3 * (torch.cat([part.ravel() for part in parts]) + extra(weights))
        return weights

    def mean(self, vectors):
        return (
            sum(size * vector for size, vector in zip(self.sizes, vectors, strict=True))
            / self.sizes.sum()
        )


def assert_same(finished, expected):
    np.testing.assert_allclose(finished.weights, expected, atol=2e-5)


@pytest.mark.parametrize("weighting", ["rows", "equal"])
def test_a_fedavg_round_is_the_mean(site_files, weighting):
    finished = run(data=site_files, strategy="fedavg", cycles=1, weighting=weighting, **PLAIN)
    hand = ByHand(finished)
    graz, linz, vienna = (hand.visit(site, hand.start) for site in range(3))
    by_rows = (108 * graz + 144 * linz + 180 * vienna) / 432
    assert_same(finished, by_rows if weighting == "rows" else (graz + linz + vienna) / 3)


@pytest.mark.parametrize("order", ["fixed", "shuffled"])
def test_sequential_cycles_are_a_loop_over_the_sites(site_files, order):
    finished = run(data=site_files[::-1], strategy="sequential", cycles=3, order=order, **PLAIN)
    hand = ByHand(finished)
    weights, losses = hand.start, []
    validation = [hand.rows(h.table, h.split(Holdout()).validation) for h in hand.holdings]
    for cycle in range(3):
        for site in (
            range(3) if order == "fixed" else np.random.default_rng([0, cycle]).permutation(3)
        ):
            weights = hand.visit(site, weights)
        losses.append(sum(hand.loss(weights, rows).item() * len(rows[1]) for rows in validation))
    assert_same(finished, weights)
    assert [tally.loss for tally in finished.history] == pytest.approx(losses, rel=1e-3)


def test_test_rows_reach_neither_the_schema_nor_the_model(site_files):
    first = run(data=site_files, label="outcome", cycles=8)
    clients = simulated_clients(load_tables(first.settings), first.settings)
    for path, client in zip(site_files, clients, strict=True):
        table, rows = pd.read_csv(path), client.data.split(Holdout()).test
        table.loc[rows, ["age", "ward", "outcome"]] = 10_000, "Mars", "ill"
        table.to_csv(path, index=False)
    second = run(data=site_files, label="outcome", cycles=8)
    assert second.schema == first.schema
    assert second.weights.tobytes() == first.weights.tobytes()
    assert second.scores()["federated"].tally != first.scores()["federated"].tally


def test_a_site_column_gives_the_model_of_one_file_a_site(site_files, tmp_path):
    table = pd.concat(pd.read_csv(path).assign(hospital=path.stem) for path in site_files)
    table.to_csv(tmp_path / "all.csv", index=False)
    by_column = run(data=tmp_path / "all.csv", label="outcome", site_column="hospital", cycles=3)
    by_file = run(data=site_files, label="outcome", cycles=3)
    assert by_column.weights.tobytes() == by_file.weights.tobytes()


def test_a_large_table_is_expanded_as_it_is_used_to_the_same_effect(site_files, monkeypatch):
    options = {"data": site_files, "label": "outcome", "cycles": 3, "baselines": True}
    expanded = run(**options)
    monkeypatch.setattr("fedapp.federation.site.work.EXPANDED_BYTES", 0)
    compact = run(**options)
    assert compact.weights.tobytes() == expanded.weights.tobytes()
    assert compact.pooled.scores.tally == expanded.pooled.scores.tally


@pytest.mark.parametrize("strategy", ["fedavg", "sequential"])
@pytest.mark.slow
def test_128_clients_with_one_training_row_each(strategy):
    finished = run(
        data="wdbc", clients=128, test_size=441, cycles=5, strategy=strategy, baselines=True
    )
    assert {summary.training_rows for summary in finished.summaries.values()} == {1}
    assert {scores.tally.rows for scores in finished.scores().values()} == {441}
    assert scored(finished)["accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "name", "seeds", "floor"),
    [("fedavg", "adult", 1, 0.845), ("sequential", "breast-cancer", 5, 0.96)],
)
def test_accuracy_on_real_tables(public_data, strategy, name, seeds, floor):
    runs = [run(data=name, clients=8, strategy=strategy, seed=seed) for seed in range(seeds)]
    assert np.mean([scored(r)["accuracy"] for r in runs]) >= floor
