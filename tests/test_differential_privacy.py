import copy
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
from opacus.optimizers import DPOptimizer

from fedapp.arrays import pack
from fedapp.deployment.guarded import GuardedClient
from fedapp.deployment.ledger import Ledger
from fedapp.deployment.site import open_data
from fedapp.engines.local import LocalLink
from fedapp.errors import FedappError
from fedapp.federation.checkpoint import Checkpoints
from fedapp.federation.messages import PLAN, RECORD, Visit
from fedapp.federation.rounds import federate
from fedapp.federation.sites import Sites
from fedapp.learning import accounting
from fedapp.learning.metrics import Tally
from fedapp.learning.private import PrivateSteps
from fedapp.learning.rows import Rows
from fedapp.settings import Network, Privacy, Reading, Recipe, SiteSettings
from fedapp.tables.noised import noised_summary
from fedapp.tables.reading import read_table
from fedapp.tables.splits import Split
from tests.helpers import metrics_of, patients, run, settings_of, table_of
from tests.test_learning import example, flat

STEPS = PrivateSteps(0.1, 1, 100, clip=1.5, noise=0, rng=np.random.default_rng(0))
PRIVATE = {"label": "outcome", "dp_epsilon": 8, "cycles": 3, "classes": "ill,well"}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("network", "classes"),
    [(Network(hidden=(6, 5)), 4), (Network(activation="tanh", output="sigmoid"), 2)],
)
def test_clipped_gradients_equal_opacus(network, classes):
    model, rows = example(network, classes)
    wrapped = GradSampleModule(copy.deepcopy(model))
    torch.nn.functional.cross_entropy(
        wrapped(torch.tensor(rows.inputs)), torch.tensor(rows.labels)
    ).backward()
    lengths = torch.cat([p.grad_sample.flatten(1) for p in wrapped.parameters()], 1).norm(dim=1)
    clip = lengths.median().item()
    stock = torch.optim.SGD(wrapped.parameters())
    DPOptimizer(stock, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=100).pre_step()

    replace(STEPS, clip=clip).backpropagate(model.layers, rows.inputs, rows.labels)

    np.testing.assert_allclose(
        model.layers.gradient, flat(p.grad for p in wrapped.parameters()), atol=1e-6
    )


def test_noise_has_its_size_even_for_an_empty_or_overflowing_batch():
    model, rows = example(Network(hidden=(4000,)), 2)
    for inputs in (rows.inputs[:0], np.full_like(rows.inputs[:1], np.inf)):
        with np.errstate(all="ignore"):
            replace(STEPS, noise=2).backpropagate(model.layers, inputs, rows.labels[: len(inputs)])
        assert model.layers.gradient.std() == pytest.approx(2 * 1.5 / 100, rel=0.02)


@given(
    st.integers(0, 2**32),
    st.lists(st.integers(-44, 38), min_size=6, max_size=6),
    st.sampled_from([1e-6, 1.0, 1e6]),
    st.sampled_from(["relu", "tanh"]),
)
@hypothesis.example(0, [18, 0, -20, -20, -20, 0], 1e-6, "relu")
@hypothesis.settings(max_examples=400)
def test_no_weights_let_a_row_pass_the_clip(seed, powers, clip, activation):
    model, rows = example(Network(hidden=(6, 5), activation=activation), 3, rows=1)
    rng = np.random.default_rng(seed)
    for part, power in zip(model.layers.named().values(), powers, strict=True):
        part[:] = rng.uniform(-1, 3, part.shape) * 10.0**power
    model.layers.parameters[-1][1][rows.labels] += rng.choice([0, 46, 70, 100])  # a tiny error
    with np.errstate(all="ignore"):
        replace(STEPS, clip=clip, expected_batch=1).backpropagate(
            model.layers, *vars(rows).values()
        )
    assert np.linalg.norm(model.layers.gradient.astype(float)) <= clip * (1 + 1e-5)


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
    steps, rows = replace(STEPS, steps=4000), Rows(np.zeros((200, 1)), np.arange(200))
    batches = [labels for _, labels in steps.batches(rows)]
    assert np.var([len(batch) for batch in batches]) == pytest.approx(200 * 0.1 * 0.9, rel=0.1)
    np.testing.assert_allclose(np.bincount(np.concatenate(batches)), 400, rtol=0.2)


@pytest.mark.parametrize(
    ("epsilon", "rows", "cycles"), [(1, 5000, 30), (0.3, 900, 5), (8, 40, 100)]
)
def test_epsilon_equals_an_independent_accountants(epsilon, rows, cycles):
    privacy = Privacy(dp_epsilon=epsilon)
    steps = PrivateSteps.plan(rows, Recipe(cycles=cycles, local_epochs=2, batch_size=256), privacy)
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
def test_two_runs_with_one_seed_differ_and_nothing_exact_leaves(site_files, strategy):
    options = {"data": site_files, "strategy": strategy, "baselines": True, **PRIVATE}
    first, second = (run(dp_public="summaries", **options) for _ in "ab")
    assert first.schema == second.schema
    assert np.mean(first.layers.weights == second.layers.weights) < 0.01
    assert (first.pooled, first.audit, set(first.history)) == (None, None, {Tally()})
    assert all(
        not (v.alone or v.federated.confusion.cells.size or v.federated.ranking.cells.size)
        for v in first.verdicts.values()
    )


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


class Guarded:
    """One site with its terms and its ledger, started anew for each use."""

    def __init__(self, path, **terms):
        self.path, self.folder = path, path.parent / "site"
        self.settings = SiteSettings(label="outcome", **terms)

    def client(self):
        return GuardedClient(
            open_data("graz", self.path, self.settings), self.settings, self.folder
        )

    def train(self, **options):
        sites = Sites(LocalLink({1: self.client()}), {1: "graz"})
        return federate(
            sites, settings_of(**PRIVATE | options), lambda _: None, Checkpoints()
        ), sites.plan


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
    site = Guarded(site_files[0], **terms)
    with pytest.raises(FedappError, match=message):
        site.train(**options)
    assert Ledger(site.folder).spent() == 0


def test_the_ledger_holds_across_runs_and_no_reply_is_drawn_twice(site_files):
    site = Guarded(site_files[0], max_epsilon=17)
    finished, plan = site.train()
    zeros = [np.zeros_like(finished.layers.weights)]

    def visit(cycle, plan=plan):
        return site.client().fit(zeros, {PLAN: plan, RECORD: pack(Visit(cycle))})[0][0].tobytes()

    assert visit(2) == visit(2) != visit(3)
    stored = next(site.folder.glob("replies/*/cycle-3.reply"))
    stored.write_bytes(stored.read_bytes()[:500] + bytes(8) + stored.read_bytes()[508:])
    with pytest.raises(FedappError, match="cycle-3, is damaged"):
        visit(3)
    with pytest.raises(FedappError, match="more cycles"):
        visit(4)
    with pytest.raises(FedappError, match="changed its plan"):
        visit(1, plan.replace(b"cycles\x03", b"cycles\x02"))
    assert Ledger(site.folder).spent() == 8
    assert "95% interval" in next(site.folder.glob("runs/*/report.html")).read_text()
    site.train()
    with pytest.raises(FedappError, match="has 1 of its budget left"):
        site.train()
    ledger = site.folder / "ledger.json"
    ledger.write_text(ledger.read_text().replace("8.0", "0.0"))
    with pytest.raises(FedappError, match="damaged"):
        site.client()


@pytest.mark.slow
def test_adult_at_epsilon_one(cli, public_data):
    cli("simulate", "adult", "--clients", 8, "--dp-epsilon", 1, "--out", "a")
    assert metrics_of("a")["test"]["federated"]["accuracy"] > 0.83
