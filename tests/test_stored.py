"""What a released fedapp stored opens in this one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec import msgpack
from safetensors.numpy import load_file

import fedapp
from fedapp.federation.site.data import read_table
from fedapp.settings import Reading
from strategies import STRATEGIES
from tests.consortium import deployed
from tests.helpers import ROOT, metrics_of

STORED = ROOT / "tests" / "stored" / "format-1"
FILES = ("graz.csv", "linz.csv", "vienna.csv")
SMALL = ("--label", "outcome", "--hidden", 4)
STOPPED = {name: (*FILES, "--strategy", name) for name in STRATEGIES} | {
    "shards": "graz.csv --clients 3 --partition shards --batch-size 100 --optimizer adam".split()  # noqa: SIM905
}


@pytest.fixture(autouse=True)
def copy(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh", "three-classes", "private"])
def test_a_run_predicts_as_it_did(cli, name):
    cli("predict", f"runs/{name}", "new.csv", "--out", "scored.csv")
    expected = pd.read_csv(f"predictions/{name}.csv")
    pd.testing.assert_frame_equal(pd.read_csv("scored.csv"), expected, atol=1e-5, rtol=0)
    stored, module = load_file(f"runs/{name}/model.safetensors"), fedapp.load(f"runs/{name}")
    assert module.to_torch().state_dict().keys() == stored.keys()


def test_a_runs_settings_repeat_it_and_its_results_are_shown(cli):
    config = Path("runs/relu/config.toml")
    config.write_text(config.read_text().replace("/srv/trial", str(Path.cwd())))
    cli("simulate", "--config", config, "--out", "again")
    assert fedapp.load("again").classes == fedapp.load("runs/relu").classes
    printed = cli("simulate", "--config", config, "--out", "runs/relu", "--resume")
    assert f"{metrics_of('runs/relu')['test']['federated']['accuracy']:.1%}" in printed


def test_a_sites_copy_of_a_model_predicts(cli):
    (folder,) = Path("sites/graz/runs").iterdir()
    assert fedapp.load(folder).predict_proba("new.csv").sum(axis=1) == pytest.approx(np.ones(12))


def assert_same_weights(out):
    ours, expected = load_file(f"{out}/model.safetensors"), load_file(f"{out}.safetensors")
    for part, weights in expected.items():
        np.testing.assert_allclose(ours[part], weights, atol=1e-5)


@pytest.mark.parametrize("name", STOPPED)
@pytest.mark.slow
def test_a_checkpoint_resumes_to_the_undisturbed_weights(cli, name):
    out = f"checkpoints/{name}"
    printed = cli("simulate", *STOPPED[name], *SMALL, "--cycles", 6, "--out", out, "--resume")
    assert "after cycle 3" in printed
    assert_same_weights(out)
    assert len(metrics_of(out)["history"]) == 6


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("files", "graz.csv linz.csv"),
        ("split-up", "graz.csv --clients 3"),
        ("private", "graz.csv linz.csv --dp-epsilon 50 --classes ill,well"),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_reads_its_files_as_it_did(cli, monkeypatch, name, arguments):
    monkeypatch.chdir("read-otherwise")
    command = ("simulate", *arguments.split(), *SMALL, "--cycles", 6, "--out", name, "--resume")
    original = Path("graz.csv").read_text()
    Path("graz.csv").write_text(original.replace("01067", "01069", 1))
    assert "has changed" in cli(*command, status=1)
    Path("graz.csv").write_text(original)
    assert "Resuming after cycle" in cli(*command)
    assert len(metrics_of(name)["history"]) == 6
    if name != "private":  # whose noise is secret
        assert_same_weights(name)


def test_a_real_site_can_be_told_to_read_its_file_as_it_did():
    """With the changelog's upgrade step."""
    told = Reading(
        label="outcome",
        numeric=("zip", "icd", "admitted"),
        categorical=("drugs", "arrived"),
        drop=("drug name",),
        together=False,
    )
    stored = msgpack.decode((STORED / "read-otherwise/files.checkpoint").read_bytes())
    graz = STORED / "read-otherwise/graz.csv"
    assert read_table(graz, told).digest == stored["introductions"][0]["fingerprint"]
    assert read_table(graz, Reading(label="outcome")).digest != read_table(graz, told).digest


@pytest.mark.slow
def test_a_study_goes_on_and_loses_nothing(cli):
    def contents():
        return {path.read_bytes() for path in Path("study").rglob("*.*")}

    before = contents() - {Path("study/study.json").read_bytes()}
    cli("study", "study.toml", "--out", "study", "--workers", 1)
    assert before <= contents()
    assert list(pd.read_csv("study/results.csv").strategy) == ["fedavgm", "sequential"]


@pytest.mark.slow
def test_a_consortium_connects_and_its_private_run_resumes_at_no_further_cost(cli, tmp_path):
    def charges():
        return [json.loads(Path(f, "ledger.json").read_text())["runs"] for f in folders]

    Path("consortium").rename("c")
    folders = [folder.rename(folder.name) for folder in list(Path("sites").iterdir())]
    before = charges()
    private = (*SMALL, "--dp-epsilon", 50, "--classes", "ill,well", "--cycles", 12)
    files = [tmp_path / name for name in FILES]
    with deployed(tmp_path, files, "--label", "outcome", "--max-epsilon", 120) as live:
        assert "Resuming after cycle" in live.train("checkpoints/deployed", *private, "--resume")
        assert "has 20 of its budget left" in live.train("another", *private, status=1)
        cli("add-site", "c", "wels")
        cli("renew", "c")
    assert charges() == before
    assert len(metrics_of("checkpoints/deployed")["history"]) == 12
