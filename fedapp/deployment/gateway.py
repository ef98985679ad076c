"""The coordinator's one public port.

A SuperLink serves its Fleet, Control and Runtime APIs on one port, and Control asks for no
credential. So it listens on loopback, and this passes on only the calls that a site needs.
"""

from base64 import b64encode
from collections.abc import Callable

import httpx
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedapp.federation.flower_internals import PUBLIC_KEY_HEADER
from fedapp.version import __version__

HELLO = "/fedapp/hello"
FLEET_CALLS = (
    "activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages",
    "pull-object", "push-object", "confirm-message-received",
)  # fmt: skip
LARGEST_BODY = 256 << 20
Standing = Callable[[str], str]  # from a key's header to "member", "revoked" or "unknown"


def key_header(public_key: str) -> str:
    return b64encode(public_key.encode()).decode()


def gateway(superlink: httpx.AsyncClient, standing: Standing) -> Starlette:
    async def hello(request: Request) -> Response:
        key = request.headers.get(PUBLIC_KEY_HEADER, "")
        return JSONResponse({"version": __version__, "key": standing(key)})

    async def forward(request: Request) -> Response:
        """The SuperLink checks the signature. This only spares it strangers' uploads."""
        if standing(request.headers.get(PUBLIC_KEY_HEADER, "")) != "member":
            return Response(status_code=401)
        if int(request.headers.get("content-length", LARGEST_BODY + 1)) > LARGEST_BODY:
            return Response(status_code=413)
        headers = {
            name: value
            for name, value in request.headers.items()
            if name.startswith("flwr-") or name in ("content-type", "accept")
        }
        try:
            reply = await superlink.post(
                request.scope["path"], content=await request.body(), headers=headers
            )
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=503)
        return Response(
            reply.content, reply.status_code, media_type=reply.headers.get("content-type")
        )

    fleet = [Route(f"/v1/fleet/{call}", forward, methods=["POST"]) for call in FLEET_CALLS]
    return Starlette(routes=[Route(HELLO, hello), *fleet])
