"""A finished model: `predict`, `fedapp.load`, ONNX and the scikit-learn classifier."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import fedapp
from tests.helpers import ROOT, damaged, metrics_of, patients, weights_of
from tests.test_files import CLEAN, FORMS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from fedapp.cli import main

    base = tmp_path_factory.mktemp("model")
    CLEAN.to_csv(base / "clean.csv", index=False)
    arguments = ["simulate", base / "clean.csv", "--label", "outcome", "--categorical", "grade"]
    assert (
        main([*map(str, arguments), "--cycles", "6", "--no-baselines", "--out", str(base / "run")])
        == 0
    )
    return base / "run"


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.slow
def test_each_form_gets_the_clean_predictions(folder, tmp_path, name):
    FORMS[name](tmp_path / name)
    model = fedapp.load(folder)
    np.testing.assert_array_equal(model.predict_proba(tmp_path / name), model.predict_proba(CLEAN))


def test_predict_copes_with_new_files(cli, folder):
    new = CLEAN.head(4).assign(ward="Unheard of", extra="x", case=["007", "=cmd()", "-5", ""])
    new.to_csv("new.csv", index=False)
    assert "'ward' in 4 rows" in cli(
        "predict", folder, "new.csv", "--id-column", "case", "--out", "scored.csv"
    )
    assert "as CSV" in cli("predict", folder, "new.csv", "--out", "scored.xlsx", status=1)
    scored = pd.read_csv("scored.csv", dtype={"case": str}, keep_default_na=False)
    assert list(scored.case) == ["007", "'=cmd()", "-5", ""]
    assert list(scored.prediction) == list(fedapp.load(folder).predict(new))

    new.drop(columns=["age", "ward"]).to_csv("less.csv", index=False)
    assert "'age', 'ward'" in cli("predict", folder, "less.csv", "--out", "no.csv", status=1)
    new.assign(age="old").to_csv("text.csv", index=False)
    assert "'age' of text.csv should hold numbers" in cli(
        "predict", folder, "text.csv", "--out", "no.csv", status=1
    )
    assert not Path("no.csv").exists()


def test_one_row_with_empty_cells_is_scored_as_in_a_full_table(folder):
    model, rows = fedapp.load(folder), CLEAN.head(30).copy()
    rows.loc[0, ["weight", "ward", "admitted"]] = None
    np.testing.assert_allclose(
        model.predict_proba(rows[:1]), model.predict_proba(rows)[:1], atol=1e-6
    )


@pytest.mark.parametrize("name", ["model.safetensors", "schema.json"])
@given(data=st.data())
def test_a_damaged_model_never_predicts(folder, tmp_path, name, data):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(data.draw(damaged((folder / name).read_bytes())))
    with pytest.raises(fedapp.FedappError, match=r"damaged|A newer"):
        fedapp.load(tmp_path)


def test_cut_settings_nan_weights_and_damaged_metrics_are_named(cli, folder):
    shutil.copytree(folder, "cut")
    Path("cut/config.toml").write_text("")
    assert "damaged" in cli("predict", "cut", "x.csv", "--out", "y.csv", status=1)
    shutil.copytree(ROOT / "tests/stored/format-1/runs/relu", "nan")
    weights = safetensors.torch.load(Path("nan/model.safetensors").read_bytes())
    weights["linears.0.bias"][0] = np.nan
    safetensors.torch.save_file(weights, "nan/model.safetensors", {"fedapp-format": "1"})
    assert "NaN" in cli("predict", "nan", "x.csv", "--out", "y.csv", status=1)
    shutil.copytree(folder, "a")
    for content in (b"", b"\xff", b"[]", b'{"format": 1}'):
        Path("a/metrics.json").write_bytes(content)
        resumed = cli("simulate", "--config", "a/config.toml", "--out", "a", "--resume", status=1)
        assert "metrics.json is damaged" in resumed


def test_editing_the_torch_module_leaves_the_model_as_it_is(folder):
    model = fedapp.load(folder)
    before = model.predict_proba(CLEAN)
    for parameter in model.to_torch().parameters():
        parameter.data.zero_()
    np.testing.assert_array_equal(model.predict_proba(CLEAN), before)


@pytest.mark.parametrize("settings", [{"out": "runs/a"}, {"engine": "ray"}, {"resume": True}])
def test_the_classifier_ignores_no_setting(settings):
    with pytest.raises(fedapp.FedappError, match=f"{next(iter(settings))} would have no effect"):
        fedapp.FederatedClassifier(settings=settings).fit(CLEAN[["age"]], CLEAN.outcome)


def test_the_stored_weights_are_the_torch_modules(folder):
    module = fedapp.load(folder).to_torch()
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    assert stored.keys() == module.state_dict().keys()
    assert all(stored[name].equal(value) for name, value in module.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--hidden 16,8 --activation tanh --output tanh --bins 0",
        "--drop ward,smoker,grade,weight --no-blend",
        "--blend",
    ],
)
def test_onnx_agrees_with_predict(cli, options):
    CLEAN.to_csv("all.csv", index=False)
    reading = ("--label", "outcome", "--categorical", "grade", "--recode", "ward:Ost=Nord,age:44=")
    cli(
        "simulate",
        "all.csv",
        *reading,
        "--cycles",
        10,
        "--no-baselines",
        *options.split(),
        "--out",
        "a",
    )
    cli("export", "a", "--out", "a.onnx")
    new = CLEAN.copy()
    new.loc[:9, "ward"], new.loc[10:19, "smoker"], new.loc[20, "cost"] = "Unheard of", "YES", 1e30

    session = onnxruntime.InferenceSession("a.onnx")
    raw = new.assign(admitted=(new.admitted - pd.Timestamp(0)).dt.days)
    feed = {
        i.name: raw[i.name].to_numpy(float)
        if "double" in i.type
        else raw[i.name].fillna("").astype(str).to_numpy(object)
        for i in session.get_inputs()
    }
    prediction, probabilities = session.run(None, feed)

    np.testing.assert_allclose(probabilities, fedapp.load("a").predict_proba(new), atol=1e-5)
    assert list(prediction) == list(fedapp.load("a").predict(new))
    _, first = session.run(None, {name: column[:1] for name, column in feed.items()})
    np.testing.assert_allclose(first, probabilities[:1], atol=1e-6)


@pytest.mark.slow
@parametrize_with_checks(
    [
        fedapp.FederatedClassifier(cycles=10, hidden=32),
        fedapp.FederatedRegressor(cycles=10, hidden=32),
    ]
)
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_the_classifier_searches_a_grid_over_real_sites():
    table = patients(450)
    X, y, sites = table.drop(columns="outcome"), table.outcome, np.repeat(["a", "b", "c"], 150)
    grid = {"learning_rate": np.array([1e-6, 0.1]), "strategy": ["fedavg", "sequential"]}
    search = GridSearchCV(fedapp.FederatedClassifier(cycles=10), grid, cv=2, error_score="raise")
    search.fit(X, y, sites=sites)
    assert search.best_params_["learning_rate"] == 0.1
    assert search.best_score_ > 0.8
    assert list(search.best_estimator_.metrics_["sites"]) == ["a", "b", "c"]
    assert list(search.classes_) == ["ill", "well"]


@pytest.mark.parametrize("header", [False, True])
def test_a_model_from_a_file_without_a_header_scores_rows_without_a_label(cli, header):
    CLEAN.to_csv("all.csv", index=False, header=False)
    cli(
        "simulate",
        "all.csv",
        "--column-names",
        ",".join(CLEAN),
        "--label",
        "outcome",
        "--cycles",
        2,
        "--no-blend",
        "--out",
        "a",
    )
    CLEAN.drop(columns="outcome").to_csv("new.csv", index=False, header=header)
    model = fedapp.load("a")
    np.testing.assert_array_equal(model.predict_proba("new.csv"), model.predict_proba(CLEAN))


def test_a_long_file_is_scored_in_order_by_several_threads(folder, tmp_path, monkeypatch):
    CLEAN.to_csv(path := tmp_path / "long.csv", index=False)
    expected = fedapp.load(folder).predict_proba(path)
    monkeypatch.setattr("fedapp.api.model.BLOCK_ROWS", 30)
    monkeypatch.setattr("fedapp.tables.reading.tables.LONG", 30)
    np.testing.assert_allclose(fedapp.load(folder).predict_proba(path), expected, atol=1e-6)


@pytest.mark.slow
def test_simulate_is_the_command_as_a_function(cli, site_files):
    model = fedapp.simulate(*site_files, label="outcome", cycles=3, batch_size=16, out="a")
    cli(
        "simulate",
        *site_files,
        "--label",
        "outcome",
        "--cycles",
        3,
        "--batch-size",
        16,
        "--out",
        "b",
    )
    assert weights_of("a") == weights_of("b")
    assert model.metrics == {
        key: value for key, value in metrics_of("b").items() if key != "checksum"
    }
    frame = pd.concat(pd.read_csv(path).assign(site=path.stem) for path in site_files)
    fedapp.simulate(frame, config="a/config.toml", site_column="site", out="c")
    assert weights_of("c") == weights_of("a")
    with pytest.raises(fedapp.FedappError, match="Did you mean 'cycles'"):
        fedapp.simulate("wdbc", cycle=3)
