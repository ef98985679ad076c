"""Each strategy, as the settings build it, against numbers worked out by hand."""

import numpy as np
import pytest
import torch
from flwr.common import FitRes, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAvg

from fedapp.errors import FedappError
from fedapp.federation.server.strategy import SeededManager, strategy_named
from tests.helpers import run, scored, settings_of
from tests.test_learning import recipe_of
from tests.test_rounds import PLAIN, ByHand, assert_same

SITES = {"a": 1, "b": 2, "c": 3}


def rounds(strategy, **options):
    """From 1, three sites with 1, 1 and 2 rows move the weight by -4, 0 and 6, which averages 2."""
    parameters = ndarrays_to_parameters([np.ones(1, np.float32)])
    recipe = recipe_of(server_momentum=options.get("server_momentum", 0))
    built = strategy_named(strategy).build(settings_of(**options), recipe, parameters)
    manager = SeededManager(SITES, 0)
    for server_round in (1, 2):
        results = []
        for proxy, ins in built.configure_fit(server_round, parameters, manager):
            step, rows = {"a": (-4, 1), "b": (0, 1), "c": (6, 2)}[proxy.cid]
            moved = ndarrays_to_parameters([parameters_to_ndarrays(ins.parameters)[0] + step])
            results.append((proxy, FitRes(None, moved, rows, {"summed_rates": 1.0})))
        parameters, _ = built.aggregate_fit(server_round, results, [])
        yield parameters_to_ndarrays(parameters)[0].item()


# First and second moments of a step of 2: m is 0.2, then 0.38. v is 0.04, then 0.0796 for Adam
# and 0.08 for Yogi. Flower's FedAdam corrects for bias as if a round had gone before the first.
ADAM = (
    0.5 * (1 - 0.99**2) ** 0.5 / (1 - 0.9**2) * 0.2 / (0.04**0.5 + 1e-3),
    0.5 * (1 - 0.99**3) ** 0.5 / (1 - 0.9**3) * 0.38 / (0.0796**0.5 + 1e-3),
)
YOGI = (0.5 * 0.2 / (0.04**0.5 + 1e-3), 0.5 * 0.38 / (0.08**0.5 + 1e-3))


@pytest.mark.parametrize(
    ("strategy", "options", "steps"),
    [
        ("fedavg", {}, (2, 2)),
        ("fedprox", {}, (2, 2)),
        ("scaffold", {}, (2, 2)),
        ("fedmedian", {}, (0, 0)),
        ("fedavgm", {"server_momentum": 0.8}, (2, 0.8 * 2 + 2)),
        ("fedavgm", {"server_momentum": 0.5, "server_learning_rate": 2}, (4, 6)),
        ("fedadam", {"server_learning_rate": 0.5}, ADAM),
        ("fedyogi", {"server_learning_rate": 0.5}, YOGI),
    ],
)
def test_two_rounds_by_hand(strategy, options, steps):
    assert list(rounds(strategy, **options)) == pytest.approx(1 + np.cumsum(steps), rel=1e-5)


def test_fedprox_pulls_the_clients_towards_the_start(site_files):
    finished = run(data=site_files, strategy="fedprox", proximal_mu=1.5, cycles=1, **PLAIN)
    hand = ByHand(finished)
    pulled = [hand.visit(site, hand.start, lambda w: 1.5 * (w - hand.start)) for site in range(3)]
    assert_same(finished, hand.mean(pulled))
    assert (pulled[0] - hand.visit(0, hand.start)).abs().max() > 0.01


def test_scaffold_follows_the_papers_algorithm(site_files):
    finished = run(data=site_files, strategy="scaffold", cycles=3, **PLAIN)
    hand = ByHand(finished)
    x, c = hand.start, torch.zeros_like(hand.start)
    own = [c] * 3
    for _ in range(3):
        ends = [hand.visit(i, x, lambda _, shift=c - own[i]: shift) for i in range(3)]
        own = [own[i] - c + (x - ends[i]) / (3 * 0.3) for i in range(3)]
        x, c = hand.mean(ends), hand.mean(own)
    assert_same(finished, x)


@pytest.mark.parametrize("strategy", ["fedadam", "fedyogi", "fedmedian", "scaffold"])
def test_each_strategy_learns_with_its_defaults(strategy):
    finished = run(data="wdbc", strategy=strategy, cycles=30, fraction=0.5, clients=6)
    assert scored(finished)["accuracy"] > 0.9


class Recorder(FedAvg):
    chosen: list = []  # noqa: RUF012

    def aggregate_fit(self, server_round, results, failures):
        self.chosen.append(tuple(proxy.cid for proxy, _ in results))
        return super().aggregate_fit(server_round, results, failures)


def test_a_users_strategy_samples_clients_by_the_seed():
    Recorder.chosen.clear()
    for seed in (0, 0, 1):
        finished = run(
            data="wdbc",
            strategy=f"{__name__}:Recorder",
            clients=100,
            fraction=0.29,
            cycles=2,
            seed=seed,
        )
    first, again, other = (Recorder.chosen[start : start + 2] for start in (0, 2, 4))
    assert first == again != other
    assert first[0] != first[1]
    assert {len(names) for names in Recorder.chosen} == {29}
    assert len({tally.rows for tally in finished.history}) == 1  # every site judges every cycle


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "nowhere:Mine"}, "cannot be imported"),
        ({"strategy": "pathlib:Path"}, "not a subclass"),
        ({"strategy": "flwr.server.strategy:Strategy"}, "cannot be built"),
        ({"strategy": "scaffold", "optimizer": "adam"}, "needs --optimizer sgd"),
        ({"strategy": "sequential", "fraction": 0.5}, "visits every site"),
    ],
)
def test_unusable_strategies_are_refused(options, message):
    with pytest.raises(FedappError, match=message):
        run(data="wdbc", **options)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavgm", "sequential"])
def test_the_defaults_close_the_gap_on_skewed_sites(public_data, strategy):
    finished = run(data="location", clients=32, partition="shards", strategy=strategy)
    assert scored(finished)["accuracy"] > 0.72
