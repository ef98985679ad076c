"""The commands of docs/walkthrough.md, with fewer cycles: simulated, and at real sites."""

import json
import re
import shlex
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest

from fedapp.engines.processes import free_port
from tests.consortium import Processes
from tests.helpers import ROOT, metrics_of, weights_of
from tests.processes import dead_proxies, marked, survivors, wait_until

pytestmark = pytest.mark.slow


def commands():
    page = (ROOT / "docs" / "walkthrough.md").read_text().replace("8443", str(free_port()))
    for line in re.findall(r"^(?:fedapp|cp) .*", page, re.MULTILINE):
        yield [str(*Path().glob(word)) if "*" in word else word for word in shlex.split(line)]


def test_the_study_at_real_sites_is_the_simulated_one(cli, public_data, tmp_path):
    Path("heart").symlink_to(public_data / "heart")
    shutil.copytree(ROOT / "configs", "configs")
    with dead_proxies(), marked() as mark:
        services = Processes(tmp_path)
        for program, *words in commands():
            if program == "cp":
                shutil.copy(*words)
            elif words[0] == "coordinator":
                services.start("coordinator", *words[:-1])
            elif words[0] == "site":
                services.start(Path(words[1]).stem, *words[:-1], no_proxy="*")
            else:
                if words[0] == "train":
                    services.wait_for("coordinator", "Sites can connect")
                cli(*words, *("--cycles", 2) * (words[0] in ("simulate", "train")))
        assert cli("status", "consortium").count("online") == 4

        services.start("train", "train", "consortium", "--out", "stopped", "--cycles", 500)
        services.wait_for("train", "Note")
        for name, process in reversed(services.processes.items()):
            process.send_signal(signal.SIGTERM if name == "coordinator" else signal.SIGINT)
            assert process.wait(30) == 130
        wait_until(lambda: not survivors(mark), 10)
        assert not any("Traceback" in services.log(name) for name in services.processes)

    for name in ("heart", "each", "linear", "all-four"):
        assert weights_of(f"real/{name}") == weights_of(f"runs/{name}")
        real, simulated = metrics_of(f"real/{name}"), metrics_of(f"runs/{name}")
        for part in ("sites", "subgroups", "details", "left-out-in-turn"):
            assert real[part] == simulated[part]
        assert not real["may-know-test-rows"]
    assert Path("scored-for-zurich.csv").read_text() == Path("scored-at-zurich.csv").read_text()
    assert pd.read_csv("real/linear/coefficients.csv", index_col="term").odds_ratio["sex"] > 2
    exact = metrics_of("checks/budapest")["test"]["federated"]
    for told in (
        metrics_of("real/heart")["held-out"],
        metrics_of("checks/all")["sites"]["budapest"],
    ):
        assert told["test"]["federated"]["rows"] == exact["rows"] == 294
        assert told["test"]["federated"]["auc"] == pytest.approx(exact["auc"], abs=0.01)
    assert metrics_of("checks/all")["test"]["federated"]["rows"] == 294 + 126

    sent = list(map(json.loads, Path("long-beach.site/audit.jsonl").read_text().splitlines()))
    assert sent[0]["records"][0]["Introduction"]["summary"]["test_rows"] == 40
    unmasked = {
        kind for e in sent if not e["secure-aggregation"] for r in e["records"] for kind in r
    }
    assert unmasked <= {"Introduction", "Seal", "Verdict"}
    assert all(entry["weights"][0]["bytes"] for entry in sent if entry["call"] == "train")
