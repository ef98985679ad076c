import subprocess
from pathlib import Path

import pandas as pd
import pytest

from fedapp.federation.checkpoint import Checkpoints
from fedapp.federation.client import SiteClient
from strategies import STRATEGIES
from tests.helpers import metrics_of, weights_of


@pytest.fixture
def command(site_files):
    return ("simulate", *site_files, "--label", "outcome", "--cycles", 6, "--out")


@pytest.fixture
def interrupt(cli, monkeypatch):
    """Runs a command with a checkpoint at each cycle, up to Ctrl-C in the middle of the fourth."""

    def run(*arguments):
        visits = iter(range(10))

        def fit(*arguments, train=SiteClient.fit):
            if next(visits, None) is None:
                raise KeyboardInterrupt
            return train(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(SiteClient, "fit", fit)
            patch.setattr(Checkpoints, "is_due", lambda _: True)
            cli(*arguments, status=130)

    return run


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_resumed_run_equals_an_undisturbed_one(cli, command, interrupt, strategy):
    interrupt(*command, "a", "--strategy", strategy)
    assert not Path("a").exists()
    assert "after cycle 3" in cli(*command, "a", "--strategy", strategy, "--resume")
    cli(*command, "b", "--strategy", strategy)
    assert weights_of("a") == weights_of("b")
    assert metrics_of("a")["history"] == metrics_of("b")["history"]
    assert not Path("a.checkpoint").exists()


@pytest.mark.slow
def test_a_run_resumes_on_ray(cli, command, interrupt):
    interrupt(*command, "a")
    assert "after cycle 3" in cli(*command, "a", "--resume", "--engine", "ray", "--workers", 1)
    cli(*command, "b")
    assert weights_of("a") == weights_of("b")


def test_changed_data_or_settings_are_refused_and_the_checkpoint_stays(
    cli, command, interrupt, site_files
):
    interrupt(*command, "a")
    assert "--resume" in cli(*command, "a", status=1)
    assert "It had seed = 0" in cli(*command, "a", "--resume", "--seed", 1, status=1)
    original = site_files[1].read_bytes()
    table = pd.read_csv(site_files[1])
    table.loc[0, "age"] += 1
    table.to_csv(site_files[1], index=False)
    assert "data of linz has changed" in cli(*command, "a", "--resume", status=1)
    site_files[1].write_bytes(original)
    assert "after cycle 3" in cli(*command, "a", "--resume")


def test_a_full_disk_spares_the_last_checkpoint(cli, command, interrupt):
    Path("disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "disk"], check=False
    ).returncode:
        pytest.skip("a small disk cannot be mounted without root")
    try:
        interrupt(*command, "disk/a")
        with pytest.raises(OSError, match="No space"):
            Path("disk/filler").write_bytes(bytes(2 << 20))
        assert "No space left on device" in cli(*command, "disk/a", "--resume", status=1)
        Path("disk/filler").unlink()
        assert "after cycle 3" in cli(*command, "disk/a", "--resume")
        cli(*command, "b")
        assert weights_of("disk/a") == weights_of("b")
    finally:
        subprocess.run(["umount", "disk"], check=True)
