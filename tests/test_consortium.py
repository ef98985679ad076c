"""The consortium's files, and what a site and the server accept from each other."""

import json
import os
import socketserver
import ssl
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Message, Metadata
from flwr.common import GetPropertiesIns

from fedapp import __version__, files
from fedapp.arrays import pack, unpack
from fedapp.deployment.consortium import Consortium, read_kit
from fedapp.deployment.diagnosis import check_connection
from fedapp.deployment.guarded import GuardedClient
from fedapp.deployment.site import open_data
from fedapp.engines import crew
from fedapp.errors import FedappError
from fedapp.federation.flower.internals import GET_PROPERTIES, records
from fedapp.federation.protocol import GREETING, RECORD, Greeting, Reply, Share, Visited
from fedapp.settings import Holdout, Privacy, SiteSettings
from tests.guarded import Guarded
from tests.helpers import fill, run


def test_private_files_are_for_their_owner_only(cli):
    cli("init", "c", "--address", "fl.example.org:8443", "--site", "vienna", "--site", "graz")
    private = [path for path in Path("c").rglob("*.*") if "PRIVATE KEY" in path.read_text()]
    assert {path.name for path in private} == {
        "authority.key",
        "server.pem",
        "vienna.kit",
        "graz.kit",
    }
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    assert "exists" in cli("init", "c", "--address", "fl.example.org:8443", status=1)
    assert "not running" in cli("train", "c", status=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--address example.org", "HOST:PORT"),
        ("--address https://example.org:1", "HOST:PORT"),
        ("--address a:1 --site ../x", "letters, digits"),
        ("--address a:1 --site a --site A", "already"),
        ("--address a:1 --host a/b", "neither"),
    ],
)
def test_a_faulty_init_leaves_nothing(cli, options, message):
    assert message in cli("init", "c", *options.split(), status=1)
    assert not list(Path().iterdir())


def test_an_expired_certificate_is_named_and_renewed_without_new_kits(tmp_path):
    class Hello(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"version": __version__, "key": "member", "time": 0}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Hello) as server:
        consortium = Consortium.create(tmp_path / "c", f"127.0.0.1:{server.server_port}", [], ["a"])
        kit, context = read_kit(consortium.kit_path("a")), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        consortium.renew(days=-1)
        context.load_cert_chain(consortium.server_pem)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(FedappError, match="has expired"):
            check_connection(kit)
        consortium.renew()
        context.load_cert_chain(consortium.server_pem)
        check_connection(kit)
        server.shutdown()


@pytest.mark.parametrize(
    ("variable", "answer", "message"),
    [
        ("HTTPS_PROXY=http", b"HTTP/1.1 403 Forbidden\r\n\r\n", "proxy refuses.*403"),
        ("HTTPS_PROXY=http", b"HTTP/1.1 407 Login\r\n\r\n", "proxy refuses.*407.*USER:PASSWORD"),
        ("HTTPS_PROXY=http", b"", "through the proxy"),
        ("ALL_PROXY=socks5", b"\x05\xff", "proxy refuses"),
        ("ALL_PROXY=socks5", b"HTTP/1.1 400 Bad\r\n\r\n", "does not speak SOCKS"),
        ("ALL_PROXY=gopher", b"", "cannot be used"),
    ],
)
def test_a_site_names_its_proxy_as_the_cause(tmp_path, monkeypatch, variable, answer, message):
    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(1000)
            self.request.sendall(answer)

    kit = read_kit(Consortium.create(tmp_path / "c", "127.0.0.1:1", [], ["a"]).kit_path("a"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socketserver.TCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        name, scheme = variable.split("=")
        monkeypatch.setenv(name, f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        with pytest.raises(FedappError, match=message):
            check_connection(kit)
        proxy.shutdown()


def greeted(path, folder):
    settings = SiteSettings(label="outcome")
    client = GuardedClient(open_data("graz", path, settings), settings, folder)
    greeting = Greeting(__version__, "outcome", (), Holdout(), 5, Privacy(), splits_by_name=False)
    content = records.getpropertiesins_to_recorddict(GetPropertiesIns({GREETING: pack(greeting)}))
    metadata = Metadata(1, "id", 1, 2, "", "", 2e9, 2e9, GET_PROPERTIES)
    return client.answer(Message(content=content, metadata=metadata))


def test_an_error_leaves_a_site_without_its_text(site_files, tmp_path, monkeypatch):
    def fail(*_):
        raise FedappError("Quillfeather in /data/patients.csv")

    monkeypatch.setattr("fedapp.federation.site.client.summarise", fail)
    assert greeted(site_files[0], tmp_path).error.reason == "the site's own log has the details"
    assert "Quillfeather" not in (tmp_path / "audit.jsonl").read_text()


def test_inspect_shows_what_a_site_sends_whatever_its_file_is_called(cli, site_files, tmp_path):
    greeted(export := site_files[0].rename(tmp_path / "export-2024.csv"), tmp_path)
    sent = json.loads(Path("audit.jsonl").read_text())["records"][0]["Introduction"]["summary"]
    assert json.loads(cli("inspect", export, "--label", "outcome", "--json")) == sent


def test_the_audit_log_has_only_whole_lines(site_files, small_disk):
    greeted(site_files[0], small_disk)
    whole = (log := small_disk / "audit.jsonl").read_bytes()
    fill(small_disk)
    with pytest.raises(OSError, match=r"No space.*audit\.jsonl"):
        files.append_line(log, b"x" * 5000)
    assert log.read_bytes() == whole
    (small_disk / "filler").unlink()
    log.write_bytes(whole + whole[:100])  # as a power cut leaves it
    greeted(site_files[0], small_disk)
    assert [json.loads(line)["call"] for line in log.read_text().splitlines()] == [
        GET_PROPERTIES
    ] * 2


def test_nothing_leaves_beside_the_records(site_files):
    sites = Guarded(site_files, allow_single_updates=True)
    sites.train(cycles=1, strategy="scaffold")
    call = next(call for _, call, reply in sites.wire.seen if reply.arrays)
    _, rows, metrics = sites.client().fit([call.weights], call.config)
    assert (rows, list(metrics)) == (0, [RECORD])


@pytest.mark.parametrize(
    ("strategy", "spoil", "message"),
    [
        ("fedmedian", lambda r, w: Reply(r, [w[:-1]]), "linz .*wrong shapes"),
        ("fedmedian", lambda r, w: Reply(r, [w.view(np.int32)]), "linz .*wrong shapes"),
        ("fedmedian", lambda r, w: Reply(r, [w, w]), "linz .*wrong shapes"),
        ("fedmedian", lambda r, w: Reply(r, [w * np.nan]), "linz .*NaN or infinity"),
        ("fedmedian", lambda r, w: Reply(pack(Visited(10**9, 1)), [w]), "linz .*impossible row"),
        ("fedmedian", lambda r, w: Reply(pack(Visited(-1, 1)), [w]), "linz .*invalid"),
        ("fedavg", lambda r, w: Reply(b"nonsense", [w]), "linz .*invalid"),
        ("fedavg", lambda r, w: Reply(r, [w.view(float)]), "linz .*wrong shapes"),
        ("fedavg", lambda r, w: Reply(r, []), "linz .*wrong shapes"),
        ("fedavg", lambda r, w: Reply(pack(Share(np.full(7, -(2**62)))), [w]), "faulty share"),
    ],
)
def test_a_spoilt_reply_never_enters_the_model(site_files, monkeypatch, strategy, spoil, message):
    def fit_together(sites, calls, honest=crew.fit_together):
        for index, reply in honest(sites, calls):
            is_spoilt = sites[index].name == "linz"
            yield index, spoil(reply.record, *reply.arrays) if is_spoilt else reply

    monkeypatch.setattr(crew, "fit_together", fit_together)
    with pytest.raises(FedappError, match=message):
        run(data=site_files, label="outcome", cycles=2, strategy=strategy)


def test_arrays_of_objects_are_never_decoded():
    with pytest.raises(ValueError, match="not an array of numbers"):
        unpack(pack(("|O", (1,), bytes(8))), np.ndarray)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "smoker"}, "offers the label 'outcome', and not 'smoker'"),
        ({"min_count": 1}, "requires --min-count 5"),
        ({"columns": "age,cost"}, "does not offer 'cost'"),
    ],
)
def test_a_site_refuses_a_run_that_asks_for_more(site_files, options, message):
    sites = Guarded(site_files, drop="cost")
    with pytest.raises(FedappError, match=f"Site graz: It {message}"):
        sites.train(**options)
    assert not sites.wire.seen
