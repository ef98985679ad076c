"""Rows to score that do not look like the training rows."""

import warnings

import numpy as np
import pandas as pd
import pytest

import fedapp
from tests.helpers import model_of, patients, run


def visits(rows, seed):
    rng = np.random.default_rng(seed)
    return patients(rows, seed).assign(
        pressure=rng.normal(135, 18, rows).round(),
        creatinine=rng.lognormal(4.4, 0.45, rows).round(),
        gain=(rng.random(rows) < 0.05) * rng.lognormal(8, 1.5, rows).round(),
        flag=(rng.random(rows) < 0.03) * 1,
    )


@pytest.fixture(scope="module", params=[{"cycles": 1}, {"hidden": "none"}])
def model(request, tmp_path_factory):
    visits(2000, 0).assign(site=np.arange(2000) % 4).to_csv(
        path := tmp_path_factory.mktemp("misfit") / "all.csv", index=False
    )
    return model_of(run(data=path, label="outcome", site_column="site", **request.param))


def with_first(frame, column, value):
    return frame.assign(**{column: [value, *frame[column][1:]]})


@pytest.mark.parametrize("rows", [2, 30, 1000])
@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("pressure", lambda frame: frame.assign(pressure=frame.pressure / 7.5)),
        ("weight", lambda frame: frame.assign(weight=(frame.weight * 2.2).fillna(170))),
        ("age", lambda frame: with_first(frame.astype({"age": str}), "age", "840 months")),
        ("pressure", lambda frame: with_first(frame, "pressure", -999)),
        ("age", lambda frame: frame.assign(age=np.nan)),
        ("weight", lambda frame: frame.assign(weight="")),
        ("ward", lambda frame: frame.assign(ward=None)),
        ("smoker", lambda frame: frame.assign(smoker="daily")),
    ],
)
def test_the_column_is_named(model, rows, column, change):
    with pytest.warns(fedapp.FedappWarning, match=f"'{column}'"):
        model.predict(change(visits(rows, 1)))


def test_a_smaller_unit_of_a_wide_column_is_named(model):
    frame = visits(50, 1)
    with pytest.warns(fedapp.FedappWarning, match="'creatinine' averages"):
        model.predict(frame.assign(creatinine=frame.creatinine / 88.4))


def test_ordinary_rows_pass_in_silence(model):
    later = visits(3000, 1).assign(admitted=pd.Timestamp("2031-01-01"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.predict(later)
        for rows in (1, 5, 25, 100):
            for start in range(0, 1000, 200):
                model.predict(later[start : start + rows])
    assert not [str(warning.message) for warning in caught]


def test_the_command_names_it_too(cli):
    patients(200).to_csv("all.csv", index=False)
    cli("simulate", "all.csv", "--label", "outcome", "--hidden", "none", "--out", "a")
    patients(20, 1).assign(weight=None, age=840).to_csv("new.csv", index=False)
    printed = cli("predict", "a", "new.csv", "--out", "scored.csv")
    assert "'age' averages 840" in printed
    assert "empty, where training had values: 'weight'" in printed


def test_fit_keeps_each_groups_rows_on_one_side():
    rng = np.random.default_rng(0)
    inputs, labels = (
        np.repeat(rng.normal(size=(100, 30)), 6, 0),
        np.repeat(rng.integers(0, 2, 100), 6),
    )
    inputs += rng.normal(0, 0.01, inputs.shape)
    model = fedapp.FederatedClassifier(blend=False, cycles=20, settings={"test-size": 0.3})
    aucs = [
        model.fit(inputs, labels, groups=groups).metrics_["test"]["federated"]["auc"]
        for groups in (None, np.arange(600) // 6)
    ]
    assert aucs[0] > 0.9 > 0.7 > aucs[1]
