import re
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedapp.federation.site.work import Work
from fedapp.runs.checkpoint import Checkpoints
from strategies import STRATEGIES
from tests.helpers import damaged, fill, metrics_of, weights_of

pytestmark = pytest.mark.slow


@pytest.fixture
def command(site_files):
    return ("simulate", *site_files, "--label", "outcome", "--cycles", 6, "--no-blend", "--out")


@pytest.fixture
def interrupt(cli, monkeypatch):
    """Runs a command with a checkpoint at each cycle, up to Ctrl-C in the middle of the fourth."""

    def run(*arguments):
        def job(work, network, weights, cycle, stepping, make=Work.job):
            if cycle == 4 and work.name == "linz":
                raise KeyboardInterrupt
            return make(work, network, weights, cycle, stepping)

        with monkeypatch.context() as patch:
            patch.setattr(Work, "job", job)
            patch.setattr(Checkpoints, "is_due", lambda _: True)
            cli(*arguments, "--workers", 1, status=130)

    return run


@pytest.mark.parametrize(
    "options",
    [
        *(f"--strategy {name} --no-baselines" for name in STRATEGIES),
        "--blend --no-baselines",
        "--blend --strategy sequential",
    ],
)
def test_a_resumed_run_equals_an_undisturbed_one(cli, command, interrupt, options):
    interrupt(*command, "a", *options.split())
    assert not Path("a").exists()
    assert "after cycle 3" in cli(*command, "a", *options.split(), "--resume")
    cli(*command, "b", *options.split())
    assert weights_of("a") == weights_of("b")
    assert metrics_of("a")["history"] == metrics_of("b")["history"]
    assert not Path("a.checkpoint").exists()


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


def test_a_full_disk_spares_the_last_checkpoint(cli, command, interrupt, small_disk):
    interrupt(*command, "disk/a")
    fill(small_disk)
    assert "No space left on device" in cli(*command, "disk/a", "--resume", status=1)
    Path("disk/filler").unlink()
    assert "after cycle 3" in cli(*command, "disk/a", "--resume")
    cli(*command, "b")
    assert weights_of("disk/a") == weights_of("b")


def test_a_mount_point_can_be_the_folder(cli, command, small_disk):
    (small_disk / "lost+found").mkdir()
    cli(*command, "disk")
    cli(*command, "disk", "--overwrite", "--seed", 1)
    cli(*command, "b", "--seed", 1)
    assert weights_of("disk") == weights_of("b")
    for path in small_disk.glob("*.*"):
        path.unlink()
    cli("init", "disk", "--address", "localhost:1", "--site", "graz")
    assert Path("disk/kits/graz.kit").exists()


def test_a_finished_run_is_complete_only_for_its_own_data(cli, command, site_files):
    cli(*command, "a")
    assert "complete already" in cli(*command, "a", "--resume")
    assert "with seed = 0" in cli(*command, "a", "--resume", "--seed", 1, status=1)
    pd.read_csv(site_files[1])[1:].to_csv(site_files[1], index=False)
    assert "data of linz has changed since" in cli(*command, "a", "--resume", status=1)


@given(st.data())
def test_a_damaged_checkpoint_is_refused(cli, command, interrupt, data):
    if not (whole := Path("whole")).exists():
        interrupt(*command, "a")
        Path("a.checkpoint").rename(whole)
    Path("a.checkpoint").write_bytes(data.draw(damaged(whole.read_bytes())))
    assert re.search("damaged|A newer", cli(*command, "a", "--resume", status=1))
