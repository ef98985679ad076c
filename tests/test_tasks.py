"""Each task's loss and merged scores against independent references, and its whole way."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics as reference
from sksurv import metrics as survival_reference
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

import fedapp
from fedapp.api.model import Model
from fedapp.engines.simulated import load_tables, simulated_clients
from fedapp.errors import FedappError
from fedapp.federation import sums
from fedapp.learning.tasks import life_table
from fedapp.learning.tasks.base import Scores
from fedapp.settings import Holdout, Network
from strategies import STRATEGIES
from tests.guarded import Guarded
from tests.helpers import ROOT, TASKS, flags, metrics_of, patients, run, scored, with_outcomes
from tests.test_learning import learner_of

NEW = ["regression", "survival"]


def trained(tmp_path, table, **settings):
    """A model of three real sites, and their test rows."""
    table = table.assign(site=np.arange(len(table)) % 3)
    table.to_csv(tmp_path / "all.csv", index=False)
    finished = run(data=[tmp_path / "all.csv"], site_column="site", **{"cycles": 20} | settings)
    clients = simulated_clients(load_tables(finished.settings), finished.settings)
    test = table.iloc[np.concatenate([client.data.split(Holdout()).test for client in clients])]
    model = Model(finished.blend, finished.weights, finished.settings)
    return finished, test, model.predict_table(test)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("confidence", [0.3, 1, 8])
@pytest.mark.parametrize(("min_count", "tolerance"), [(1, 1e-3), (5, 5e-3)])
def test_merged_class_metrics_equal_scikit_learns(classes, confidence, min_count, tolerance):
    rng, task = np.random.default_rng(classes), learner_of(Network(), classes).task
    labels = np.sort(rng.integers(0, classes, 600))
    logits = torch.tensor((rng.normal(size=(600, classes)) + np.eye(classes)[labels]) * confidence)
    sites = np.split(np.arange(600), [20, 20, 350])  # one has a single class, and one no rows

    def total(of_site):
        shares = [of_site(logits[rows].T, labels[rows, None]) for rows in sites]
        return sums.decode(sum(map(sums.encode, shares)), shares[0])

    profile = total(lambda outputs, _: task.profile(outputs))
    groups = task.groups(profile, min_count)
    counted = total(lambda outputs, targets: task.sums(outputs, targets, groups))
    merged = task.metrics(Scores(task.tally(logits.T, labels[:, None]), groups, profile | counted))

    chances, predicted = logits.softmax(1).numpy(), logits.argmax(1)
    ranked = chances[:, 1] if classes == 2 else chances
    expected = {
        "accuracy": reference.accuracy_score(labels, predicted),
        "balanced-accuracy": reference.balanced_accuracy_score(labels, predicted),
        "loss": reference.log_loss(labels, chances),
    }
    assert {key: merged[key] for key in expected} == pytest.approx(expected, rel=5e-3)
    area = reference.roc_auc_score(labels, ranked, multi_class="ovr")
    assert merged["auc"] == pytest.approx(area, abs=tolerance)


@pytest.mark.parametrize(
    "scale", [lambda y: y, lambda y: 1e9 + y, lambda y: y * 1e-9, lambda y: np.exp(y / 2)]
)
def test_regression_scores_equal_scikit_learns_at_any_offset_and_tail(tmp_path, scale):
    table = with_outcomes(patients(1500))
    finished, test, predicted = trained(
        tmp_path, table.assign(stay=scale(table.stay)), **TASKS["regression"]
    )
    pair = test.stay, predicted.prediction
    expected = {
        "rmse": reference.root_mean_squared_error(*pair),
        "mae": reference.mean_absolute_error(*pair),
        "r2": reference.r2_score(*pair),
    }
    assert scored(finished) == pytest.approx(expected, rel=1e-3, abs=0)
    assert expected["r2"] > 0.5


@pytest.mark.parametrize("days", [lambda t: t, lambda t: t // 60, lambda t: t**3 / 7e4])
@pytest.mark.parametrize("rows", [900, 4000])
def test_survival_scores_equal_scikit_survivals(tmp_path, days, rows):
    table = with_outcomes(patients(rows))
    table["days"], horizon = days(table.days), days(200.0)
    finished, test, predicted = trained(tmp_path, table, horizon=horizon, **TASKS["survival"])
    # On tied days events come first, which the reference must be told by a nudge.
    ours, known = scored(finished), Surv.from_arrays(test.died, test.days + 1e-7 * (1 - test.died))

    index = survival_reference.concordance_index_censored(test.died > 0, test.days, predicted.risk)
    _, (brier,) = survival_reference.brier_score(
        known, known, predicted.iloc[:, 1:], [horizon + 2e-7]
    )
    assert ours["c-index"] == pytest.approx(index[0], abs=0.005)
    assert list(ours.values())[1] == pytest.approx(brier, abs=0.005)
    assert index[0] > 0.68


def test_kaplan_meier_equals_scikit_survivals():
    rng = np.random.default_rng(0)
    times, events = rng.integers(0, 9, 200), rng.random(200) < 0.6
    counts = (np.bincount(times[chosen], minlength=9) for chosen in (events, ~events))
    assert life_table.kaplan_meier(*counts) == pytest.approx(
        kaplan_meier_estimator(events, times)[1]
    )


def test_the_survival_loss_is_a_poisson_likelihood_and_predicts_its_curve(task_files):
    finished = run(data=task_files, cycles=1, horizon=100, **TASKS["survival"])
    task, (table, *_) = finished.blend.task, load_tables(finished.settings).values()
    rows = np.flatnonzero(table.amounts > 5)
    targets, _ = task.targets(table, rows)
    outputs = torch.full((task.intervals, len(rows)), 0.3, dtype=torch.double)
    lifetime = stats.expon(scale=np.exp(-0.3) / task.hazards.rate)
    died, times = table.labels.codes[rows] == 1, table.amounts[rows]
    expected = -np.where(
        died, lifetime.logpdf(times) - np.log(task.hazards.rate), lifetime.logsf(times)
    )
    np.testing.assert_allclose(task.row_losses(outputs, targets), expected, atol=1e-5)
    assert task.predictions(outputs)["survival_100"].numpy() == pytest.approx(lifetime.sf(100))


def test_times_of_zero_ties_and_a_site_without_events(task_files):
    for index, path in enumerate(task_files):
        table = pd.read_csv(path)
        table.assign(days=table.days // 100, died=table.died * (index > 0)).to_csv(
            path, index=False
        )
    assert scored(run(data=task_files, cycles=30, **TASKS["survival"]))["c-index"] > 0.6


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"days": lambda t: t.days.mask(t.index == 3, -2)}, {}, "has -2, but cannot be below 0"),
        ({"died": lambda t: t.died + 1}, {}, "whether the event happened.*has 2.*--recode"),
        ({"days": lambda t: t.admitted}, {}, "should hold numbers, but has dates"),
        ({"died": 0}, {}, "shows no event"),
        ({}, {"time": "day"}, "no column 'day' for --time"),
        ({}, {"time": "", "task": "survival"}, "Say with --time"),
        ({}, {"task": "regression"}, "--time has no meaning"),
        ({}, {"task": "regresion"}, "Did you mean 'regression'"),
        ({}, {"time": "", "label": "stay", "drop": "", "horizon": 5}, "--horizon has no meaning"),
        ({}, {"time": "", "label": "ward", "task": "regression"}, "should hold numbers"),
    ],
)
def test_a_faulty_outcome_is_named(tmp_path, change, options, message):
    with_outcomes(patients(200)).assign(**change).to_csv(tmp_path / "all.csv", index=False)
    with pytest.raises(FedappError, match=message):
        run(data=[tmp_path / "all.csv"], **TASKS["survival"] | options)


def test_whole_numbers_stay_classes_with_a_note(tmp_path):
    table = patients(900).assign(nights=np.random.default_rng(0).poisson(4, 900))
    table.to_csv(tmp_path / "all.csv", index=False)
    options = {"data": [tmp_path / "all.csv"], "label": "nights", "cycles": 1}
    assert "add --task regression" in " ".join(run(**options).findings)
    assert run(**options, task="regression").schema.task == "regression"
    assert "--task" not in " ".join(run(data="digits", cycles=1).findings)


def test_shards_sort_by_the_number(tmp_path):
    with_outcomes(patients(800)).to_csv(tmp_path / "all.csv", index=False)
    options = {"clients": 8, "partition": "shards", "shards_per_client": 1, "cycles": 1}
    summaries = run(data=[tmp_path / "all.csv"], **TASKS["regression"], **options).summaries
    spreads = [s.numbers.variance[s.numbers.names.index("stay")] ** 0.5 for s in summaries.values()]
    assert np.median(spreads) < 0.5


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_sites_that_answer_alone_get_the_weights_of_the_stack(task_files, task, strategy):
    options = {"strategy": strategy, "cycles": 3, "hidden": 16, "dropout": 0.1}
    real = Guarded(task_files, allow_single_updates=True, **TASKS[task]).train(**options)
    simulated = run(data=task_files, **TASKS[task], **options)
    assert real.weights.tobytes() == simulated.weights.tobytes()
    assert scored(real) == scored(simulated)


@pytest.mark.parametrize("task", NEW)
@pytest.mark.slow
def test_a_run_can_name_the_task_or_the_time_that_the_sites_left_open(task_files, task):
    asked = {"regression": {"label": "died", "task": task}, "survival": TASKS["survival"]}[task]
    real = Guarded(task_files, label="died").train(cycles=2, **asked)
    assert real.weights.tobytes() == run(data=task_files, cycles=2, **asked).weights.tobytes()
    with pytest.raises(FedappError, match=r"offers the task|offers no column"):
        Guarded(task_files, label="died", drop="days", task="classification").train(**asked)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "offset"), [("regression", 0), ("regression", 1e6), ("survival", 0)]
)
@pytest.mark.usefixtures("seeded_noise")
def test_the_new_tasks_learn_under_differential_privacy(tmp_path, task, offset):
    table = with_outcomes(patients(9000))
    _, test, predicted = trained(
        tmp_path, table.assign(stay=table.stay + offset), dp_epsilon=3, cycles=30, **TASKS[task]
    )
    if task == "regression":
        assert reference.r2_score(test.stay, predicted.prediction) > 0.7
    else:
        assert stats.spearmanr(predicted.risk, test.age / 25 + (test.smoker == "yes"))[0] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("task", NEW)
def test_from_files_to_report_predictions_and_onnx(cli, task_files, task):
    horizons = ["--horizon", "90,365.5"] * (task == "survival")
    printed = cli(
        "simulate", *task_files, *flags(TASKS[task]), *horizons, "--cycles", 9, "--out", "a"
    )
    cli("predict", "a", task_files[0], "--out", "scored.csv")
    cli("export", "a", "--out", "a.onnx")

    assert all(way in printed for way in ("federated", "pooled", "each site alone"))
    assert next(iter(metrics_of("a")["test"]["pooled"].keys() & {"rmse", "c-index"}))
    assert Path("a/report.html").read_text().count("<svg") >= 2
    written, table = pd.read_csv("scored.csv"), pd.read_csv(task_files[0], parse_dates=["admitted"])
    assert list(written) == (
        ["risk", "survival_90", "survival_365.5"] if horizons else ["prediction"]
    )
    np.testing.assert_allclose(fedapp.load("a").predict(table), written.iloc[:, 0])
    session = onnxruntime.InferenceSession("a.onnx")
    raw = table.assign(admitted=(table.admitted - pd.Timestamp(0)).dt.days)
    feed = {
        i.name: raw[i.name].to_numpy(float)
        if "double" in i.type
        else raw[i.name].fillna("").to_numpy(object)
        for i in session.get_inputs()
    }
    assert [output.name for output in session.get_outputs()] == list(written)
    np.testing.assert_allclose(np.transpose(session.run(None, feed)), written, rtol=1e-5, atol=1e-5)
    assert str(ROOT).encode() not in Path("a.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("task", NEW)
def test_a_study_ranks_the_new_tasks(cli, task_files, task):
    Path("study.toml").write_text("cycles = 5\n[grid]\nlearning-rate = [1e-6, 0.1]\nseed = [0, 1]")
    data = ("--data", ",".join(map(str, task_files)))
    printed = cli("study", "study.toml", *data, *flags(TASKS[task]), "--out", "s", "--workers", 1)
    assert [line.split()[1] for line in printed.splitlines() if "±" in line] == ["0.1", "1e-06"]
    assert {"rmse", "c-index"} & set(pd.read_csv("s/results.csv"))


def test_only_the_tasks_know_their_names():
    naming = re.compile(r"[\"'](classification|regression|survival)[\"']")
    users = {
        path.relative_to(ROOT / "fedapp").as_posix()
        for path in ROOT.glob("fedapp/**/*.py")
        if naming.search(path.read_text()) and path.parent.name != "tasks"
    }
    assert users == {"tables/schema.py", "api/estimators.py"}  # a default, and the regressor's own


def test_a_runs_time_cannot_move_a_sites_split(task_files):
    table = pd.read_csv(task_files[0])
    table.assign(days=table.days.mask(table.index == 5)).to_csv(task_files[0], index=False)
    with pytest.raises(FedappError, match="would use other rows"):
        Guarded(task_files, label="died").train(time="days")


def test_a_fixed_follow_up_leaves_several_intervals_and_horizons(tmp_path):
    rng = np.random.default_rng(0)
    died = rng.random(4000) < 0.07
    table = patients(4000).assign(
        died=died * 1, days=np.where(died, rng.exponential(30, 4000), 365)
    )
    table.to_csv(tmp_path / "all.csv", index=False)
    hazards = run(data=[tmp_path / "all.csv"], label="died", time="days", cycles=1).schema.hazards
    assert len(hazards.starts) > 5
    assert hazards.horizons[0] < 50
