"""A site's connection to its coordinator and, if there is none, why not, in plain words."""

import socket
import ssl
import time
from collections.abc import Callable
from urllib.request import getproxies, proxy_bypass

import httpx
import socksio

from fedapp.deployment import keys
from fedapp.deployment.consortium import Kit
from fedapp.deployment.gateway import HELLO, key_header
from fedapp.errors import FedappError
from fedapp.federation.flower.internals import PUBLIC_KEY_HEADER
from fedapp.version import __version__

EXPIRED, NOT_YET_VALID, WRONG_NAMES = 10, 9, (62, 64)  # OpenSSL's verification codes
SILENT_SECONDS = 15  # after which a connection counts as broken
PROXY_SETTING = "HTTPS_PROXY or ALL_PROXY"
Clock = Callable[[], float]


class UnreachableError(FedappError):
    """A failure that may pass by itself."""


def trust(kit: Kit) -> ssl.SSLContext:
    """The consortium's authority, and no other."""
    return ssl.create_default_context(cadata=kit.authority)


def connection_to(kit: Kit) -> httpx.Client:
    try:
        return httpx.Client(verify=trust(kit), timeout=SILENT_SECONDS)
    except (ValueError, httpx.InvalidURL):
        raise FedappError(
            f"The proxy in {PROXY_SETTING} cannot be used. Give it as http://HOST:PORT or "
            "socks5://HOST:PORT."
        ) from None


def check_connection(kit: Kit) -> Clock:
    """Returns the coordinator's clock, so that this machine's may be off."""
    headers = {PUBLIC_KEY_HEADER: key_header(keys.public_half(kit.key))}
    try:
        with connection_to(kit) as http:
            hello = http.get(f"https://{kit.address}{HELLO}", headers=headers)
        version, standing = (hello.raise_for_status().json()[name] for name in ("version", "key"))
    except FedappError:
        raise
    except httpx.TransportError as error:
        raise _explain(error, kit.address) from None
    except socksio.ProtocolError:
        raise UnreachableError(f"The proxy in {PROXY_SETTING} does not speak SOCKS 5.") from None
    except (httpx.HTTPError, ValueError, KeyError, TypeError):
        raise UnreachableError(f"What answers at {kit.address} is no fedapp coordinator.") from None
    if standing != "member":
        state = "has revoked" if standing == "revoked" else "does not know"
        raise FedappError(f"The coordinator {state} this site's key. Ask for a new kit.")
    if version != __version__:
        raise FedappError(
            f"This site runs fedapp {__version__}, and the coordinator {version}. "
            "Install one version at both."
        )
    lead = float(hello.json()["time"]) - time.monotonic()
    return lambda: time.monotonic() + lead


def _explain(error: BaseException, address: str) -> FedappError:
    cause = error
    while not isinstance(cause, ssl.SSLError | socket.gaierror) and (
        deeper := cause.__cause__ or cause.__context__
    ):
        cause = deeper
    if isinstance(cause, ssl.SSLCertVerificationError):
        if cause.verify_code in (EXPIRED, NOT_YET_VALID):
            return FedappError(
                "The coordinator's certificate has expired, or this machine's date is wrong. "
                "Ask the coordinator to run `fedapp renew`."
            )
        if cause.verify_code in WRONG_NAMES:
            return FedappError(
                f"The coordinator's certificate is not for the name in {address}. Use the kit's "
                "address, or ask the coordinator to add the name with `fedapp renew --host`."
            )
        return FedappError(
            f"The certificate at {address} is not from this kit's consortium. The kit may be an "
            "old one, or a proxy may be intercepting the connection."
        )
    if isinstance(error, httpx.ProxyError):
        return UnreachableError(
            f"This machine's proxy refuses the way to {address} ({error}). Have it allow that "
            f"address, give it your login as http://USER:PASSWORD@HOST:PORT in {PROXY_SETTING}, "
            "or go around it with NO_PROXY."
        )
    if getproxies().keys() & {"https", "all"} and not proxy_bypass(address):
        return UnreachableError(
            f"Nothing answers at {address} through the proxy in {PROXY_SETTING}. Check both "
            "addresses and that the coordinator is running, or go around it with NO_PROXY."
        )
    if isinstance(cause, socket.gaierror):
        return UnreachableError(
            f"The name in the address {address} is unknown here. Check it, and DNS."
        )
    return UnreachableError(
        f"Nothing answers with TLS at {address}. Check the address, that the coordinator is "
        "running, and that the firewall lets this machine connect out to it."
    )
