"""The consortium's files, and what a site and the server accept from each other."""

import json
import ssl
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Message, Metadata
from flwr.common import GetPropertiesIns

from fedapp import __version__
from fedapp.arrays import pack, unpack
from fedapp.deployment.consortium import Consortium, read_kit
from fedapp.deployment.diagnosis import check_connection
from fedapp.deployment.guarded import GuardedClient
from fedapp.deployment.site import open_data
from fedapp.errors import FedappError
from fedapp.federation.client import SiteClient
from fedapp.federation.flower_internals import GET_PROPERTIES, records
from fedapp.federation.messages import RECORD, Greeting, Visited
from fedapp.learning.metrics import Tally
from fedapp.settings import Holdout, Privacy, SiteSettings
from tests.helpers import run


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
            self.wfile.write(json.dumps({"version": __version__, "key": "member"}).encode())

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


def test_an_error_leaves_a_site_without_its_text(site_files, tmp_path, monkeypatch):
    def fail(*_):
        raise FedappError("Quillfeather in /data/patients.csv")

    monkeypatch.setattr("fedapp.federation.client.summarise", fail)
    reading = SiteSettings(label="outcome")
    client = GuardedClient(open_data("graz", site_files[0], reading), reading, tmp_path)
    greeting = GetPropertiesIns(
        {RECORD: pack(Greeting(__version__, "outcome", (), Holdout(), 5, Privacy()))}
    )
    metadata = Metadata(1, "id", 1, 2, "", "", 2e9, 2e9, GET_PROPERTIES)
    reply = client.answer(
        Message(content=records.getpropertiesins_to_recorddict(greeting), metadata=metadata)
    )
    assert reply.error.reason == "the site's own log has the details"
    assert "Quillfeather" not in (tmp_path / "audit.jsonl").read_text()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda w, n, m: ([w[0][:-1]], n, m), "wrong shapes"),
        (lambda w, n, m: ([w[0].view(np.int32)], n, m), "wrong shapes"),
        (lambda w, n, m: (w + w, n, m), "wrong shapes"),
        (lambda w, n, m: ([w[0] * np.nan], n, m), "NaN or infinity"),
        (lambda w, n, m: ([w[0] + np.inf], n, m), "NaN or infinity"),
        (lambda w, n, m: (w, 10**9, m), "impossible row count"),
        (lambda w, n, m: (w, -1, m), "impossible row count"),
        (
            lambda w, n, m: (w, n, m | {RECORD: pack(Visited(Tally(5, 6, 1.0)))}),
            "impossible counts",
        ),
        (lambda w, n, m: (w, n, m | {RECORD: b"nonsense"}), "invalid"),
    ],
)
def test_a_spoilt_reply_never_enters_the_model(site_files, monkeypatch, spoil, message):
    def fit(self, *arguments, honest=SiteClient.fit):
        return (spoil if self.name == "linz" else lambda *reply: reply)(*honest(self, *arguments))

    monkeypatch.setattr(SiteClient, "fit", fit)
    with pytest.raises(FedappError, match=f"linz .*{message}"):
        run(data=site_files, label="outcome", cycles=2)


def test_arrays_of_objects_are_never_decoded():
    with pytest.raises(ValueError, match="not an array of numbers"):
        unpack(pack(("|O", (1,), bytes(8))), np.ndarray)
