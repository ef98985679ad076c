"""Real runs whose parts are killed, paused or cut off at seeded random moments.

FEDAPP_TRIALS=24 runs the whole series. Each fault is tried once before any is repeated.
"""

import os
import signal
import time

import numpy as np
import pytest

from tests.consortium import deployed
from tests.helpers import metrics_of, patients, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("faults")]
RUN = ("--label", "outcome", "--cycles", 5, "--no-early-stopping", "--no-baselines", "--no-blend")


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    files = [folder / f"{name}.csv" for name in ("graz", "linz", "vienna")]
    for seed, path in enumerate(files):
        patients(150, seed).to_csv(path, index=False)
    with deployed(folder, files, *RUN[:2], "--allow-single-updates") as deployment:
        yield deployment


def pause(process, seconds):
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)


def cut_an_upload(live, site, seconds, again):
    live.relays[site].hold_an_upload()
    live.relays[site].cut()
    live.relays[site].flowing.set()


def pause_the_superlink(live, site, seconds, again):
    pause(live.superlink(), seconds)


def kill_a_site_in_an_upload(live, site, seconds, again):
    live.kill_in_mid_round(site)
    live.start_sites(site)


def kill_train(live, site, seconds, again):
    live.kill("train")
    again()


def kill_a_site(live, site, seconds, again):
    live.kill(site)
    live.start_sites(site)


def pause_a_site(live, site, seconds, again):
    pause(live.processes[site], seconds)


def stall_an_upload(live, site, seconds, again):
    live.relays[site].hold_an_upload()
    time.sleep(seconds)
    live.relays[site].flowing.set()


def cut_a_site_off(live, site, seconds, again):
    live.relays[site].flowing.clear()
    time.sleep(seconds)
    live.relays[site].cut()
    live.relays[site].flowing.set()


def kill_the_superlink(live, site, seconds, again):
    live.superlink().kill()
    assert live.processes["coordinator"].wait(30) == 1
    assert "--resume" in live.finish(status=1)
    live.start_coordinator()
    again()


def pause_the_gateway(live, site, seconds, again):
    pause(live.processes["coordinator"], seconds)


def pause_train(live, site, seconds, again):
    pause(live.processes["train"], seconds)


FAULTS = [
    cut_an_upload, pause_the_superlink, kill_train, kill_a_site_in_an_upload, kill_a_site,
    pause_a_site, stall_an_upload, cut_a_site_off, kill_the_superlink, pause_the_gateway,
    pause_train,
]  # fmt: skip


@pytest.mark.parametrize("trial", range(int(os.environ.get("FEDAPP_TRIALS", 2))))
def test_a_disturbed_run_ends_in_the_undisturbed_weights(cli, live, trial):
    rng, fault = np.random.default_rng(trial), FAULTS[trial % len(FAULTS)]
    options = (*RUN, "--strategy", ["fedavgm", "sequential"][rng.integers(2)])
    options += ("--blend",) * (trial % 3 == 1)
    site = str(rng.choice(list(live.files)))
    # Later rounds outlast the 20 s after which Flower takes a node for offline.
    seconds = rng.uniform(6, 9) if trial < len(FAULTS) else rng.uniform(10, 26)
    # The coordinator's own pause must not count against the sites, however short their limit.
    limit = 8 if fault in (pause_the_superlink, pause_the_gateway) else 600
    submitted = (f"run{trial}", *options, "--quorum", 2, "--site-timeout", limit)
    live.submit(*submitted)
    live.wait_for("train", f"Cycle {rng.integers(1, 4)},")
    time.sleep(rng.uniform(0, 0.5))

    fault(live, site, seconds, lambda: live.submit(*submitted, "--resume"))

    # `finish` gives up long before the site's limit, so a run that only waits that out fails.
    assert "Going on without" not in live.finish()
    assert metrics_of(live.folder / f"run{trial}")["missed-cycles"] == {}
    cli("simulate", *live.files.values(), *options, "--out", "undisturbed")
    assert weights_of(live.folder / f"run{trial}") == weights_of("undisturbed")


def test_a_quorum_does_without_a_site_whose_file_has_changed(live):
    original = live.files["linz"].read_bytes()
    options = (*RUN, "--cycles", 7, "--quorum", 2, "--site-timeout", 30)
    live.submit("changed", *options)
    live.wait_for("train", "Cycle 1,")
    live.kill("linz")
    patients(150, 99).to_csv(live.files["linz"], index=False)
    try:
        live.start_sites("linz")
        live.wait_for("train", "Going on without linz: it refused: Its data has changed")
        live.processes["train"].send_signal(signal.SIGINT)
        live.finish(status=130)
        refusal = live.train("changed", *options, "--quorum", 0, "--resume", status=1)
        assert "data of linz has changed" in refusal
        assert "Resuming after cycle" in live.train("changed", *options, "--resume")
        assert list(metrics_of(live.folder / "changed")["missed-cycles"]) == ["linz"]
        assert "has changed since" in live.train("changed", *options, "--resume", status=1)
    finally:
        live.kill("linz")
        live.files["linz"].write_bytes(original)
        live.start_sites("linz")
