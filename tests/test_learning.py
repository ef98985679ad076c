"""The training loop against plain torch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from fedapp.learning.batches import NO_ROW, shuffled_batches
from fedapp.learning.cores import computing
from fedapp.learning.defaults import for_one_site
from fedapp.learning.learner import Learner
from fedapp.learning.optimizer import Stepping
from fedapp.learning.rows import Rows
from fedapp.learning.selection import Selection, unfinished
from fedapp.learning.tasks import task_of
from fedapp.learning.tasks.base import Tally
from fedapp.learning.training import Job, train
from fedapp.learning.validating import tallies
from fedapp.settings import Network, Training
from fedapp.tables.schema import Hazards, Number, Schema


def schema_of(classes=2, inputs=7, task="classification"):
    numbers = tuple(Number(f"x{index}", 0, 1) for index in range(inputs))
    hazards = Hazards((0, 1, 2), 0.5, (1,), (1, 2))
    return Schema(
        "y", tuple(map(str, range(classes))), numbers, (), task, Number("y", 0, 1), hazards
    )


def learner_of(network, *schema, **options):
    return Learner.of(task_of(schema_of(*schema, **options)), network)


def rows_for(learner, count, rng):
    like, classes = learner.task.no_targets(), len(learner.task.schema.classes)
    targets = rng.uniform(0, classes, (count, like.shape[1])).astype(like.dtype)
    return Rows(rng.normal(size=(count, learner.architecture.inputs)).astype("f"), targets)


def recipe_of(**changes):
    return structs.replace(for_one_site(Training(), 100), **changes)


def plain_module(learner, weights):
    """The same network from torch's stock layers."""
    network, layers = learner.architecture.network, []
    parts = list(learner.architecture.named(weights).values())
    for matrix, bias in zip(parts[::2], parts[1::2], strict=True):
        linear = torch.nn.Linear(*matrix.shape[::-1])
        linear.load_state_dict({"weight": torch.tensor(matrix), "bias": torch.tensor(bias)})
        layers += [linear, torch.nn.Tanh() if network.activation == "tanh" else torch.nn.ReLU()]
    return torch.nn.Sequential(*layers[:-1])


def plain_loss(outputs, labels, output="softmax"):
    if output == "softmax":
        return torch.nn.functional.cross_entropy(outputs, labels)
    chances = outputs.sigmoid() if output == "sigmoid" else (outputs.tanh() + 1) / 2
    return torch.nn.functional.binary_cross_entropy(chances[:, 0], labels.float())


def flat(parameters):
    return torch.cat([parameter.detach().ravel() for parameter in parameters]).numpy()


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(
    ("network", "classes"),
    [
        (Network(hidden=(5,), activation="tanh"), 4),
        (Network(hidden=(6, 3), activation="relu"), 2),
        (Network(hidden=(5,), activation="tanh", output="sigmoid"), 2),
        (Network(hidden=(9,), activation="relu", output="tanh"), 2),
    ],
)
@pytest.mark.parametrize(
    ("weight_decay", "longest", "mu"), [(0, 0, 0), (0.01, 0.3, 0), (0.01, 0, 0.5)]
)
def test_the_loop_equals_torch_optim(optimizer, network, classes, weight_decay, longest, mu):
    learner, rng = learner_of(network, classes), np.random.default_rng(0)
    weights, rows = learner.architecture.first_weights(rng), rows_for(learner, 100, rng)
    schedule, plain = shuffled_batches(100, 16, 2, rng), plain_module(learner, weights)
    start = [parameter.detach().clone() for parameter in plain.parameters()]
    kind = torch.optim.Adam if optimizer == "adam" else torch.optim.SGD
    stock = kind(plain.parameters(), lr=0.02, weight_decay=weight_decay)
    for batch in (places[places != NO_ROW] for places in schedule):
        stock.zero_grad()
        outputs = plain(torch.tensor(rows.inputs[batch]))
        loss = plain_loss(outputs, torch.tensor(rows.targets[batch, 0]), network.output)
        distance = sum(((p - s) ** 2).sum() for p, s in zip(plain.parameters(), start, strict=True))
        (loss + mu / 2 * distance).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), longest or np.inf)
        stock.step()

    job = Job(learner, weights, rows, schedule, Stepping(0.02, weight_decay, mu), rng)
    ((_, trained),) = train(recipe_of(optimizer=optimizer, max_gradient=longest), [job])

    assert np.abs(trained.weights - weights).max() > 0.003
    np.testing.assert_allclose(trained.weights, flat(plain.parameters()), atol=2e-5)


@given(
    task=st.sampled_from(["classification", "regression", "survival"]),
    hidden=st.lists(st.sampled_from([1, 3, 17, 64, 130]), min_size=1, max_size=2),
    inputs=st.sampled_from([1, 7, 33, 200]),
    activation=st.sampled_from(["relu", "tanh", "silu"]),
    optimizer=st.sampled_from(["sgd", "adam"]),
    dropout=st.sampled_from([0, 0.3]),
    sizes=st.lists(st.sampled_from([1, 3, 3, 20, 33, 70, 150]), min_size=2, max_size=7),
    batch_size=st.sampled_from([8, 32, 100]),
)
def test_no_bit_depends_on_the_stack_or_the_cores(
    task, hidden, inputs, activation, optimizer, dropout, sizes, batch_size
):
    network = Network(hidden=tuple(hidden), activation=activation, dropout=dropout)
    learner, recipe = learner_of(network, 3, inputs, task), recipe_of(optimizer=optimizer)

    def job(site):
        rng = np.random.default_rng(site)
        weights, rows = learner.architecture.first_weights(rng), rows_for(learner, sizes[site], rng)
        schedule = shuffled_batches(sizes[site], batch_size, 2, rng)
        return Job(learner, weights, rows, schedule, Stepping(0.03, 0.01 / sizes[site], 0.1), rng)

    def results(sites):
        jobs = list(map(job, sites))
        trained = [own.weights for _, own in sorted(train(recipe, jobs), key=lambda r: r[0])]
        rows = [own.rows for own in jobs]
        shared = tallies(learner, [job(0).weights] * len(rows), rows)
        return list(zip(map(bytes, trained), tallies(learner, trained, rows), shared, strict=True))

    with computing(1):
        alone = [results([site])[0] for site in range(len(sizes))]
    with computing(2):
        assert results(range(len(sizes))) == alone


def test_dropout_keeps_the_mean_and_drops_its_share():
    learner, rng = (
        learner_of(Network(hidden=(4000,), dropout=0.3), inputs=1),
        np.random.default_rng(0),
    )
    weights = np.zeros(learner.architecture.size, "f")
    learner.architecture.named(weights)["linears.0.bias"][:] = 1
    job = Job(
        learner,
        weights,
        rows_for(learner, 1, rng),
        shuffled_batches(1, 1, 1, rng),
        Stepping(1, 0),
        rng,
    )
    ((_, trained),) = train(recipe_of(max_gradient=0), [job])
    steps = np.abs(learner.architecture.named(trained.weights)["linears.1.weight"][0])
    assert (steps == 0).mean() == pytest.approx(0.3, abs=0.02)
    assert steps.mean() == pytest.approx(0.5, rel=0.03)


@given(st.integers(1, 1000), st.integers(1, 64))
def test_an_epoch_has_each_row_once_in_even_batches(count, size):
    schedule = shuffled_batches(count, size, 1, np.random.default_rng(0))
    sizes = (schedule != NO_ROW).sum(axis=1)
    assert sorted(schedule[schedule != NO_ROW]) == list(range(count))
    assert sizes.max() <= min(size, sizes.min() + 1)


@pytest.mark.parametrize(
    ("rows", "early_stopping", "chosen", "ran"),
    [(100, True, 2, 4), (100, False, 6, 6), (5, True, 6, 6)],
)
def test_selection_keeps_the_best_cycle_and_stops(rows, early_stopping, chosen, ran):
    recipe, selection = recipe_of(cycles=6, patience=2, early_stopping=early_stopping), Selection()
    for cycle, loss in enumerate([0.9, 0.2, 0.7, 0.8, 0.9, 0.9], 1):
        selection.consider(np.full(1, cycle), Tally(rows, 0, loss * rows), recipe)
        if not unfinished([selection], recipe):
            break
    assert (selection.cycle, selection.weights[0], len(selection.history)) == (chosen, chosen, ran)


def test_a_score_without_the_hardest_site_does_not_decide_the_cycle():
    recipe, selection = recipe_of(cycles=4), Selection()
    for rows, loss in [(100, 0.9), (70, 0.1), (100, 0.7), (100, 0.6)]:
        selection.consider(np.zeros(1), Tally(rows, 0, loss * rows), recipe)
    assert selection.cycle == 4
