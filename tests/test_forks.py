"""The local engine's further processes: the same results, and none is left behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil
import pytest

from fedapp.engines.forks import Fork, can_fork
from fedapp.engines.local import run_locally
from fedapp.engines.simulated import load_tables
from fedapp.errors import FedappError
from fedapp.runs.metrics import metrics
from tests.helpers import QUICK, run, settings_of, weights_of
from tests.processes import wait_until

pytestmark = pytest.mark.skipif(not can_fork(), reason="only threads are used here")


def watched(**values):
    """The run, and the most forks that it had."""
    settings = settings_of(**QUICK | values)
    forks = []
    finished = run_locally(
        load_tables(settings),
        settings,
        lambda _: forks.append(len(multiprocessing.active_children())),
    )
    assert not multiprocessing.active_children()
    return finished, max(forks)


@pytest.mark.parametrize(
    "options",
    [
        {"blend": True, "baselines": True, "threshold": "sensitivity=0.9"},
        {"strategy": "fedavg", "fraction": 0.4},
        {"strategy": "scaffold", "fraction": 0.7},
        {"strategy": "sequential", "baselines": True},
        {"secure_aggregation": True},
        {"hold_out_each": True},
        {"hidden": "none"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_no_result_depends_on_the_processes(site_files, options):
    values = {"data": ",".join(map(str, site_files)), "label": "outcome", "cycles": 3} | options
    alone, forks = watched(**values, workers=1)
    assert not forks
    for workers in (2, 5):
        finished, forks = watched(**values, workers=workers)
        assert forks == min(workers, len(site_files)) - 1
        assert finished.weights.tobytes() == alone.weights.tobytes()
        assert metrics(finished) == metrics(alone)


def forks_of_a_run():
    return watched(data="wdbc", cycles=2, workers=2)[1]


@pytest.mark.slow
def test_a_callers_own_threads_and_pools_get_no_forks():
    with multiprocessing.get_context("fork").Pool(1) as processes:
        assert processes.apply(forks_of_a_run) == 0
    with ThreadPoolExecutor() as threads:
        assert threads.submit(forks_of_a_run).result() == 0


def test_an_error_in_a_fork_is_raised_here_with_its_traceback():
    with closing(Fork(partial(map, int))) as fork:
        fork.start(["6", "seven"])
        with pytest.raises(ValueError, match=r"(?s)seven.*Traceback"):
            list(fork.results())
        fork.start(["6", "7"])
        assert list(fork.results()) == [6, 7]


@pytest.mark.parametrize("strategy", ["fedavg", "fedmedian"])
def test_large_replies_are_passed_on_a_few_at_a_time(monkeypatch, strategy):
    values = {"data": "wdbc", "clients": 7, "cycles": 2, "strategy": strategy}
    monkeypatch.setattr("fedapp.engines.crew.BUNDLE_BYTES", 150)
    assert metrics(run(**values, workers=2)) == metrics(run(**values, workers=1))


def test_a_failed_run_leaves_no_fork():
    with pytest.raises(FedappError, match="NaN"):
        run(data="wdbc", workers=2, learning_rate=1e30, max_gradient=0, activation="relu")
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_forks_work_after_other_libraries_have_started_their_threads():
    script = """
import fedapp, numpy as np, torch
from sklearn.ensemble import HistGradientBoostingClassifier
X = np.random.default_rng(0).normal(size=(2000, 200))
y = X[:, 0] > 0
HistGradientBoostingClassifier(max_iter=3).fit(X, y), X.T @ X
torch.tensor(X, requires_grad=True).cov().sum().backward()
model = fedapp.FederatedClassifier(cycles=10, settings={"workers": 2})
assert all(model.fit(X, y).score(X, y) > 0.9 for _ in range(2))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whom", "said"),
    [("fork", "A worker process was killed"), ("command", ""), ("both", "Interrupted.")],
)
def test_after_a_kill_nothing_is_left_and_the_run_resumes(cli, tmp_path, whom, said):
    arguments = ["simulate", "wdbc", "--no-blend", "--no-early-stopping", "--no-baselines"]
    arguments += ["--cycles", "400", "--workers", "2", "--out"]
    command = [sys.executable, "-m", "fedapp", *arguments, "a"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        wait_until(lambda: (tmp_path / "a.checkpoint").exists() and process.children(), 60)
        (fork,) = process.children()
        if whom == "both":  # as Ctrl-C does
            os.killpg(process.pid, signal.SIGINT)
        else:
            (fork if whom == "fork" else process).kill()
        _, printed = process.communicate(timeout=20)  # which waits for the fork's end too
    assert process.returncode
    assert said in printed
    assert "Traceback" not in printed
    cli(*arguments, "a", "--resume")
    cli(*arguments, "b")
    assert weights_of("a") == weights_of("b")
