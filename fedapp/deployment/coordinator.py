"""`fedapp coordinator`: a SuperLink on loopback, and the gateway before it."""

import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import uvicorn

from fedapp import files
from fedapp.deployment import keys
from fedapp.deployment.consortium import LOOPBACK, Consortium, host_and_port
from fedapp.deployment.gateway import gateway, key_header
from fedapp.engines.processes import flower_environment, free_port
from fedapp.engines.submission import connection_config, superlink
from fedapp.errors import FedappError
from fedapp.federation.flower.control import Control
from fedapp.federation.flower.signals import VARIABLE, Signals

CONNECTION = "consortium"
log = logging.getLogger(__name__)


class Members:
    """Keeps the SuperLink's nodes in step with the register, which other commands change."""

    def __init__(self, consortium: Consortium, control: Control) -> None:
        self.consortium, self.control = consortium, control
        self.signals = Signals(consortium.flower_home)
        self.signals.sent.ring()
        self.signals.replied.ring()
        self.nodes: dict[tuple[str, str], int] = {}
        self.standings: dict[str, str] = {}
        self.online: set[str] = set()

    def update(self) -> None:
        register = self.consortium.register()
        if self.nodes.keys() != register.sites.items() or not self.standings:
            for member in self.nodes.keys() - register.sites.items():
                self.control.unregister(self.nodes.pop(member))
            for member in register.sites.items() - self.nodes.keys():
                self.nodes[member] = self.control.register(*member)
            roster = {site: node for (site, _), node in self.nodes.items()}
            self.signals.write_roster(roster)
            self.standings = {key_header(key): "revoked" for key in register.revoked_keys}
            self.standings |= {key_header(key): "member" for key in register.sites.values()}
        self.signals.beat()
        online = {node.name for node in self.control.nodes() if node.status == "online"}
        for site in sorted(online ^ self.online):
            log.info("%s is %s.", site, "online" if site in online else "offline")
        self.online = online

    def standing(self, key: str) -> str:
        return self.standings.get(key, "unknown")


def serve(consortium: Consortium, listen: str) -> None:
    register = consortium.register()
    home = consortium.flower_home
    _check_certificates(consortium)
    with (
        files.locked(home / ".lock", f"A coordinator is running for {consortium.folder} already."),
        _listener(listen, register.address) as public,
    ):
        port = free_port()
        authority = consortium.authority.absolute()
        pem = consortium.server_pem.absolute()
        connection = {"address": f"{LOOPBACK}:{port}", "root-certificates": str(authority)}
        files.write(home / "config.toml", connection_config(CONNECTION, connection).encode())
        options: list[str | Path] = [
            "--ssl-ca-certfile",
            authority,
            "--ssl-certfile",
            pem,
            "--ssl-keyfile",
            pem,
        ]
        environment = flower_environment(home) | {VARIABLE: str(home)}
        control = Control(port, authority)
        with superlink([*options, "--enable-supernode-auth"], control, environment, home):
            members = Members(consortium, control)
            members.update()
            trust = ssl.create_default_context(cafile=authority)
            app = gateway(f"https://{LOOPBACK}:{port}", trust, members.standing, members.signals)
            config = uvicorn.Config(
                app, ssl_certfile=str(pem), log_level="warning", lifespan="off",
                server_header=False, timeout_graceful_shutdown=2, timeout_keep_alive=30,
            )  # fmt: skip
            log.info("Sites can connect to %s. Ctrl-C stops the coordinator.", register.address)
            try:
                _run(uvicorn.Server(config), public, members.update)
            except httpx.HTTPError:
                raise FedappError(
                    f"Flower's SuperLink has stopped. See {home / 'superlink.log'}."
                ) from None


def _run(server: uvicorn.Server, public: socket.socket, update: Callable[[], None]) -> None:
    """Serve until a signal comes, or `update`, which is called every second, fails."""
    failures: list[Exception] = []

    def keep_updating() -> None:
        while not server.should_exit:
            time.sleep(1)
            try:
                update()
            except Exception as error:
                failures.append(error)
                server.should_exit = True

    threading.Thread(target=keep_updating, daemon=True).start()
    server.run([public])
    if failures:
        raise failures[0]


def _listener(listen: str, address: str) -> socket.socket:
    """Every interface, unless the consortium's own address is loopback."""
    host, port = host_and_port(listen or address)
    is_everywhere = not (listen or host in ("localhost", "::1") or host.startswith("127."))
    is_dual = is_everywhere and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            ("" if is_everywhere else host, port), family=family, dualstack_ipv6=is_dual
        )
    except OSError as error:
        raise FedappError(
            f"Cannot listen on port {port}: {error.strerror}. See --listen."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    return listener


def _check_certificates(consortium: Consortium) -> None:
    if not keys.is_certificate(consortium.authority.read_text(errors="replace")):
        raise FedappError(f"{consortium.authority} is damaged. Restore it from a backup.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(consortium.server_pem)
    except ssl.SSLError:
        raise FedappError(
            f"{consortium.server_pem} is damaged. Run `fedapp renew {consortium.folder}`."
        ) from None
    end = keys.expiry(consortium.server_pem.read_bytes())
    remedy = f"`fedapp renew {consortium.folder}`"
    if end < datetime.now(UTC):
        raise FedappError(f"The certificate expired on {end:%Y-%m-%d}. Run {remedy}.")
    if end < datetime.now(UTC) + timedelta(days=30):
        log.warning("The certificate expires on %s. Run %s and restart.", f"{end:%Y-%m-%d}", remedy)
