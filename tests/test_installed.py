"""The wheel in an environment of its own, which `make wheel` sets up. Each command is a process."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from fedapp.engines.processes import free_port
from tests.helpers import ROOT, patients, weights_of
from tests.processes import marked
from tests.test_files import CLEAN, FORMS

pytestmark = pytest.mark.slow
BIN = ROOT / ".venv-wheel" / "bin"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    if not (BIN / "fedapp").exists():
        pytest.skip("run `make wheel` first")
    monkeypatch.chdir(tmp_path)
    ports = ("PORT", "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT", "FLWR_LOCAL_CONTROL_API_PORT")
    own = {"PATH": f"{BIN}:{os.defpath}", "FLWR_HOME": str(tmp_path / "flwr"), "MAKEFLAGS": ""}
    own |= {name: str(free_port()) for name in ports} | {"FEDAPP_RUNS": str(tmp_path / "runs")}

    def run(command):
        done = subprocess.run(
            command, shell=True, env=os.environ | own, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    with marked():
        yield run


def test_the_readmes_commands(shell, public_data):
    for name in ("fedapp", "strategies", "configs", "deploy"):
        shutil.copytree(ROOT / name, name)
    for name in ("Makefile", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, name)
    patients(300).to_csv("vienna.csv", index=False)
    patients(200, 1).to_excel("graz.xlsx", index=False)
    patients(20, 2).to_csv("new.csv", index=False)
    lines = re.findall(r"^(?:fedapp|flwr|make demo).*", Path("README.md").read_text(), re.MULTILINE)
    assert len(lines) >= 6
    config = Path("configs/sequential.toml")
    config.write_text(config.read_text().replace("cycles = 20", "cycles = 2"))

    for line in lines:
        line = line.replace("fedapp simulate", "fedapp simulate --cycles 2")
        printed = shell(line.replace("make ", f"make --old-file=install BIN={BIN} SANDBOX= ", 1))
        assert "report.html" in printed or "20 predictions" in printed, printed


@pytest.mark.parametrize("name", ["quoted.csv", "book.xlsx", "typed.parquet"])
def test_each_format_trains_and_is_scored(cli, shell, name):
    FORMS[name](Path(name))
    CLEAN.to_csv("clean.csv", index=False)
    options = ("--label", "outcome", "--cycles", "1", "--no-baselines")
    shell(f"fedapp simulate {name} {' '.join(options)} --out a")
    shell(f"fedapp predict a {name} --out scored.csv")
    cli("simulate", "clean.csv", *options, "--out", "b")
    assert weights_of("a") == weights_of("b")
    assert len(pd.read_csv("scored.csv")) == len(CLEAN)


@pytest.mark.parametrize("name", {Path(name).suffix: name for name in FORMS}.values())
def test_each_ending_is_read(shell, name):
    FORMS[name](Path(name))
    printed = shell(f"fedapp inspect {name} --label outcome")
    assert "144 training" in printed
    assert (printed.count(" number  "), printed.count(" category  ")) == (5, 2)


def test_export_names_its_extra(shell):
    assert "needs the onnx extra" in shell("! fedapp export a --out a.onnx 2>&1")
