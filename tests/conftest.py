import os
import random
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from fedapp.cli import main
from tests.helpers import ROOT, patients, with_outcomes

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("FEDAPP_DATA") or ROOT.parent / "shared" / "data").absolute()
    if not (folder / "adult").is_dir():
        pytest.skip("the public tables are absent: point FEDAPP_DATA at them")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDAPP_DATA", str(folder))
        yield folder


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        code = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out + printed.err

    return run


@pytest.fixture
def site_files(tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in ("graz", "linz", "vienna")]
    for seed, path in enumerate(paths):
        patients(150 + 50 * seed, seed).to_csv(path, index=False)
    return paths


@pytest.fixture
def seeded_noise(monkeypatch):
    """So that a test of what a private run learns does not fail by chance."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)


@pytest.fixture
def small_disk(tmp_path):
    """An empty mount point with room for a megabyte."""
    (disk := tmp_path / "disk").mkdir()
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]):
        pytest.skip("a small disk cannot be mounted without root")
    yield disk
    subprocess.run(["umount", disk], check=True)


@pytest.fixture
def task_files(tmp_path):
    """The same sites, with an outcome for each task."""
    paths = [tmp_path / f"{name}.csv" for name in ("graz", "linz", "vienna")]
    for seed, path in enumerate(paths):
        with_outcomes(patients(150 + 50 * seed, seed), seed).to_csv(path, index=False)
    return paths
