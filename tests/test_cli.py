import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fedapp.reports.console import TimeLeft
from fedapp.runs.progress import Progress
from tests.helpers import ROOT, metrics_of, patients, weights_of

QUICK = ("--label", "outcome", "--cycles", 5, "--no-blend")


@pytest.mark.slow
def test_a_run_folder_repeats_its_run(cli, site_files):
    printed = cli(
        "simulate", *site_files, *QUICK, "--strategy", "sequential", "--seed", 3, "--out", "a"
    )
    assert all(way in printed for way in ("federated", "pooled", "each site alone"))
    files = {"model.safetensors", "schema.json", "config.toml", "metrics.json", "report.html"}
    assert {path.name for path in Path("a").iterdir()} == files
    cli("simulate", "--config", "a/config.toml", "--out", "b")
    cli("simulate", "--config", "a/config.toml", "--out", "c", "--seed", 4)
    assert weights_of("a") == weights_of("b") != weights_of("c")
    assert metrics_of("a") == metrics_of("b")


def test_a_run_is_replaced_only_when_asked_and_nothing_else_ever(cli, site_files):
    cli("simulate", *site_files, *QUICK, "--out", "a")
    before = weights_of("a")
    assert "--overwrite" in cli("simulate", *site_files, *QUICK, "--out", "a", status=1)
    cli(
        "simulate",
        *site_files,
        *QUICK,
        "--out",
        "a",
        "--overwrite",
        "--learning-rate",
        1e30,
        "--max-gradient",
        0,
        "--activation",
        "relu",
        status=1,
    )
    assert weights_of("a") == before
    cli("simulate", *site_files, *QUICK, "--out", "a", "--overwrite", "--seed", 1)
    assert weights_of("a") != before
    assert "no part of a run" in cli(
        "simulate", *site_files, *QUICK, "--out", ".", "--overwrite", status=1
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere.csv --label outcome", "no file nowhere.csv"),
        ("adlt", "Did you mean 'adult'"),
        ("all.csv", "--label"),
        ("all.csv --label outcom", "Did you mean 'outcome'"),
        ("all.csv --label same", "only one class"),
        ("all.csv --label admitted", "like an identifier"),
        ("all.csv --label cost --output sigmoid", "--output has no meaning"),
        ("all.csv --label outcome --clients 128", "more clients (128) than rows"),
        ("all.csv --label outcome --cylces 3", "Did you mean '--cycles'"),
        ("all.csv --label outcome --config typo.toml", "Did you mean 'batch-size'"),
        ("all.csv --label outcome --config none.toml", "none.toml: No such file"),
        ("all.csv --label outcome --strategy sequental", "Did you mean 'sequential'"),
        ("all.csv --label outcome --partition shard", "Did you mean 'shards'"),
        ("all.csv --label outcome --cycles many", "'cycles' cannot be 'many'"),
        ("all.csv --label outcome --classes ill,wel", "Did you mean 'well'"),
        ("all.csv --label outcome --dropout 1", "'dropout' cannot be"),
        ("all.csv --label outcome --drop wieght", "Did you mean 'weight'"),
        ("all.csv --label outcome --site-column smoker --clients 3", "has 2 sites"),
        ("all.csv --label outcome --test-size 500", "leaves none"),
        ("all.csv --label ward --output sigmoid", "needs two classes"),
        ("all.csv --label outcome --learning-rate 1e30 --max-gradient 0 --activation relu", "NaN"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(cli, arguments, message):
    patients(120).assign(same="x").to_csv("all.csv", index=False)
    Path("typo.toml").write_text("batchsize = 3")
    errors = cli("simulate", *arguments.split(), "--out", "runs/a", status=1)
    assert message in errors.splitlines()[-1]
    assert errors.count("fedapp: ") == 1
    assert not list(Path().glob("runs/*"))


@pytest.mark.slow
def test_predict_scores_each_row_in_order(cli, site_files):
    cli("simulate", *site_files, "--label", "outcome", "--cycles", 20, "--out", "a")
    new = patients(300, seed=9)
    new.drop(columns="outcome").to_csv("new.csv", index=False)
    cli("predict", "a", "new.csv", "--out", "scored.csv")

    scored = pd.read_csv("scored.csv")
    assert list(scored) == ["prediction", "probability_ill", "probability_well"]
    assert (scored.prediction == new.outcome).mean() > 0.8
    np.testing.assert_allclose(scored.probability_ill + scored.probability_well, 1, atol=1e-6)
    assert ((scored.probability_ill > 0.5) == (scored.prediction == "ill")).all()
    assert "--overwrite" in cli("predict", "a", "new.csv", "--out", "scored.csv", status=1)
    assert "the input" in cli(
        "predict", "a", "new.csv", "--out", "new.csv", "--overwrite", status=1
    )
    assert "not a run folder" in cli("predict", "b", "new.csv", "--out", "other.csv", status=1)


def test_run_sim_is_simulate_and_help_needs_no_heavy_import():
    command = [sys.executable, "-X", "importtime", ROOT / "run_sim.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: fedapp simulate" in done.stdout
    assert not any(name in done.stderr for name in ("torch", "pandas", "flwr", "numpy"))


def test_the_time_left_counts_the_baselines_in():
    column = TimeLeft()
    for cycle, now in ((1, 100), (11, 130)):
        column.note(Progress("", cycle, 41, baselines=2), now)
    assert str(column.render(SimpleNamespace(get_time=lambda: 136))) == "about 5:30 left"
