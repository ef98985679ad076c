import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from fedapp.learning.layers import Layers
from fedapp.learning.metrics import Scores, Tally, score
from fedapp.learning.mlp import MLP
from fedapp.learning.rows import Rows
from fedapp.learning.selection import Selection
from fedapp.learning.training import Optimizer, batches, train
from fedapp.settings import Network, Recipe


def example(network, classes, rows=100, inputs=7):
    rng = np.random.default_rng(0)
    layers = Layers(inputs, classes, network)
    layers.initialise(rng)
    return MLP(layers), Rows(
        rng.normal(size=(rows, inputs)).astype("f"), rng.integers(0, classes, rows)
    )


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
    model, rows = example(network, classes)
    recipe = Recipe(
        cycles=1, local_epochs=2, batch_size=16, optimizer=optimizer, learning_rate=0.02,
        weight_decay=weight_decay, max_gradient=longest,
    )  # fmt: skip
    plain, start = copy.deepcopy(model), [p.detach().clone() for p in model.parameters()]
    kind = torch.optim.Adam if optimizer == "adam" else torch.optim.SGD
    stock = kind(plain.parameters(), lr=0.02, weight_decay=weight_decay)
    for inputs, labels in batches(rows, recipe, 7, np.random.default_rng(1)):
        stock.zero_grad()
        loss = torch.nn.functional.cross_entropy(plain(torch.tensor(inputs)), torch.tensor(labels))
        distance = sum(((p - s) ** 2).sum() for p, s in zip(plain.parameters(), start, strict=True))
        (loss + mu / 2 * distance).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), longest or np.inf)
        stock.step()

    train(model, rows, recipe, Optimizer(model, recipe, mu), 1, np.random.default_rng(1))

    assert np.abs(model.layers.weights - flat(start)).max() > 0.01
    np.testing.assert_allclose(model.layers.weights, flat(plain.parameters()), atol=2e-5)


def test_dropout_gradients_equal_autograd_under_the_same_mask():
    model, rows = example(Network(hidden=(8,), activation="tanh", dropout=0.5), 3)
    model.layers.backpropagate(rows.inputs, rows.labels, np.random.default_rng(3))
    mask = torch.tensor(np.random.default_rng(3).random((100, 8), np.float32) >= 0.5)
    logits = model.linears[1](torch.tanh(model.linears[0](torch.tensor(rows.inputs))) * mask * 2)
    torch.nn.functional.cross_entropy(logits, torch.tensor(rows.labels)).backward()
    np.testing.assert_allclose(
        model.layers.gradient, flat(p.grad for p in model.parameters()), atol=1e-6
    )


@pytest.mark.parametrize("output", ["softmax", "sigmoid", "tanh"])
def test_probabilities_equal_the_torch_module(output):
    model, rows = example(Network(output=output, dropout=0.5), 2)
    expected = torch.log_softmax(model.eval()(torch.tensor(rows.inputs)), 1).detach()
    np.testing.assert_allclose(model.layers.log_probabilities(rows.inputs), expected, atol=1e-6)
    assert model.layers.named().keys() == model.state_dict().keys()


@given(st.integers(1, 1000), st.integers(1, 64))
def test_an_epoch_has_each_row_once_in_even_batches(count, size):
    rows = Rows(np.zeros((count, 1), "f"), np.arange(count))
    seen = [
        labels
        for _, labels in batches(rows, Recipe(batch_size=size), 1 << 14, np.random.default_rng(0))
    ]
    assert sorted(np.concatenate(seen)) == list(range(count))
    assert max(map(len, seen)) <= min(size, min(map(len, seen)) + 1)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("confidence", [0.3, 1, 8])
def test_merged_metrics_equal_those_of_the_pooled_rows(classes, confidence):
    rng = np.random.default_rng(classes)
    labels = np.sort(rng.integers(0, classes, 600))
    logits = (rng.normal(size=(600, classes)) + np.eye(classes)[labels]) * confidence
    logs = torch.log_softmax(torch.tensor(logits), 1).numpy()
    sites = np.split(np.arange(600), [20, 20, 350])  # one has a single class, and one no rows

    merged = Scores.merge([score(logs[rows], labels[rows]) for rows in sites]).metrics()

    probabilities, predicted = np.exp(logs), logs.argmax(1)
    ranked = probabilities[:, 1] if classes == 2 else probabilities
    assert merged["accuracy"] == pytest.approx(reference.accuracy_score(labels, predicted))
    assert merged["balanced-accuracy"] == pytest.approx(
        reference.balanced_accuracy_score(labels, predicted)
    )
    assert merged["loss"] == pytest.approx(reference.log_loss(labels, probabilities), rel=5e-3)
    assert merged["auc"] == pytest.approx(
        reference.roc_auc_score(labels, ranked, multi_class="ovr"), abs=1e-3
    )


@pytest.mark.parametrize(
    ("rows", "early_stopping", "chosen", "ran"),
    [(100, True, 2, 4), (100, False, 6, 6), (5, True, 6, 6)],
)
def test_selection_keeps_the_best_cycle_and_stops(rows, early_stopping, chosen, ran):
    recipe, selection = Recipe(cycles=6, patience=2, early_stopping=early_stopping), Selection()
    for cycle, loss in enumerate([0.9, 0.2, 0.7, 0.8, 0.9, 0.9], 1):
        selection.consider(np.full(1, cycle), Tally(rows, 0, loss * rows), recipe)
        if selection.is_finished(recipe):
            break
    assert (selection.cycle, selection.weights[0], len(selection.history)) == (chosen, chosen, ran)
