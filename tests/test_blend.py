"""The default model: several networks that learn by scaled steps, and are blended."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import settings as trials
from hypothesis import strategies as st
from msgspec import structs
from safetensors.numpy import load_file
from scipy.optimize import minimize
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import fedapp
from fedapp.arrays import pack
from fedapp.errors import FedappError
from fedapp.federation.protocol import PLAN, RECORD, Call, Derive, Masking, Scatter, Train
from fedapp.learning.batches import NO_ROW, drawn_batches
from fedapp.learning.blend import Blend
from fedapp.learning.cores import computing
from fedapp.learning.members import MEMBERS
from fedapp.learning.mixing import EACH_HELD, TOTAL_HELD, fit_shares, mixing_sums
from fedapp.learning.optimizer import Stepping
from fedapp.learning.scaling import inverse_scales
from fedapp.learning.selection import Selection, unfinished
from fedapp.learning.tasks import task_of
from fedapp.learning.tasks.base import Tally
from fedapp.learning.training import Job, train
from fedapp.settings import Network, Settings
from tests.guarded import Guarded
from tests.helpers import TASKS, metrics_of, patients, run, scored, weights_of
from tests.test_learning import recipe_of, rows_for, schema_of


def test_a_members_steps_equal_those_written_out_with_plain_torch():
    member = structs.replace(MEMBERS[2], network=Network(hidden=(6, 5)), input_decay=0.3)
    (learner,), rng = Blend.of(schema_of(3), Network(), [member]).learners, np.random.default_rng(0)
    weights, rows = learner.architecture.first_weights(rng), rows_for(learner, 100, rng)
    squares, schedule = (
        rng.uniform(0, 1e-4, len(weights)).astype("f"),
        drawn_batches(100, 4, 20, rng),
    )
    named, rate = learner.architecture.named, 0.02
    own = {name: torch.tensor(part, requires_grad=True) for name, part in named(weights).items()}
    scales, measured = named(np.sqrt(squares) + np.sqrt(squares).mean()), []
    for batch in (places[places != NO_ROW] for places in schedule):
        numbers = torch.tensor(rows.inputs[batch])
        waves = (numbers[..., None] * own["frequencies"][..., 0] + own["phases"][..., 0]).cos()
        value = torch.hstack([numbers, waves.flatten(1)]) * own["linears.0.scales"]
        for layer in range(3):
            value = value.relu() if layer else value
            value = value @ own[f"linears.{layer}.weight"].T + own[f"linears.{layer}.bias"]
        loss = torch.nn.functional.cross_entropy(value, torch.tensor(rows.targets[batch, 0]))
        gradients = torch.autograd.grad(loss + 0.005 * value.square().mean(), list(own.values()))
        measured.append(torch.cat([gradient.ravel() for gradient in gradients]).square())
        for (name, part), gradient in zip(own.items(), gradients, strict=True):
            step = rate * (gradient / torch.tensor(scales[name])).clamp(-5, 5)
            if name.endswith("scales"):
                part.data = torch.nn.functional.softshrink(part.data - 6 * step, 6 * rate * 0.3)
            else:
                part.data -= step

    job = Job(
        learner,
        weights,
        rows,
        schedule,
        Stepping(rate, inverse_scales=inverse_scales(squares)),
        rng,
    )
    ((_, trained),) = train(recipe_of(max_gradient=0), [job])

    for name, part in named(trained.weights).items():
        decay = (1 - rate * member.weight_decay) ** 4 if name.endswith("weight") else 1
        np.testing.assert_allclose(part, own[name].detach() * decay, atol=2e-4)
    np.testing.assert_allclose(trained.squares, sum(measured) / 4, rtol=0.01, atol=1e-8)


@pytest.mark.slow
@trials(max_examples=10)
@given(
    task=st.sampled_from(list(TASKS)),
    inputs=st.sampled_from([1, 7, 33]),
    sizes=st.lists(st.sampled_from([1, 20, 70, 150]), min_size=2, max_size=5),
)
def test_no_bit_of_a_member_depends_on_the_stack_or_the_cores(task, inputs, sizes):
    blend = Blend.of(schema_of(3, inputs, task), Network(), MEMBERS)

    def job(site, learner):
        rng = np.random.default_rng(site)
        weights, rows = learner.architecture.first_weights(rng), rows_for(learner, sizes[site], rng)
        stepping = Stepping(0.01, 0.1 / sizes[site], inverse_scales=inverse_scales(weights**2))
        return Job(
            learner, weights, rows, drawn_batches(sizes[site], 1 + site % 3, 64, rng), stepping, rng
        )

    def results(sites):
        jobs = [job(site, learner) for site in sites for learner in blend.learners]
        trained = sorted(train(recipe_of(), jobs), key=lambda result: result[0])
        return [(bytes(own.weights), bytes(own.squares)) for _, own in trained]

    with computing(1):
        alone = [result for site in range(len(sizes)) for result in results([site])]
    with computing(2):
        assert results(range(len(sizes))) == alone


@given(st.integers(1, 500), st.integers(1, 9), st.integers(1, 100))
def test_drawn_batches_repeat_no_row_before_all_have_come(rows, steps, size):
    schedule = drawn_batches(rows, steps, size, np.random.default_rng(0))
    assert ((schedule != NO_ROW).sum(axis=1) == min(rows, size)).all()
    assert np.ptp(np.bincount(schedule[schedule != NO_ROW], minlength=rows)) <= 1


@pytest.mark.parametrize("sureness", [0.3, 1, 6])
def test_shares_from_sums_equal_those_that_scipy_finds_on_pooled_rows(sureness):
    rng, task, first = np.random.default_rng(0), task_of(schema_of()), np.full(3, 1 / 3)
    truth = rng.normal(0, 2, 900)
    labels = (rng.logistic(size=900) < truth).astype(int)
    logits = sureness * np.stack(
        [truth + rng.normal(0, 1, 900), truth + rng.normal(0, 2, 900), -truth]
    )
    each = torch.tensor(np.stack([0 * logits, logits], 1))

    def over_sites(_, shares):
        sites = np.array_split(np.argsort(labels), 4)
        parts = [mixing_sums(task, each[..., own], labels[own, None], shares) for own in sites]
        return {key: sum(part[key] for part in parts) for key in parts[0]}

    def objective(shares):
        offset, loss = shares - first, np.logaddexp(0, (1 - 2 * labels) * (shares @ logits)).sum()
        return loss + (EACH_HELD * offset @ offset + TOTAL_HELD * offset.sum() ** 2) / 2

    shares, best = (
        fit_shares(task, first, over_sites),
        minimize(objective, first, bounds=[(0, 9)] * 3),
    )
    assert shares.min() >= 0
    assert objective(shares) == pytest.approx(best.fun, rel=0.003)


def test_a_member_that_falls_far_behind_is_stopped_for_good():
    recipe, members = recipe_of(cycles=40, earliest_stop=10), [Selection() for _ in range(3)]
    while running := unfinished(members, recipe):
        for index in running:
            members[index].consider(np.zeros(1), Tally(50, 0, [10, 15, 25][index]), recipe)
    assert [len(own.history) for own in members] == [40, 40, 10]


@pytest.mark.parametrize(
    "named", [{"hidden": 128}, {"optimizer": "sgd"}, {"batch-size": 8}, {"blend": False}]
)
def test_naming_a_network_or_an_optimiser_gives_exactly_that(named):
    default = Settings.parse({})
    assert Settings.parse(default.flat()) == default
    for settings in (Settings.parse(named), Settings.parse(default.flat() | named)):
        assert not settings.blend
        assert Settings.parse(settings.flat()) == settings
        assert (settings.hidden, settings.optimizer) == ((128,), "sgd")


@pytest.mark.slow
def test_a_blend_is_one_model_and_its_settings_repeat_it(cli, site_files):
    cli(
        "simulate", *site_files, "--label", "outcome", "--cycles", 3, "--no-baselines", "--out", "a"
    )
    cli("simulate", "--config", "a/config.toml", "--out", "b")
    assert weights_of("a") == weights_of("b")
    model, shares = fedapp.load("a"), {n: m["share"] for n, m in metrics_of("a")["members"].items()}
    module, inputs = model.to_torch(), torch.randn(5, model.schema.inputs)
    assert module.state_dict().keys() == load_file("a/model.safetensors").keys()
    assert list(module.members) == [name for name, share in shares.items() if share]
    expected = model.blend.outputs(model.weights, inputs.numpy()).T
    np.testing.assert_allclose(module(inputs).detach(), expected, atol=1e-5)
    assert "with blend = True" in cli(
        "simulate", "--config", "a/config.toml", "--no-blend", "--resume", "--out", "a", status=1
    )


def test_a_private_site_trains_no_blend_and_no_cycle_before_the_first(site_files):
    sites = Guarded(site_files, max_epsilon=50)
    plan = sites.train(blend=True, dp_epsilon=8, cycles=1, classes="ill,well").plan
    assert not plan.members
    forged = {PLAN: pack(structs.replace(plan, members=MEMBERS)), RECORD: pack(Train(1, False))}
    keys = {"masking": pack(Masking(b"", {name: name.encode() for name in "abc"}))}
    with pytest.raises(FedappError, match="cannot be trained under differential privacy"):
        sites.client().fit([np.zeros(10**6, np.float32)], forged | keys)
    for request in (Derive(), Scatter()):
        with pytest.raises(FedappError, match="no exact sum"):
            sites.client().evaluate([np.zeros(1)], {PLAN: pack(plan), RECORD: pack(request)})
    with pytest.raises(FedappError, match="more cycles"):
        sites.client().prepare(Call("fit", {PLAN: pack(plan), RECORD: pack(Train(0, False))}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "strategy"),
    [
        *((task, "fedavgm") for task in TASKS),
        ("regression", "sequential"),
        ("survival", "fedmedian"),
    ],
)
def test_real_sites_get_the_simulations_blend(task_files, task, strategy):
    options = {"strategy": strategy, "cycles": 3, "blend": True}
    real = Guarded(task_files, allow_single_updates=True, **TASKS[task]).train(**options)
    assert (
        real.weights.tobytes() == run(data=task_files, **TASKS[task], **options).weights.tobytes()
    )
    assert real.blend.shares(real.weights).tolist() != real.blend.first_shares().tolist()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavgm", "sequential"])
def test_it_beats_pooled_boosting_among_useless_columns_on_skewed_sites(tmp_path, strategy):
    x, y = make_classification(2500, 120, n_informative=5, n_redundant=10, random_state=3)
    pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(tmp_path / "a.csv", index=False)
    skewed = {"clients": 8, "partition": "shards", "strategy": strategy, "cycles": 40}
    finished = run(data=tmp_path / "a.csv", label="y", blend=True, boosting=True, **skewed)
    assert scored(finished)["loss"] < scored(finished, "boosting")["loss"] < 0.35


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"validation_size": 0}, {"dp_epsilon": 3}], ids=str)
@pytest.mark.usefixtures("seeded_noise")
def test_risks_are_calibrated_where_the_signal_is_weak_and_sites_unequal(tmp_path, options):
    def made(rows, seed):
        rng, table = np.random.default_rng(seed), patients(rows, seed)
        chance = 1 / (1 + np.exp(2.2 - (table.age - 55) / 25 - (table.smoker == "yes")))
        sites = np.minimum(rng.geometric(0.35, rows), 8)
        return table.assign(outcome=(rng.random(rows) < chance) * 1, site=sites), chance

    made(12_000, 0)[0].to_csv(tmp_path / "a.csv", index=False)
    model = fedapp.simulate(
        tmp_path / "a.csv", label="outcome", site_column="site", classes="0,1", cycles=30,
        baselines=False, out=tmp_path / "run", **options,
    )  # fmt: skip
    new, chance = made(20_000, 1)
    risks = model.predict_proba(new)[:, 1]
    line = LogisticRegression(C=1e6).fit(np.log(risks / (1 - risks))[:, None], new.outcome)
    assert 0.75 < line.coef_[0, 0] < 1.33
    assert log_loss(new.outcome, risks) < 1.04 * log_loss(new.outcome, chance)


@pytest.mark.slow
def test_boosting_takes_every_kind_of_column_and_says_what_it_cannot_do(task_files):
    finished = run(data=task_files, boosting=True, cycles=1, **TASKS["regression"])
    assert scored(finished, "boosting")["r2"] > 0.75
    with pytest.raises(FedappError, match="--boosting has no meaning"):
        run(data=task_files, boosting=True, **TASKS["survival"])
