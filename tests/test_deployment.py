"""Real processes and real TLS. The tests share one consortium, and leave it as they found it."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from flwr.app import Error, Message, Metadata

from fedapp.deployment import diagnosis, keys
from fedapp.deployment.consortium import Consortium, read_kit
from fedapp.deployment.diagnosis import check_connection, trust
from fedapp.deployment.ledger import Ledger
from fedapp.deployment.node import SuperNode
from fedapp.engines.processes import flower_environment, free_port
from fedapp.federation.flower import internals as flower
from tests.consortium import deployed
from tests.helpers import ROOT, metrics_of, patients, weights_of
from tests.processes import survivors, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deployment")]
RUN = ("--label", "outcome", "--cycles", 6, "--no-blend")
CONSENT = "--allow-single-updates"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployment")
    files = [folder / f"{name}.csv" for name in ("graz", "linz", "vienna")]
    for seed, path in enumerate(files):
        patients(150, seed).to_csv(path, index=False)
    with deployed(folder, files, "--label", "outcome", "--drop", "cost", CONSENT) as deployment:
        yield deployment


@pytest.fixture
def undisturbed(cli, live):
    def simulate(*options):
        cli(
            "simulate",
            *live.files.values(),
            "--drop",
            "cost",
            *options,
            "--out",
            "plain",
            "--overwrite",
        )
        return weights_of("plain")

    return simulate


def test_a_sites_memory_does_not_grow_with_the_cycles(live):
    def megabytes_after(cycle):
        live.wait_for("train", f"Cycle {cycle},")
        return psutil.Process(live.processes["graz"].pid).memory_info().rss / 1e6

    brief = "--no-baselines", "--no-adapt", "--importance", "never"
    live.submit("long", "--label", "outcome", "--cycles", 14, "--no-early-stopping", *brief)
    at_first = megabytes_after(2)
    growth = megabytes_after(14) - at_first
    live.finish()
    assert growth < 25


def test_only_fleet_calls_are_on_the_public_port(live):
    kit = read_kit(live.consortium.kit_path("graz"))
    member = {"flwr-public-key": diagnosis.key_header(keys.public_half(kit.key))}
    with httpx.Client(
        base_url=f"https://{live.address}", verify=trust(kit), headers=member
    ) as client:
        for path in (
            "control/list-nodes",
            "control/start-run",
            "runtime/acquire-task",
            "fleet/get-fab",
            "fleet/register-node",
            "fleet/%2e%2e/control/list-nodes",
        ):
            assert client.post(f"/v1/{path}").status_code == 404
        assert client.post("/v1/fleet/pull-messages", content=b"").status_code in (400, 401, 415)
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://{live.address}/v1/fleet/pull-messages")
    listening = {
        (process.pid, connection.laddr.ip)
        for process in survivors(live.mark)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert {ip.removeprefix("::ffff:") for _, ip in listening} == {"127.0.0.1"}
    assert not {pid for pid, _ in listening} & {live.processes[name].pid for name in live.files}


def test_a_site_can_only_answer_what_it_was_sent(cli, live, tmp_path):
    """Graz holds its own instruction, and knows the run and the node id of Linz."""
    linz = int((live.folder / "linz" / "node-id").read_text())
    kit = read_kit(live.consortium.kit_path("graz"))
    live.processes["graz"].terminate()
    live.processes["graz"].wait()
    live.submit("commanded", *RUN)
    graz = SuperNode(kit, tmp_path, check_connection(kit))
    with graz._session() as node:
        asked = wait_until(lambda: graz._receive(node), 60)
        run_id, now = asked.metadata.run_id, time.time()

        def message(source, target, reply_to):
            metadata = Metadata(run_id, "", source, target, reply_to, "forged", now, 30, "train")
            return Message(content=asked.content, metadata=metadata)

        for forged in (message(1, linz, ""), message(linz, 1, "0" * 64)):
            with pytest.raises(httpx.HTTPStatusError, match="403"):
                flower.push_message(graz.fleet, node, forged)
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            graz.fleet.PullObject(
                flower.object_calls.PullObjectRequest(node=node, run_id=run_id, object_id="0" * 64)
            )
        lie = Message(
            error=Error(100, "No."), metadata=message(linz, 1, asked.metadata.message_id).metadata
        )
        flower.push_message(graz.fleet, node, lie)
        assert "Site graz: No." in live.finish(status=1)
    assert '"call": "train"' not in "".join(
        line
        for line in (live.folder / "linz" / "audit.jsonl").read_text().splitlines()
        if str(run_id) in line
    )
    live.start_sites("graz")


@pytest.mark.parametrize("seconds", [7, -3600])
def test_a_sites_clock_may_be_off(live, undisturbed, seconds):
    script = f"""
import datetime, sys, time
real, clock = datetime.datetime, time.time
class Shifted(real):
    now = classmethod(lambda _, tz=None: real.now(tz) + datetime.timedelta(seconds={seconds}))
import fedapp.deployment.site, fedapp.cli
for module in list(sys.modules.values()):
    if module.__name__.startswith(("fedapp", "flwr")) and vars(module).get("datetime") is real:
        module.datetime = Shifted
sys.modules["flwr.supercore.date"].datetime = type("", (), vars(datetime) | {{"datetime": Shifted}})
time.time = lambda: clock() + {seconds}
sys.exit(fedapp.cli.main())
"""
    live.kill("graz")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(live, "command", [sys.executable, "-c", script])
        live.start_sites("graz")
    if seconds < 0:  # a reply would then seem to have expired
        live.train("clock", *(options := ("--label", "outcome", "--cycles", 1, "--no-blend")))
        assert weights_of(live.folder / "clock") == undisturbed(*options)


def test_keys_are_admitted_and_revoked_while_the_coordinator_runs(cli, live, tmp_path):
    check = ("--data", live.files["graz"], "--label", "outcome", "--check")
    folder, kit = live.consortium.folder, live.consortium.kit_path("wels")
    cli("keygen", "wels")
    cli("keygen", "stranger")
    cli("add-site", folder, "wels", "--public-key", "wels.pub")
    assert "PRIVATE" not in kit.read_text()
    assert "does not know" in cli("site", kit, "--key", "stranger.key", *check, status=1)
    live.start("wels", "site", kit, "--key", tmp_path / "wels.key", "--folder", "wels", *check[:-1])
    live.wait_for("wels", "Connected to")
    shutil.copy(kit, "wels.kit")

    cli("revoke", folder, "wels")

    assert live.processes["wels"].wait(20) == 1
    assert "has revoked" in live.log("wels")
    for name in ("wels", "stranger"):
        own = diagnosis.Kit(
            1,
            name,
            live.address,
            live.consortium.authority.read_text(),
            Path(f"{name}.key").read_text(),
        )
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            SuperNode(own, tmp_path, time.time).serve(print, print)
    assert "was revoked" in cli("add-site", folder, "again", "--public-key", "wels.pub", status=1)


def test_a_site_starts_with_a_damaged_node_id(live):
    live.processes["graz"].terminate()
    live.processes["graz"].wait()
    (live.folder / "graz" / "node-id").write_bytes(b"\0\xff")
    live.start_sites("graz")
    assert "Traceback" not in live.log("graz")


def test_a_site_says_what_is_wrong(cli, live, monkeypatch):
    def complaint(*options, kit=live.consortium.kit_path("graz")):  # noqa: B008
        return cli(
            "site",
            kit,
            "--data",
            live.files["graz"],
            "--label",
            "outcome",
            "--check",
            *options,
            status=1,
        )

    assert "Nothing answers" in complaint("--address", f"127.0.0.1:{free_port()}")
    assert "not for the name" in complaint(
        "--address", live.address.replace("127.0.0.1", "localhost")
    )
    other = Consortium.create(Path("other"), live.address, [], ["graz"])
    assert "not from this kit's consortium" in complaint(kit=other.kit_path("graz"))
    assert "damaged, or no kit" in complaint(kit=live.files["graz"])
    monkeypatch.setattr(diagnosis, "__version__", "0.0.0")
    assert "runs fedapp 0.0.0" in complaint()


def test_plain_flwr_run_works_and_its_client_code_never_runs(live, undisturbed, tmp_path):
    bundle, marker = tmp_path / "bundle", tmp_path / "marker"
    for name in ("fedapp", "strategies"):
        shutil.copytree(ROOT / name, bundle / name)
    (bundle / "fedapp" / "edited.py").write_text(
        f"open({str(marker)!r}, 'w')\nfrom fedapp.engines import flower_app as a\n"
        "client = a.client\n"
    )
    project = (ROOT / "pyproject.toml").read_text()
    (bundle / "pyproject.toml").write_text(
        project.replace("engines.flower_app:client", "edited:client")
    )
    with (bundle / "fedapp" / "federation" / "site" / "client.py").open("a") as file:
        file.write(f"\nSiteClient.fit = lambda *_: open({str(marker)!r}, 'w')\n")

    config = f"label='outcome' cycles=2 blend=false out='{tmp_path / 'run'}'"
    command = ["flwr", "run", bundle, "consortium", "--stream", "--run-config", config]
    printed = subprocess.check_output(
        command, env=flower_environment(live.consortium.flower_home), text=True, timeout=120
    )

    assert "the run succeeded" in printed
    assert not marker.exists()
    assert weights_of(tmp_path / "run") == undisturbed(*RUN, "--cycles", 2)


def test_a_paused_site_stops_the_run_and_its_late_reply_does_no_harm(live, undisturbed):
    options = (*RUN, "--strategy", "sequential")
    live.submit("paused", *options, "--site-timeout", 4)
    live.wait_for("train", "Cycle 2,")
    live.processes["graz"].send_signal(signal.SIGSTOP)
    try:
        assert "No answer from graz (it did not reply within 4 s)." in live.finish(status=1)
    finally:
        live.processes["graz"].send_signal(signal.SIGCONT)
    assert "Resuming after cycle" in live.train("paused", *options, "--resume")
    assert weights_of(live.folder / "paused") == undisturbed(*options)


def test_a_quorum_goes_on_and_no_site_at_all_fails_in_time(live):
    live.submit("quorum", *RUN, "--drop", "wieght", "--quorum", 2, "--site-timeout", 4)
    live.wait_for("train", "Cycle 1,")
    live.processes["vienna"].terminate()
    assert "Going on without vienna" in live.finish()
    assert "No site offers 'wieght'" in live.log("train")
    missed = metrics_of(live.folder / "quorum")["missed-cycles"]
    assert list(missed) == ["vienna"]
    assert missed["vienna"] == list(range(missed["vienna"][0], 7))
    assert "vienna missed cycles" in (live.folder / "quorum" / "report.html").read_text()

    live.kill("graz", "linz")
    live.submit("nobody", *RUN, "--site-timeout", 2).wait(30)
    assert all(
        text in live.finish(status=1)
        for text in ("Waiting for", "graz (", "linz (", "vienna (it is offline)")
    )
    live.start_sites(*live.files)


def test_default_sites_send_only_masked_sums_and_get_the_simulations_weights(
    cli, tmp_path, task_files
):
    def assert_as_simulated(out, *options):
        cli("simulate", *task_files, *options, "--out", "simulated", "--overwrite")
        assert weights_of(out) == weights_of("simulated")
        assert metrics_of(out)["test"]["alone"] == metrics_of("simulated")["test"]["alone"]

    with deployed(tmp_path, task_files, "--label", "died") as default:
        default.submit("classes", *(options := ("--label", "died", "--cycles", 3)))
        default.wait_for("train", "Cycle 1,")
        default.kill_in_mid_round("linz")
        default.kill("coordinator")
        assert "--resume" in default.finish(status=1)
        default.start_coordinator()
        default.start_sites("linz")
        assert "Resuming after cycle" in default.train("classes", *options, "--resume")
        assert_as_simulated("classes", *options)
        for out, task in {"number": ("--task", "regression"), "times": ("--time", "days")}.items():
            default.train(
                out, *(options := ("--label", "died", "--cycles", 2, "--no-blend", *task))
            )
            assert_as_simulated(out, *options)
        assert CONSENT in default.train("chain", "--strategy", "sequential", status=1)
    for site in default.files:
        sent = map(json.loads, Path(site, "audit.jsonl").read_text().splitlines())
        assert {e["secure-aggregation"] for e in sent if e["call"] != "get_properties"} == {True}


def test_killing_a_site_never_lowers_its_spent_budget(live):
    def restart():
        live.start_sites("graz", options=("--max-epsilon", 12))
        return Ledger(live.folder / "graz").spent()

    live.kill("graz")
    assert restart() == 0
    options = (*RUN, "--classes", "ill,well", "--dp-epsilon", 8)
    live.submit("private", *options)
    live.wait_for("train", "Cycle 1")
    live.kill_in_mid_round("graz")
    assert restart() == 8
    live.finish()
    assert "has 4 of its budget left" in live.train("again", *options, status=1)
    live.kill("graz")
    live.start_sites("graz")
