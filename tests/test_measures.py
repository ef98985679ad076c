"""Each statistic beside an independent reference, and how often its interval holds the truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit
from sklearn import metrics
from sklearn.inspection import permutation_importance
from sksurv.metrics import concordance_index_censored
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.proportion import proportion_confint

import fedapp
from fedapp.errors import FedappError
from fedapp.learning import estimates
from fedapp.learning.tasks import task_of
from fedapp.runs.metrics import metrics as results_of
from fedapp.tables.schema import Hazards, Number, Schema
from fedapp.tables.table import Table
from tests.helpers import TASKS, held_rows, model_of, patients, run, with_outcomes


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """Five sites with a weak signal, and an outcome that is rare and sorts first."""
    frame, rng = with_outcomes(patients(6000)), np.random.default_rng(1)
    frame["site"] = rng.integers(0, 5, len(frame))
    logits = (frame.age - 55) / 25 + (frame.smoker == "yes") - 3.2 + frame.site / 5
    frame["outcome"] = np.where(rng.random(len(frame)) < expit(logits), "ill", "well")
    frame.to_csv(path := tmp_path_factory.mktemp("registry") / "all.csv", index=False)
    return frame, {"data": path, "site_column": "site", "test_size": 0.4, "hidden": "none"}


@pytest.fixture(scope="module")
def risks(registry):
    frame, options = registry
    finished = run(**options, **TASKS["classification"], by="ward,age", threshold=0.15)
    rows = held_rows(finished, frame)
    return results_of(finished), rows, rows.outcome == "ill", model_of(finished).predict_table(rows)


def test_a_risk_models_measures_are_those_of_the_pooled_rows(risks):
    results, _, is_case, predicted = risks
    ours, intervals = results["test"]["federated"], results["intervals"]["federated"]
    risk, is_flagged = predicted.probability_ill.astype(float), predicted.prediction == "ill"
    assert results["details"]["positive"] == "ill"
    assert (is_flagged == (risk >= 0.15)).all()
    assert ours["auc"] == pytest.approx(metrics.roc_auc_score(is_case, risk), abs=0.002)
    precision = metrics.average_precision_score(is_case, risk)
    assert ours["average-precision"] == pytest.approx(precision, abs=0.01)
    assert ours["brier"] == pytest.approx(metrics.brier_score_loss(is_case, risk), rel=0.003)
    logits, family = np.log(risk / (1 - risk)).to_numpy(), sm.families.Binomial()
    fits = {
        "calibration-slope": sm.GLM(is_case.to_numpy(), np.c_[logits, 0 * logits + 1], family),
        "calibration-intercept": sm.GLM(is_case.to_numpy(), 0 * logits + 1, family, offset=logits),
    }
    for key, model in fits.items():
        expected = [model.fit().params[0], *model.fit().conf_int()[0]]
        assert [ours[key], *intervals[key]] == pytest.approx(expected, abs=0.01)
    (tn, fp), (fn, tp) = metrics.confusion_matrix(is_case, is_flagged)
    shares = {"sensitivity": (tp, fn), "specificity": (tn, fp), "ppv": (tp, fp), "npv": (tn, fn)}
    for key, (right, wrong) in (shares | {"accuracy": (tp + tn, fp + fn)}).items():
        expected = (
            right / (right + wrong),
            *proportion_confint(right, right + wrong, method="wilson"),
        )
        assert (ours[key], *intervals[key]) == pytest.approx(expected, abs=1e-6)


def test_each_thresholds_row_is_that_of_the_pooled_rows(risks):
    results, _, is_case, predicted = risks
    table = results["details"]["by-threshold"]
    assert len(table) >= 3
    for row in table:
        is_flagged = predicted.probability_ill >= row["threshold"]
        assert row["flagged"]["value"] == pytest.approx(is_flagged.mean(), abs=0.005)
        recall = metrics.recall_score(is_case, is_flagged)
        assert row["sensitivity"]["value"] == pytest.approx(recall, abs=0.015)
        precision = metrics.precision_score(is_case, is_flagged)
        assert row["ppv"]["value"] == pytest.approx(precision, abs=0.01 + 1.5 / is_flagged.sum())


def test_each_subgroup_is_scored_as_its_own_rows_would_be(risks):
    results, rows, is_case, predicted = risks
    by_ward, by_age = results["subgroups"].values()
    for ward, block in by_ward.items():
        own, ours = rows.ward.fillna("other or missing") == ward, block["test"]["federated"]
        pair = is_case[own], predicted.probability_ill[own]
        assert ours["rows"] == own.sum()
        assert ours["loss"] == pytest.approx(metrics.log_loss(*pair), rel=0.002)
        assert ours["auc"] == pytest.approx(metrics.roc_auc_score(*pair), abs=0.015)
    assert (len(by_ward), len(by_age)) == (4, 3)
    name, youngest = next(iter(by_age.items()))
    assert youngest["test"]["federated"]["rows"] == (rows.age <= float(name.split()[-1])).sum()


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_subgroups_in_the_other_tasks(registry, task):
    frame, options = registry
    finished = run(
        **options, **TASKS[task] | {"drop": TASKS[task]["drop"] + ",smoker"}, by="smoker"
    )
    assert "smoker" not in finished.schema.kinds
    rows = held_rows(finished, frame).query("smoker == 'yes'")
    ours = results_of(finished)["subgroups"]["smoker"]["yes"]["test"]["federated"]
    predicted = model_of(finished).predict(rows)
    if task == "regression":
        assert ours["r2"] == pytest.approx(metrics.r2_score(rows.stay, predicted), abs=0.002)
    else:
        expected = concordance_index_censored(rows.died > 0, rows.days, predicted)[0]
        assert ours["c-index"] == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("target", ["sensitivity=0.8", "specificity=90%", "ppv=0.15"])
def test_a_threshold_meets_its_target_on_the_validation_rows(registry, target):
    frame, options = registry
    finished = run(**options, **TASKS["classification"], threshold=target, validation_size=0.4)
    rows = held_rows(finished, frame, "validation")
    is_case, is_flagged = rows.outcome == "ill", model_of(finished).predict(rows) == "ill"
    reached = {
        "sensitivity=0.8": metrics.recall_score(is_case, is_flagged) - 0.8,
        "specificity=90%": metrics.recall_score(~is_case, ~is_flagged) - 0.9,
        "ppv=0.15": metrics.precision_score(is_case, is_flagged) - 0.15,
    }
    assert -0.01 < reached[target] < 0.02


def test_a_rule_that_would_find_hardly_a_case_is_named_and_replaced(cli, registry):
    frame, path = registry[0], registry[1]["data"]
    options = "--label", "outcome", "--drop", "stay,days,died", "--hidden", "none"
    assert "would find almost no 'ill'" in cli("simulate", path, *options, "--out", "a")
    assert "would find almost no 'ill'" in cli("predict", "a", path, "--out", "a.csv")
    is_case, scored = frame.outcome == "ill", pd.read_csv("a.csv")
    assert fedapp.load("a").schema.threshold == pytest.approx(is_case.mean(), abs=0.01)
    assert metrics.recall_score(is_case, scored.prediction == "ill") > 0.6
    assert "Note" not in cli("predict", "a", path, "--threshold", 0.3, "--out", "b.csv")
    assert (pd.read_csv("b.csv").prediction == "ill").equals(scored.probability_ill > 0.3)
    unmet = cli("simulate", path, *options, "--threshold", "ppv=1", "--out", "c")
    assert all(text in unmet for text in ("No threshold meets", "likelier class finds only"))
    assert "likelier class in only" in cli("predict", "c", path, "--out", "c.csv")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"threshold": "2"}, "between 0 and 1"),
        ({"threshold": "recall=0.9"}, "sensitivity=0.9"),
        ({"threshold": "ppv=0.5", "validation_size": 0}, "on 0 validation rows"),
        ({"positive": "il"}, "Did you mean 'ill'"),
        ({"positive": "Ost", "label": "ward"}, "3 classes"),
        ({"threshold": 0.2, "label": "cost"}, "This is regression"),
        ({"by": "wart"}, "'wart' for --by"),
        ({"by": "ward", "dp_epsilon": 8, "classes": "ill,well"}, "no score by subgroup"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(site_files, options, complaint):
    with pytest.raises(FedappError, match=complaint):
        run(**{"data": site_files, "label": "outcome"} | options)


def test_one_row_of_a_rare_class_does_not_swing_the_means_over_classes():
    task, rng = task_of(Schema("y", tuple("abcd"), (), ())), np.random.default_rng(0)
    labels = np.r_[rng.integers(0, 3, 600), 3]
    outputs = rng.normal(size=(4, 601)) + 2 * np.eye(4)[:, labels]
    found = []
    for last in (9, -9):
        outputs[3, -1] = last
        scores = task.scores(torch.tensor(outputs), labels[:, None])
        found.append(task.metrics(scores))
        assert "under 10 test rows: d" in next(task.caveats(scores))
    for key in ("balanced-accuracy", "auc"):
        assert found[0][key] == pytest.approx(found[1][key], abs=0.002)
    recall = metrics.recall_score(labels, outputs.argmax(0), labels=[0, 1, 2], average="macro")
    assert found[1]["balanced-accuracy"] == pytest.approx(recall)


def test_the_decision_curve_is_the_net_benefit():
    task, outputs, targets = two_classes(3000, np.random.default_rng(0))
    *_, chart = task.charts({"model": task.scores(outputs, targets)})
    risk = outputs.softmax(0)[1].numpy()
    for threshold, benefit in chart.lines[0].points[::7]:
        (_, fp), (_, tp) = metrics.confusion_matrix(targets[:, 0], risk >= threshold)
        assert benefit == pytest.approx((tp - fp * threshold / (1 - threshold)) / 3000, abs=0.002)


def test_the_mean_over_sites_is_that_of_a_random_effects_meta_analysis():
    rng = np.random.default_rng(0)
    values, variances = rng.normal(0.8, 0.06, 9), rng.uniform(0.01, 0.04, 9) ** 2
    ours = estimates.across_sites(list(map(estimates.normal, values, variances)))
    expected = combine_effects(values, variances, method_re="chi2", use_t=True)
    assert ours.value == pytest.approx(expected.mean_effect_re)
    assert (ours.low, ours.high) == pytest.approx(tuple(expected.conf_int()[3]))


def test_importance_is_that_of_scikit_learn(registry):
    frame, options = registry
    finished = run(**options, **TASKS["regression"], importance="auto")
    rows, model = held_rows(finished, frame), model_of(finished)

    def score(_, inputs, stay):
        return -np.mean(np.square((model.predict(inputs) - stay) / model.schema.amount.spread)) / 2

    inputs, anything = rows[list(finished.schema.kinds)], sm.OLS([0], [1])
    expected = permutation_importance(
        anything, inputs, rows.stay, scoring=score, n_repeats=2, random_state=0
    )
    ours = finished.examination.importance
    assert set(list(ours)[:2]) == {"age", "smoker"}
    for column, value in zip(inputs, expected.importances_mean, strict=True):
        assert ours[column].value == pytest.approx(value, rel=0.1, abs=0.002)


def two_classes(rows, rng):
    logits = rng.normal(-1.2, 1.3, rows)
    labels = rng.random(rows) < expit(0.9 * logits + 0.1)
    return (
        task_of(Schema("y", ("a", "b"), (), ())),
        torch.tensor(np.stack([0 * logits, logits])),
        labels[:, None] * 1,
    )


def three_classes(rows, rng):
    labels = rng.choice(3, rows, p=[0.6, 0.25, 0.15])
    outputs = rng.normal(size=(3, rows)) + 1.5 * np.eye(3)[:, labels]
    return task_of(Schema("y", tuple("abc"), (), ())), torch.tensor(outputs), labels[:, None]


def numbers(rows, rng):
    task = task_of(Schema("y", (), (), (), "regression", Number("y", 5, 2)))
    outputs = rng.normal(0.3, 0.8, (1, rows))
    return task, torch.tensor(outputs), outputs.T + 0.6 * rng.logistic(size=(rows, 1)) / 1.8


def times(rows, rng):
    hazards = Hazards((0.0,), 1.0, (0.5,), tuple(np.arange(1, 41) / 20))
    task = task_of(Schema("y", (), (), (), "survival", Number("t", 1, 1), hazards))
    risks = rng.normal(0, 0.8, rows)
    event, end = rng.exponential(np.exp(-risks)), rng.uniform(0, 2, rows)
    labels = pd.Categorical.from_codes((event < end) * 1, ["censored", "event"])
    table = Table(rows, ["t"], np.minimum(event, end)[None], labels=labels, amount="t")
    return task, torch.tensor(risks[None]), task.targets(table, np.arange(rows))[0]


@pytest.mark.slow
@pytest.mark.parametrize("draw", [two_classes, three_classes, numbers, times])
def test_intervals_hold_the_truth_19_times_in_20(draw):
    rng, trials = np.random.default_rng(0), 400
    task, *population = draw(300_000, rng)
    truth, held = task.metrics(task.scores(*population)), pd.Series(dtype=float)
    for _ in range(trials):
        found = task.estimates(task.scores(*draw(400, rng)[1:], min_count=5))
        holds = {key: e.low <= truth[key] <= e.high for key, e in found.items() if e and e.error}
        held = held.add(pd.Series(holds, dtype=float), fill_value=0)
    assert len(held) >= 2
    assert (held / trials).between(0.92, 0.985).all(), held / trials
