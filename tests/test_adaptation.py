"""A site's own offset."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit
from sklearn.metrics import log_loss

import fedapp
from fedapp.learning import adaptation
from fedapp.learning.tasks import task_of
from fedapp.tables.schema import Schema
from tests.guarded import Guarded
from tests.helpers import TASKS, held_rows, model_of, patients, run, scored, with_outcomes

RISK = task_of(Schema("y", ("a", "b"), (), ()))


def site_rows(rng, rows, offset):
    logits = rng.normal(0, 1, rows)
    labels = rng.random(rows) < expit(logits + offset)
    return torch.tensor(np.stack([0 * logits, logits])), labels[:, None] * 1


def test_the_offset_is_a_ridge_regressions():
    outputs, targets = site_rows(np.random.default_rng(0), 80, 1.5)
    model = sm.GLM(targets, np.ones(80), sm.families.Binomial(), offset=outputs[1].numpy())
    expected = model.fit_regularized(alpha=1 / 0.25 / 80, L1_wt=0).params[0]
    offset = adaptation.own_offset(RISK, outputs, targets, 0.25)
    assert offset == pytest.approx([0, expected], abs=1e-3)


@pytest.mark.parametrize("variance", [0, 0.25])
def test_the_prior_is_as_wide_as_the_sites_differ(variance):
    rng = np.random.default_rng(0)
    sites = (
        site_rows(rng, rng.integers(20, 200), rng.normal(0, variance**0.5)) for _ in range(300)
    )
    parts = [adaptation.scatter_sums(RISK, *rows) for rows in sites]
    total = {key: sum(part[key] for part in parts) for key in parts[0]}
    assert adaptation.prior_variance(RISK, total) == pytest.approx(variance, rel=0.2, abs=0.01)


def unlike_sites(rows):
    frame, rng = with_outcomes(patients(rows)), np.random.default_rng(1)
    shift = np.array([-1.2, -0.3, 0.4, 1.1])[site := np.arange(rows) % 4]
    risk = (frame.age - 55) / 20 + shift + rng.logistic(size=rows)
    return frame.assign(
        site=site,
        outcome=np.where(risk > 0, "ill", "well"),
        grade=np.digitize(risk, [-1, 1]),
        stay=frame.stay + 2 * shift,
        days=frame.days * np.exp(shift),
    )


@pytest.mark.parametrize(
    "outcome",
    [*TASKS.values(), {"label": "grade"}, {"label": "outcome", "output": "tanh", "hidden": 16}],
)
def test_sites_that_differ_gain_and_predict_as_they_were_scored(tmp_path, outcome):
    (frame := unlike_sites(2000)).to_csv(path := tmp_path / "all.csv", index=False)
    options = {"data": path, "site_column": "site", "columns": "age,smoker", "min_count": 1}
    finished = run(**options, **{"hidden": "none"} | outcome, cycles=5)
    assert scored(finished, "adapted").keys() == scored(finished).keys()
    tallies = finished.examination.overall.tallies
    assert tallies["adapted"].loss < tallies["federated"].loss - 0.04 * 400
    if finished.schema.task == "classification":
        rows = held_rows(finished, frame).query("site == 3")
        chances = model_of(finished).at_site("3").predict_proba(rows)
        told = finished.examination.verdicts["3"].tallies["adapted"].loss
        assert log_loss(rows[outcome["label"]], chances, normalize=False) == pytest.approx(
            told, 1e-4
        )


@pytest.mark.slow
def test_predict_and_onnx_use_a_blends_offset_and_threshold(cli):
    (frame := unlike_sites(1200)).to_csv("all.csv", index=False)
    options = "--site-column", "site", "--columns", "age", "--cycles", 8, "--no-baselines"
    rule = "--positive", "ill", "--threshold", 0.8
    cli("simulate", "all.csv", "--label", "outcome", *options, *rule, "--out", "a")
    cli("predict", "a", "all.csv", "--site", 3, "--out", "scored.csv")
    cli("export", "a", "--site", 3, "--out", "a.onnx")
    adapted, shared = pd.read_csv("scored.csv"), fedapp.load("a").predict_proba(frame)[:, 0]
    shifts = np.log(adapted.probability_ill / adapted.probability_well * (1 - shared) / shared)
    assert shifts.mean() == pytest.approx(1.1, abs=0.3)
    assert shifts.std() < 1e-4
    session = onnxruntime.InferenceSession("a.onnx")
    predicted, chances = session.run(None, {"age": frame.age.to_numpy(float)})
    np.testing.assert_allclose(chances[:, 0], adapted.probability_ill, atol=1e-5)
    assert (
        list(predicted)
        == list(adapted.prediction)
        == list(np.where(chances[:, 0] > 0.8, "ill", "well"))
    )
    assert "Choose from: 0, 1" in cli(
        "predict", "a", "all.csv", "--site", "x", "--out", "x", status=1
    )


@pytest.mark.slow
def test_a_real_site_keeps_its_offset_to_itself(tmp_path):
    paths = [tmp_path / f"{site}.csv" for site in range(4)]
    for path, (_, rows) in zip(paths, unlike_sites(1200).groupby("site"), strict=True):
        rows[["age", "outcome"]].to_csv(path, index=False)
    sites = Guarded(paths)
    finished, simulated = (
        sites.train(hidden="none"),
        run(data=paths, label="outcome", hidden="none"),
    )
    assert not finished.offsets
    assert not finished.examination.scores["adapted"].sums
    (own,) = (sites.folder(3) / "runs").iterdir()
    assert fedapp.load(own).offsets == {"3": simulated.offsets["3"]}


@pytest.mark.slow
def test_on_sites_that_are_alike_it_costs_under_half_a_per_cent(tmp_path):
    ratios = []
    for seed in range(10):
        patients(800, seed).to_csv(path := tmp_path / "all.csv", index=False)
        tallies = run(
            data=path, label="outcome", hidden="none", clients=8
        ).examination.overall.tallies
        ratios.append(tallies["adapted"].loss / tallies["federated"].loss)
    assert np.mean(ratios) < 1.005
