"""Why a site cannot reach its coordinator, in plain words."""

import socket
import ssl
from email.utils import parsedate_to_datetime
from time import time

import httpx

from fedapp.deployment import keys
from fedapp.deployment.consortium import Kit
from fedapp.deployment.gateway import HELLO, key_header
from fedapp.deployment.node import trust
from fedapp.errors import FedappError
from fedapp.federation.flower_internals import PUBLIC_KEY_HEADER
from fedapp.version import __version__

EXPIRED, NOT_YET_VALID, WRONG_NAMES = 10, 9, (62, 64)  # OpenSSL's verification codes
CLOCK_SECONDS = 10  # Flower rejects a signature whose time is further off, and at most 5 s ahead


class UnreachableError(FedappError):
    """A failure that may pass by itself."""


def check_connection(kit: Kit) -> None:
    headers = {PUBLIC_KEY_HEADER: key_header(keys.public_half(kit.key))}
    try:
        reply = httpx.get(
            f"https://{kit.address}{HELLO}", headers=headers, verify=trust(kit), timeout=10
        )
        version, standing = (reply.raise_for_status().json()[name] for name in ("version", "key"))
    except httpx.TransportError as error:
        raise _explain(error, kit.address) from None
    except (httpx.HTTPError, ValueError, KeyError):
        raise UnreachableError(f"What answers at {kit.address} is no fedapp coordinator.") from None
    if standing != "member":
        state = "has revoked" if standing == "revoked" else "does not know"
        raise FedappError(f"The coordinator {state} this site's key. Ask for a new kit.")
    if version != __version__:
        raise FedappError(
            f"This site runs fedapp {__version__}, and the coordinator {version}. "
            "Install one version at both."
        )
    if (
        abs(lead := time() - parsedate_to_datetime(reply.headers["date"]).timestamp())
        > CLOCK_SECONDS
    ):
        raise UnreachableError(
            f"This machine's clock is {lead:+.0f} s off the coordinator's. Set both right."
        )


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
    if isinstance(cause, socket.gaierror):
        return UnreachableError(
            f"The name in the address {address} is unknown here. Check it, and DNS."
        )
    return UnreachableError(
        f"Nothing answers with TLS at {address}. Check the address, that the coordinator is "
        "running, and that the firewall lets this machine connect out to it."
    )
