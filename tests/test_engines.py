"""Real `flwr run`, SuperLink and Ray processes."""

import os
import subprocess
import sys

import pytest
from flwr.app import Context, RecordDict

from fedapp.engines.processes import flower_environment, free_port
from fedapp.engines.serving import simulated_client
from fedapp.errors import FedappError
from fedapp.settings import Settings
from tests.helpers import ROOT, TASKS, flags, metrics_of, weights_of
from tests.processes import dead_proxies, marked, survivors, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("task", "strategy", "workers"),
    [("classification", "sequential", 1), ("regression", "fedavg", 2), ("survival", "fedavgm", 2)],
)
def test_ray_gives_the_local_weights_and_leaves_no_process(
    cli, task_files, task, strategy, workers
):
    common = ("simulate", *(path.name for path in task_files), *flags(TASKS[task]), "--cycles", 3)
    common += ("--strategy", strategy, *(() if task == "survival" else ("--dropout", 0.2)))
    common += ("--secure-aggregation",) * (task == "survival")
    cli(*common, "--out", "local")
    with marked() as mark, dead_proxies():
        cli(*common, "--out", "ray", "--engine", "ray", "--workers", workers)
        wait_until(lambda: not survivors(mark), 5)
    assert weights_of("ray") == weights_of("local")
    assert metrics_of("ray") == metrics_of("local")


def test_a_failure_on_ray_is_the_commands_failure(cli, tmp_path):
    diverging = ("--learning-rate", 1e30, "--max-gradient", 0, "--activation", "relu")
    assert "NaN" in cli("simulate", "wdbc", "--engine", "ray", *diverging, "--out", "a", status=1)
    assert not list(tmp_path.iterdir())


def test_killing_the_command_ends_flower_and_ray(tmp_path):
    command = [
        sys.executable,
        "-m",
        "fedapp",
        "simulate",
        "wdbc",
        "--engine",
        "ray",
        "--workers",
        "1",
    ]
    with marked() as mark, subprocess.Popen(command, cwd=tmp_path) as process:
        wait_until(lambda: any("raylet" in p.name() for p in survivors(mark)), 90)
        process.kill()
        process.wait()
        wait_until(lambda: not survivors(mark), 10)


def test_plain_flwr_run_from_a_second_checkout(cli, tmp_path):
    """The background SuperLink starts in a stale checkout, with Flower's own defaults."""
    stale = tmp_path / "stale"
    for package in ("fedapp", "strategies"):
        (stale / package).mkdir(parents=True)
        (stale / package / "__init__.py").write_text("raise RuntimeError('the stale checkout')")
    environment = flower_environment(tmp_path / "flwr") | {
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "0",
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        "FLWR_LOCAL_CONTROL_API_PORT": str(free_port()),
        "FLWR_LOG_LEVEL": "INFO",
        "UV_OFFLINE": "1",
    }

    def flwr_run(config, folder):
        command = ["flwr", "run", ROOT, "--stream", "--run-config", config, "--federation-config"]
        command.append("num-supernodes=3 init-args-num-cpus=2")
        env = os.environ | environment | {"FEDAPP_TEST_MARK": mark}
        return subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=180
        ).stdout

    with marked() as mark:
        assert "FAILED. Give 'a' as an absolute path" in flwr_run("out='a'", stale)
        printed = flwr_run(
            f"strategy='sequential' cycles=2 blend=false out='{tmp_path / 'b'}'", ROOT
        )
    assert "No additional application dependencies" in printed
    assert "the run succeeded" in printed
    cli("simulate", "--config", "b/config.toml", "--out", "c")
    assert weights_of("b") == weights_of("c")


def test_other_clients_than_nodes_are_refused():
    run_config = Settings(data=("wdbc",), label="diagnosis", clients=5).flat()
    context = Context(0, 0, {"num-partitions": 3, "partition-id": 0}, RecordDict(), run_config)
    with pytest.raises(FedappError, match="ask for 5 clients, but Flower runs 3"):
        simulated_client(context)


def test_nobody_is_contacted_by_default(tmp_path):
    script = """
import os, fedapp.engines.flower_app, requests
from flwr.supercore import telemetry, update_check
from ray._common.usage import usage_lib
from ray._private import services
requests.get = lambda *_, **__: os._exit(3)
usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
assert not usage_lib.usage_stats_enabled() and services.get_node_ip_address() == "127.0.0.1"
assert os.environ["RAY_ADDRESS"] == "local"
assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
assert os.environ[update_check.FLWR_DISABLE_UPDATE_CHECK] == "1"
"""
    done = subprocess.run(
        [sys.executable, "-c", script], env={"HOME": str(tmp_path)}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
