import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from fedapp.engines.private_ray import private_environment
from fedapp.engines.processes import flower_environment, free_port, kept
from fedapp.errors import FedappError
from fedapp.studies.grid import read_study
from fedapp.tables import datasets
from tests.helpers import ROOT, metrics_of
from tests.processes import marked, survivors, wait_until

STUDY = """
cycles = 4
[grid]
strategy = ["fedavgm", "sequential"]
learning-rate = [0.2, 0.0001]
seed = [0, 1]
"""


def test_the_papers_study_has_every_cell():
    trials = read_study(ROOT / "configs" / "paper.toml", {})
    assert len(trials) == 8 * 7 * 2 * 2 * 5
    rates = {trial.settings.data[0]: trial.settings.learning_rate for trial in trials}
    assert rates.pop("adult") == 1e-4
    assert set(rates.values()) == {1e-3}
    assert len(read_study(ROOT / "configs" / "paper.toml", {"data": "adult", "seed": 0})) == 28


@pytest.mark.parametrize("name", ["quick", "compare", "skewed", "privacy", "paper-search"])
def test_shipped_studies_are_valid(name):
    assert len(read_study(ROOT / "configs" / f"{name}.toml", {})) > 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\nseed = 3", "needs a list"),
        ("[grid]\nsede = [3]", "Did you mean 'seed'"),
        ("[grid]\nstrategy = ['fedavg', 'x']", "no strategy 'x'"),
        ("[when]\ndata = 1", "when.SETTING.VALUE"),
        ("[grid", "not valid TOML"),
    ],
)
def test_a_faulty_study_stops_before_any_run(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(FedappError, match=message):
        read_study(tmp_path / "study.toml", {})


@pytest.mark.slow
def test_a_study_ranks_choices_and_survives_failed_and_absent_ones(cli, site_files, monkeypatch):
    closed = f"http://127.0.0.1:{free_port()}/"
    monkeypatch.setitem(datasets.ORIGINS, "purchase", closed)
    monkeypatch.setenv("FEDAPP_DATA", str(Path("cache").absolute()))
    Path("study.toml").write_text(STUDY + 'data = ["wdbc", "purchase-2"]\nclients = [3, 900]')

    errors = cli("study", "study.toml", "--out", "s", status=1)

    assert "Skipping purchase-2" in errors
    assert "8 of 16 runs failed" in errors
    table = pd.read_csv("s/results.csv")
    assert table[table.clients == 900].error.str.contains("more clients").all()
    cli(
        "simulate",
        "wdbc",
        "--clients",
        3,
        "--cycles",
        4,
        "--strategy",
        "sequential",
        "--learning-rate",
        0.2,
        "--seed",
        1,
        "--out",
        "a",
    )
    row = table.query(
        "clients == 3 and strategy == 'sequential' and `learning-rate` == 0.2 and seed == 1"
    )
    for way, column in (("federated", "loss"), ("pooled", "pooled-loss"), ("alone", "alone-loss")):
        assert row[column].item() == pytest.approx(metrics_of("a")["test"][way]["loss"], rel=1e-12)
    ranked = cli("study", "study.toml", "--out", "s", "--clients", 3, "--data", "wdbc")
    assert "8 of 8 runs are done already" in ranked
    assert [line.split()[1] for line in ranked.splitlines() if "±" in line] == [
        "0.2",
        "0.2",
        "0.0001",
        "0.0001",
    ]
    assert Path("s/report.html").read_text().count("<svg") == 8


@pytest.mark.slow
def test_a_study_repeats_damaged_results_and_those_of_another_fedapp(cli, monkeypatch):
    Path("study.toml").write_text("data = 'wdbc'\ncycles = 2\nblend = false\n[grid]\nseed = [0, 1]")
    cli(*(command := ("study", "study.toml", "--out", "s", "--workers", 1)))
    before = Path("s/results.csv").read_text()
    next(Path("s/runs").iterdir()).write_text("{")
    assert "1 of 2 runs are done already" in cli(*command)
    assert Path("s/results.csv").read_text() == before
    monkeypatch.setattr("fedapp.studies.study._code_digest", lambda: "other defaults")
    assert "done already" not in cli(*command)
    assert Path("s/earlier/1/results.csv").read_text() == before


@pytest.mark.slow
def test_a_killed_study_resumes_on_a_two_node_cluster(cli, site_files, tmp_path):
    Path("study.toml").write_text(
        STUDY.replace("cycles = 4", "cycles = 100\nearly-stopping = false\nbaselines = false")
    )
    arguments = [
        "study",
        "study.toml",
        "--data",
        "graz.csv,linz.csv",
        "--label",
        "outcome",
        "--out",
    ]
    with marked() as mark:
        with subprocess.Popen(
            [sys.executable, "-m", "fedapp", *arguments, "s", "--workers", "1"]
        ) as process:
            wait_until(lambda: list(Path("s/runs").glob("*.json")), 90)
            process.kill()
        wait_until(lambda: not survivors(mark), 30)
    before = {path: path.stat().st_mtime_ns for path in Path("s/runs").glob("*.json")}
    assert len(before) < 8

    # Ray takes 127.0.0.1 to mean the outer address once it allows several nodes.
    address = f"127.0.0.2:{free_port()}"
    environment = flower_environment(tmp_path) | private_environment() | {"PYTHONUNBUFFERED": "1"}
    del environment["RAY_ADDRESS"]
    environment["RAY_TMPDIR"] = tempfile.mkdtemp()  # where `ray start` leaves the cluster's address
    several = environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    start = [
        "ray",
        "start",
        "--block",
        "--num-cpus=1",
        "--min-worker-port=0",
        "--max-worker-port=0",
    ]
    head = [*start, "--head", "--port", address.split(":")[1], "--include-dashboard=false"]
    logs = [tmp_path / "head.log", tmp_path / "second.log"]
    with kept([*head, "--node-ip-address=127.0.0.2"], several, logs[0]):
        wait_until(lambda: "Ray runtime started" in logs[0].read_text(), 60)
        with kept([*start, "--address", address, "--node-ip-address=127.0.0.3"], several, logs[1]):
            wait_until(lambda: "Ray runtime started" in logs[1].read_text(), 60)
            for folder in ("s", "whole"):
                command = [sys.executable, "-m", "fedapp", *arguments, folder, "--address", address]
                subprocess.run(command, env=environment, check=True, timeout=120)

    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert Path("s/results.csv").read_text() == Path("whole/results.csv").read_text()
