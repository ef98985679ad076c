"""`--hidden none`, beside statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

import fedapp
from fedapp.errors import FedappError
from fedapp.learning.coefficients import coefficient_columns
from tests.guarded import Guarded
from tests.helpers import held_rows, patients, run

FORMULA = "age + cost + sex + C(ward, Treatment('west'))"
TERMS = {"Intercept": "(intercept)"} | {
    f"C(ward, Treatment('west'))[T.{ward}]": f"ward = {ward}" for ward in ("east", "north")
}


def cohort(rows, seed=0):
    """With a long tail, a large offset, and sites that each have mostly one outcome."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(2000, 12, rows).round(),
            "cost": rng.lognormal(7, 1.5, rows).round(2),
            "sex": rng.integers(0, 2, rows),
            "ward": rng.choice(["east", "north", "west"], rows, p=[0.3, 0.2, 0.5]),
        }
    )
    line = (frame.age - 2000) / 20 + frame.cost / 2e4 - 0.5 * frame.sex
    line += frame.ward.map({"east": 0.6, "north": -0.7, "west": 0})
    event, end = 300 * rng.weibull(1.3, rows) / np.exp(line / 1.3), rng.uniform(0, 700, rows)
    return frame.assign(
        ill=(rng.random(rows) < expit(line - 1)) * 1,
        stay=(50 + 3 * line + rng.normal(0, 2, rows)).round(2),
        grade=np.digitize(line + rng.logistic(size=rows), [-0.5, 1]),
        days=np.minimum(event, end).round(2),
        died=(event < end) * 1,
    )


def fitted(tmp_path, frame, **options):
    frame.to_csv(path := tmp_path / "all.csv", index=False)
    sites = {"clients": 8, "partition": "shards", "columns": "age,cost,sex,ward"}
    finished = run(**{"data": path, "hidden": "none"} | sites | options)
    table = pd.DataFrame(coefficient_columns(finished.blend.task, finished.coefficients))
    return finished, table.set_index("term"), held_rows(finished, frame, "training")


def assert_like(ours, expected, tolerance=0.002):
    values = np.c_[expected.params, expected.conf_int(), expected.bse]
    theirs = pd.DataFrame(values, expected.params.index).rename(TERMS)
    shared = ours[["estimate", "lower", "upper", "standard_error"]].astype(float)
    np.testing.assert_allclose(shared, theirs.loc[shared.index], rtol=tolerance, atol=2e-4)


@pytest.mark.parametrize(("positive", "outcome"), [("", "ill"), ("0", "I(1 - ill)")])
def test_logistic_regression(tmp_path, positive, outcome):
    _, ours, rows = fitted(tmp_path, cohort(1500), label="ill", positive=positive)
    assert_like(ours, smf.logit(f"{outcome} ~ {FORMULA}", rows).fit(disp=0))
    np.testing.assert_allclose(ours.odds_ratio[1:], np.exp(ours.estimate[1:]))
    assert ours.reference["ward = east"] == "west"


def test_linear_regression_on_few_rows(tmp_path):
    _, ours, rows = fitted(tmp_path, cohort(60), label="stay")
    assert_like(ours, smf.ols(f"stay ~ {FORMULA}", rows).fit())


def test_multinomial_regression(tmp_path):
    _, ours, rows = fitted(tmp_path, cohort(1500), label="grade")
    expected = smf.mnlogit(f"grade ~ {FORMULA}", rows).fit(disp=0)
    for equation, (_, own) in enumerate(ours.groupby("class")):
        for column, theirs in (("estimate", expected.params), ("standard_error", expected.bse)):
            np.testing.assert_allclose(
                own[column], theirs[equation].rename(TERMS)[own.index], 0.002
            )


def test_proportional_hazards_are_coxs(tmp_path):
    _, ours, rows = fitted(tmp_path, cohort(2500), label="died", time="days")
    expected = smf.phreg(f"days ~ {FORMULA}", rows.assign(age=rows.age - 2000), rows.died).fit()
    names = [TERMS.get(name, name) for name in expected.model.exog_names]
    np.testing.assert_allclose(ours.estimate[names], expected.params, rtol=0.01)
    np.testing.assert_allclose(ours.standard_error[names], expected.bse, rtol=0.01)
    assert "hazard_ratio" in ours


def test_masked_sums_at_real_sites_give_the_pooled_fit(tmp_path):
    frame, paths = cohort(900).sort_values(["ill", "age"]), [tmp_path / f"{n}.csv" for n in "abc"]
    for path, start in zip(paths, (0, 300, 600), strict=True):
        frame[start : start + 300].to_csv(path, index=False)
    options = {"hidden": "none", "test_size": 0, "columns": "age,cost,sex,ward"}
    finished = Guarded(paths, label="ill", test_size=0).train(**options)
    ours = pd.DataFrame(coefficient_columns(finished.blend.task, finished.coefficients))
    assert_like(ours.set_index("term"), smf.logit(f"ill ~ {FORMULA}", frame).fit(disp=0))


def test_missing_values_and_useless_terms(tmp_path):
    frame = cohort(1200).assign(months=lambda f: 12 * f.age)
    frame.loc[::9, "cost"] = np.nan
    frame.loc[frame.index[frame.ill == 0][:12], "ward"] = "annex"
    columns = "age,cost,months,sex,ward"
    finished, ours, rows = fitted(tmp_path, frame, label="ill", columns=columns)
    assert finished.findings[-1].endswith("mean nothing: months, ward = annex.")
    assert np.isnan(ours.estimate["months"])
    rows = rows[rows.ward != "annex"]
    mean = next(number.mean for number in finished.schema.numbers if number.name == "cost")
    rows = rows.assign(gap=rows.cost.isna() * 1, cost=rows.cost.fillna(mean))
    expected = smf.logit(f"ill ~ {FORMULA} + gap", rows).fit(disp=0)
    kept = ours.drop(["months", "ward = annex"]).rename({"cost is missing": "gap"})
    assert_like(kept, expected, 0.01)


def test_the_table_predicts_as_the_model_does_and_leaves_with_it(cli):
    (frame := cohort(400)).to_csv("all.csv", index=False)
    options = "simulate", "all.csv", "--label", "stay", "--columns", "age,cost", "--out", "a"
    assert "ignores strategy" in cli(*options, "--hidden", "none", "--strategy", "sequential")
    terms = pd.read_csv("a/coefficients.csv", index_col="term").estimate
    by_hand = sm.add_constant(frame[["age", "cost"]]) @ terms.to_numpy()
    np.testing.assert_allclose(fedapp.load("a").predict(frame), by_hand, atol=1e-3)
    cli("simulate", "--config", "a/config.toml", "--out", "b")
    assert pd.read_csv("b/coefficients.csv", index_col="term").estimate.equals(terms)
    cli(*options, "--cycles", 1, "--no-blend", "--overwrite")
    with pytest.raises(FileNotFoundError):
        pd.read_csv("a/coefficients.csv")


def test_under_differential_privacy_there_are_no_exact_sums_and_no_intervals(
    tmp_path, seeded_noise
):
    _, ours, _ = fitted(
        tmp_path, cohort(6000), label="ill", dp_epsilon=8, partition="iid", clients=3
    )
    assert ours.estimate["sex"] == pytest.approx(-0.5, abs=0.25)
    assert ours.lower.isna().all()


def test_too_many_terms_are_refused(tmp_path):
    patients(1500).assign(code=np.arange(1500) % 50, y=np.arange(1500) // 30).to_csv(
        path := tmp_path / "a.csv", index=False
    )
    with pytest.raises(FedappError, match="may have 2,000 terms"):
        run(data=path, label="y", categorical="code,y", hidden="none")


@pytest.mark.slow
def test_intervals_hold_the_true_coefficients_19_times_in_20(tmp_path):
    truth = pd.Series({"age": 0.05, "sex": -0.5, "ward = east": 0.6, "ward = north": -0.7})
    held = []
    for seed in range(40):
        for outcome in ({"label": "ill"}, {"label": "died", "time": "days"}):
            ours = fitted(tmp_path, cohort(500, seed), clients=2, test_size=0, **outcome)[1]
            held += list(truth.between(ours.lower[truth.index], ours.upper[truth.index]))
    assert 0.92 <= np.mean(held) <= 0.98
