"""The coordinator's folder, and the kit that each site gets from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import msgspec

from fedapp import files, records
from fedapp.deployment import keys
from fedapp.errors import FedappError, suggestion

FORMAT = 1
LOOPBACK = "127.0.0.1"
REGISTER = "consortium.json"


class Kit(msgspec.Struct, frozen=True, rename="kebab"):
    """All that a site needs to join. Without a key, the site has made its own."""

    format: int
    site: str
    address: str
    authority: str
    key: str


class Register(msgspec.Struct, rename="kebab"):
    format: int
    address: str
    hosts: list[str]  # what the server's certificate names
    sites: dict[str, str]  # the public key of each
    revoked_keys: list[str]


def host_and_port(address: str) -> tuple[str, int]:
    """
    >>> host_and_port("[::1]:8443")
    ('::1', 8443)
    """
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and _is_host(parts.hostname):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise FedappError(f"Give the address as HOST:PORT, like fl.example.org:8443, not {address!r}.")


def check_site_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise FedappError(
            f"A site's name takes letters, digits, '.', '_' and '-', unlike {name!r}."
        )


def read_kit(path: Path) -> Kit:
    remedy = "Ask the coordinator for the kit again."
    kit: Kit = records.read(path, FORMAT, remedy, Kit)
    if not keys.is_certificate(kit.authority):
        raise records.DamagedError(f"{path} is damaged. {remedy}")
    return kit


@dataclass(frozen=True)
class Consortium:
    folder: Path

    @classmethod
    def create(cls, folder: Path, address: str, hosts: Sequence[str], sites: Sequence[str]) -> Self:
        if files.names_in(folder):
            raise FedappError(f"{folder} exists. Choose another folder, or use `fedapp add-site`.")
        with files.draft_of(folder, last=REGISTER) as draft:
            draft.mkdir(mode=0o700)
            made = cls(draft)
            key = keys.new_key()
            files.write(draft / "authority.key", key.encode(), private=True)
            files.write(made.authority, keys.authority_certificate(key).encode())
            made._store(Register(FORMAT, address, [], {}, []))
            made.renew(address, hosts)
            for site in sites:
                made.add_site(site)
        folder.chmod(0o700)
        return cls(folder)

    @property
    def authority(self) -> Path:
        return self.folder / "authority.crt"

    @property
    def server_pem(self) -> Path:
        """The certificate and its key in one file, so that they are replaced together."""
        return self.folder / "server.pem"

    @property
    def flower_home(self) -> Path:
        """What the running coordinator keeps: Flower's connection, its log and the node ids."""
        return self.folder.absolute() / "flower"

    def kit_path(self, site: str) -> Path:
        return self.folder / "kits" / f"{site}.kit"

    def register(self) -> Register:
        if not (path := self.folder / REGISTER).exists():
            raise FedappError(f"{self.folder} is no consortium. Make one with `fedapp init`.")
        register: Register = records.read(path, FORMAT, "Restore it from a backup.", Register)
        return register

    def add_site(self, site: str, public_key: bytes | None = None) -> None:
        register = self.register()
        check_site_name(site)
        if site.casefold() in map(str.casefold, register.sites):
            raise FedappError(
                f"There is a site {site!r} already. To replace its key, revoke it first."
            )
        key = keys.new_key() if public_key is None else ""
        public = (
            keys.public_half(key) if public_key is None else keys.checked_public_key(public_key)
        )
        if public in (*register.sites.values(), *register.revoked_keys):
            raise FedappError("That key is another site's, or was revoked. Make a new one.")
        kit = Kit(FORMAT, site, register.address, self.authority.read_text(), key)
        records.write(self.kit_path(site), kit, private=True)
        register.sites[site] = public
        self._store(register)

    def revoke(self, site: str) -> None:
        register = self.register()
        if site not in register.sites:
            raise FedappError(f"There is no site {site!r}. {suggestion(site, register.sites)}")
        register.revoked_keys.append(register.sites.pop(site))
        self._store(register)
        self.kit_path(site).unlink(missing_ok=True)

    def renew(
        self, address: str = "", hosts: Sequence[str] = (), days: int = keys.SERVER_DAYS
    ) -> None:
        """A new key and certificate for the server. The authority stays, and so kits stay valid."""
        register, key = self.register(), keys.new_key()
        register.address = address or register.address
        if wrong := [host for host in hosts if not _is_host(host)]:
            raise FedappError(f"{wrong[0]!r} is neither a host name nor an IP address.")
        # The coordinator's own programs reach the SuperLink on loopback.
        named = [*register.hosts, host_and_port(register.address)[0], *hosts, LOOPBACK]
        register.hosts = list(dict.fromkeys(named))
        authority_key = (self.folder / "authority.key").read_text(errors="replace")
        certificate = keys.server_certificate(key, authority_key, register.hosts, days)
        files.write(self.server_pem, (certificate + key).encode(), private=True)
        self._store(register)

    def _store(self, register: Register) -> None:
        records.write(self.folder / REGISTER, register)


def _is_host(text: str) -> bool:
    return bool(re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", text))
