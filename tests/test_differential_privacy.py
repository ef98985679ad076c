from dataclasses import replace
from datetime import date

import dp_accounting
import hypothesis
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus import GradSampleModule

from fedapp.arrays import pack
from fedapp.deployment.ledger import Ledger
from fedapp.errors import FedappError
from fedapp.federation.protocol import PLAN, RECORD, Visit
from fedapp.federation.site.data import read_table
from fedapp.learning.batches import NO_ROW
from fedapp.learning.cores import computing
from fedapp.learning.network import MLP
from fedapp.learning.tasks.base import Tally
from fedapp.privacy import accounting
from fedapp.privacy.dpsgd import PrivateSteps
from fedapp.settings import Network, Privacy, Reading
from fedapp.tables.noised import noised_summary
from fedapp.tables.splits import Split
from tests.guarded import Guarded
from tests.helpers import metrics_of, patients, run, table_of
from tests.test_learning import flat, learner_of, plain_loss, plain_module, recipe_of, rows_for

STEPS = PrivateSteps(None, 0.1, 1, 100, clip=1.5, noise=0, rng=np.random.default_rng(0))
PRIVATE = {"label": "outcome", "dp_epsilon": 8, "cycles": 3, "classes": "ill,well"}


def gradient(learner, weights, rows, is_used=True, **changes):
    trace, out = [], torch.empty(1, len(weights))
    inputs, targets = (torch.tensor(part).T[None] for part in (rows.inputs, rows.targets))
    with computing():
        outputs = MLP(learner.architecture, torch.tensor(weights)[None]).stacked(inputs, (), trace)
        steps = replace(STEPS, learner=learner, **changes)
        steps(
            learner.task.loss(outputs, targets), trace, torch.full((1, 1, len(rows)), is_used), out
        )
    return out[0].numpy()


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("network", "classes"),
    [(Network(hidden=(6, 5)), 4), (Network(activation="tanh", output="sigmoid"), 2)],
)
def test_each_of_opacuss_row_gradients_is_clipped_by_its_error(network, classes):
    learner, rng = learner_of(network, classes), np.random.default_rng(0)
    weights, rows = learner.architecture.first_weights(rng), rows_for(learner, 100, rng)
    wrapped = GradSampleModule(plain_module(learner, weights))
    outputs = wrapped(torch.tensor(rows.inputs))
    plain_loss(outputs, torch.tensor(rows.targets[:, 0]), network.output).backward()
    lengths = torch.cat([p.grad_sample.flatten(1) for p in wrapped.parameters()], 1).norm(dim=1)
    chances = outputs.detach().softmax(1) if classes > 2 else outputs.detach().sigmoid()
    labels = torch.tensor(rows.targets)
    wrongness = (chances - (torch.eye(classes)[labels[:, 0]] if classes > 2 else labels)).norm(
        dim=1
    )
    clip = (lengths / wrongness.clamp(max=1)).median().item()
    shrink = (clip * wrongness.clamp(max=1) / lengths).clamp(max=1)

    expected = flat(torch.tensordot(shrink, p.grad_sample, 1) / 100 for p in wrapped.parameters())
    assert 0.3 < (shrink < 1).float().mean() < 0.7
    np.testing.assert_allclose(gradient(learner, weights, rows, clip=clip), expected, atol=1e-6)


def test_without_clipping_a_shared_unit_gets_autograds_gradient():
    learner, rng = learner_of(Network(hidden=(5,)), task="survival"), np.random.default_rng(0)
    weights, rows = learner.architecture.first_weights(rng), rows_for(learner, 100, rng)
    module = MLP(learner.architecture, torch.tensor(weights))
    learner.task.loss(
        module(torch.tensor(rows.inputs)).T, torch.tensor(rows.targets).T
    ).mean().backward()
    expected = flat(p.grad for p in module.parameters())
    np.testing.assert_allclose(gradient(learner, weights, rows, clip=1e6), expected, atol=1e-5)


@pytest.mark.parametrize("is_used", [False, True])
def test_noise_has_its_size_even_for_an_empty_or_overflowing_batch(is_used):
    learner, rng = learner_of(Network(hidden=(4000,))), np.random.default_rng(0)
    weights, rows = learner.architecture.first_weights(rng), rows_for(learner, 1, rng)
    rows.inputs[:] = np.inf if is_used else 1
    noised = gradient(learner, weights, rows, is_used, noise=2)
    assert noised.std() == pytest.approx(2 * 1.5 / 100, rel=0.02)


@given(
    st.integers(0, 2**32),
    st.lists(st.integers(-44, 37), min_size=6, max_size=6),
    st.sampled_from([1e-6, 1.0, 1e6]),
    st.sampled_from(["relu", "tanh"]),
    st.sampled_from(["classification", "regression", "survival"]),
    st.sampled_from([0, 46, 60, 100]),
)
@hypothesis.example(0, [0, 0, 18, 18, -44, -44], 1e-6, "relu", "classification", 46)
@hypothesis.settings(max_examples=300)
def test_no_weights_let_a_row_pass_the_clip(seed, powers, clip, activation, task, confidence):
    learner = learner_of(Network(hidden=(6, 5), activation=activation), 3, task=task)
    rng, weights = np.random.default_rng(seed), np.empty(learner.architecture.size, "f")
    rows, parts = rows_for(learner, 1, rng), learner.architecture.named(weights)
    for part, power in zip(parts.values(), powers, strict=True):
        part[:] = (
            rng.uniform(0, 0.3, part.shape) * rng.choice([1, 1, 1, -1], part.shape) * 10.0**power
        )
    if task == "classification":
        parts["linears.2.bias"][rows.targets[0]] += confidence  # which makes the error tiny
    clipped = gradient(learner, weights, rows, clip=clip, expected_batch=1)
    assert np.linalg.norm(clipped.astype(float)) <= clip * (1 + 1e-5)


@pytest.mark.parametrize(
    ("others", "stranger", "reading"),
    [
        (["yes", "no", "none"], "former", {}),
        (["-", "low", "high"], "+", {}),
        (["Ill", "ILL", "well"], "ILL", {}),
        (["1.234", "12"], "2,5", {}),
        (["1,234", "12"], "2.5", {"decimal": "comma"}),
        (["1,234", "12"], "2,5", {"decimal": "point"}),
        (["1.5", "2,5", "3"], "4,5", {"numeric": ("x",)}),
        (["72 kg", "80 kg"], "150 lb", {"numeric": ("x",)}),
        (["01.02.1990", "03.04.1990"], "05.13.1990", {}),
        (["01/02/1990", "03/04/1990"], "13/05/1990", {"date_order": "month-first"}),
        ([f"13/02/{date.today().year % 100 + 2}"], f"13/02/{date.today().year % 100 + 20}", {}),
    ],
)
@pytest.mark.parametrize("column", ["x", "outcome"])
def test_no_cell_changes_how_other_rows_are_read(tmp_path, others, stranger, reading, column):
    def other_rows(last):
        frame = pd.DataFrame({"x": "a", "outcome": "b", column: [*others * 3, last]})
        frame.to_csv(tmp_path / "t.csv", sep="\t", index=False)
        table = read_table(tmp_path / "t.csv", Reading(label="outcome", **reading), is_private=True)
        columns = [*table.numbers, *table.texts.values(), table.labels]
        return str([list(values)[:-1] for values in columns])

    try:
        assert other_rows(stranger) == other_rows(others[0])
    except FedappError as error:
        assert "the other rows must not decide" in str(error)  # noqa: PT017


def test_a_private_model_keeps_spellings_and_takes_placeholders_for_missing(tmp_path):
    table = patients(3000).replace({"ill": "Ill", "well": "WELL"})
    table.loc[:999, ["smoker", "ward"]] = "None", "-"
    table.loc[2000:, "outcome"] = "-"
    table.to_csv(tmp_path / "all.csv", index=False)
    schema = run(data=[tmp_path / "all.csv"], label="outcome", dp_epsilon=20, cycles=1).schema
    assert schema.classes == ("Ill", "WELL")
    assert [set(c.values) for c in schema.categories] == [
        {"", "yes", "no"},
        {"", "Nord", "Ost", "Süd"},
    ]


def test_batches_are_poisson_samples():
    batches = [places[places != NO_ROW] for places in replace(STEPS, steps=4000).schedule(200)]
    assert np.var([len(batch) for batch in batches]) == pytest.approx(200 * 0.1 * 0.9, rel=0.1)
    np.testing.assert_allclose(np.bincount(np.concatenate(batches)), 400, rtol=0.2)


@pytest.mark.parametrize(
    ("epsilon", "rows", "cycles"), [(1, 5000, 30), (0.3, 900, 5), (8, 40, 100)]
)
def test_epsilon_equals_an_independent_accountants(epsilon, rows, cycles):
    privacy = Privacy(dp_epsilon=epsilon)
    steps = PrivateSteps.plan(
        None, rows, recipe_of(cycles=cycles, local_epochs=2, batch_size=256), privacy
    )
    sampled = dp_accounting.PoissonSampledDpEvent(
        steps.rate, dp_accounting.GaussianDpEvent(steps.noise)
    )
    reference = dp_accounting.rdp.RdpAccountant(accounting.ORDERS)
    reference.compose(dp_accounting.GaussianDpEvent(accounting.summary_noise(privacy)))
    reference.compose(sampled, steps.steps * cycles)
    ours = accounting.epsilon(
        [*accounting.summary_uses(privacy), (steps.rate, steps.noise, steps.steps * cycles)],
        privacy,
    )
    assert reference.get_epsilon(1e-5 / 2) == pytest.approx(ours, rel=1e-4)
    assert 0.99 * epsilon < ours <= epsilon


def test_a_noised_summary_has_the_noise_of_all_columns_and_names_no_rare_value():
    frame, nothing = patients(3000), np.arange(0)
    frame.loc[:20, "ward"] = "Quillfeather"
    summaries = [
        noised_summary(table_of(frame), Split(np.arange(3000), nothing, nothing), 5, 13)
        for _ in "ab"
    ]
    first, second = (summary.noised.counts for summary in summaries)
    assert (first - second).std() / 2**0.5 == pytest.approx(5 * 7**0.5, rel=0.15)
    assert summaries[0].categories["ward"].keys() == {"", "Nord", "Ost", "Süd"}
    assert not summaries[0].numbers.mean.any()


@pytest.mark.parametrize("strategy", ["fedavgm", "sequential"])
@pytest.mark.slow
def test_two_runs_with_one_seed_differ_and_nothing_exact_leaves(site_files, strategy):
    options = {"data": site_files, "strategy": strategy, "baselines": True, **PRIVATE}
    first, second = (run(dp_public="summaries", **options) for _ in "ab")
    assert first.schema == second.schema
    assert np.mean(first.weights == second.weights) < 0.01
    assert (first.pooled, first.examination.audit, set(first.history)) == (None, None, {Tally()})
    assert list(first.scores()) == ["federated"]
    assert not first.scores()["federated"].sums


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id_column": "cost"}, "a person may have many"),
        ({"dp_epsilon": 1e-4}, "Raise --dp-epsilon"),
        ({"dp_epsilon": 0, "dp_public": "scores"}, "no guarantee"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(site_files, options, message):
    with pytest.raises(FedappError, match=message):
        run(data=site_files, **PRIVATE | options)


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ({"max_epsilon": 10}, {"dp_epsilon": 0}, "requires --dp-epsilon"),
        ({"max_epsilon": 2}, {}, "has 2 of its budget left"),
        ({"max_epsilon": 10}, {"dp_public": "scores"}, "no --dp-public"),
        ({"max_epsilon": 10}, {"dp_delta": 0.01}, "--dp-delta 1e-05 or less"),
        ({"require_secure_aggregation": True}, {}, "requires --secure-aggregation"),
    ],
)
def test_a_site_refuses_a_run_without_its_protections(site_files, terms, options, message):
    site = Guarded(site_files[:1], **terms)
    with pytest.raises(FedappError, match=message):
        site.train(**PRIVATE | options)
    assert Ledger(site.folder()).spent() == 0


@pytest.mark.slow
def test_the_ledger_holds_across_runs_and_no_reply_is_drawn_twice(site_files):
    site = Guarded(site_files[:1], max_epsilon=17)
    finished = site.train(strategy="sequential", **PRIVATE)
    plan = pack(finished.plan)
    zeros = [np.zeros_like(finished.weights)]

    def visit(cycle, plan=plan):
        return site.client().fit(zeros, {PLAN: plan, RECORD: pack(Visit(cycle))})[0][0].tobytes()

    assert visit(2) == visit(2) != visit(3)
    stored = next(site.folder().glob("replies/*/cycle-3.reply"))
    stored.write_bytes(stored.read_bytes()[:500] + bytes(8) + stored.read_bytes()[508:])
    with pytest.raises(FedappError, match="cycle-3, is damaged"):
        visit(3)
    with pytest.raises(FedappError, match="more cycles"):
        visit(4)
    with pytest.raises(FedappError, match="changed its plan"):
        visit(1, plan.replace(b"cycles\x03", b"cycles\x02"))
    assert Ledger(site.folder()).spent() == 8
    assert "95% interval" in next(site.folder().glob("runs/*/report.html")).read_text()
    site.train(**PRIVATE)
    with pytest.raises(FedappError, match="has 1 of its budget left"):
        site.train(**PRIVATE)
    ledger = site.folder() / "ledger.json"
    ledger.write_text(ledger.read_text().replace("8.0", "0.0"))
    with pytest.raises(FedappError, match="damaged"):
        site.client()


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_noise")
def test_adult_at_epsilon_one(cli, public_data):
    cli("simulate", "adult", "--clients", 8, "--dp-epsilon", 1, "--out", "a")
    assert metrics_of("a")["test"]["federated"]["accuracy"] > 0.83
