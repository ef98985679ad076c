"""The coordinator's one public port.

A SuperLink serves its Fleet, Control and Runtime APIs on one port, and Control asks for no
credential. So it listens on loopback, and this passes on only the calls that a site needs. The
SuperLink checks each call's signature, and a `Mailbox` what the call may touch.
"""

import asyncio
import ssl
import time
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import httpx
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Protobuf
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedapp.deployment.mailbox import ForbiddenError, Mailbox, Upload
from fedapp.federation.flower import internals as flower
from fedapp.federation.flower.internals import PUBLIC_KEY_HEADER, fleet_calls, object_calls
from fedapp.federation.flower.signals import Signals
from fedapp.version import __version__

HELLO = "/fedapp/hello"
FLEET_CALLS = (
    "activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages",
    "pull-object", "push-object", "confirm-message-received",
)  # fmt: skip
LARGEST_BODY = 256 << 20
LONGEST_WAIT = 1.5  # seconds for which a site's question for messages is kept open
Standing = Callable[[str], str]  # from a key's header to "member", "revoked" or "unknown"


def key_header(public_key: str) -> str:
    return b64encode(public_key.encode()).decode()


def gateway(
    superlink: str, trust: ssl.SSLContext, standing: Standing, signals: Signals
) -> Starlette:
    """Calls to the SuperLink have no time limit: a paused one goes on, and a dead one hangs up."""
    inner = httpx.AsyncClient(
        base_url=superlink, verify=trust, timeout=None, trust_env=False,
        limits=httpx.Limits(max_connections=None),
    )  # fmt: skip
    mailboxes: dict[str, Mailbox] = defaultdict(partial(Mailbox, superlink, trust))

    async def hello(request: Request) -> Response:
        key = request.headers.get(PUBLIC_KEY_HEADER, "")
        return JSONResponse({"version": __version__, "key": standing(key), "time": time.time()})

    async def fleet_call(call: str, request: Request) -> Response:
        if standing(key := request.headers.get(PUBLIC_KEY_HEADER, "")) != "member":
            return Response(status_code=401)
        if int(request.headers.get("content-length", LARGEST_BODY + 1)) > LARGEST_BODY:
            return Response(status_code=413)
        headers = {
            name: value
            for name, value in request.headers.items()
            if name.startswith("flwr-") or name in ("content-type", "accept")
        }
        try:
            return await answer(call, await request.body(), headers, mailboxes[key])
        except ForbiddenError:
            return Response(status_code=403)
        except DecodeError:
            return Response(status_code=400)
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=503)

    def pass_on(mailbox: Mailbox, upload: Upload, headers: dict[str, str]) -> None:
        mailbox.pass_on(upload, headers)
        signals.replied.ring()

    async def answer(call: str, body: bytes, headers: dict[str, str], mailbox: Mailbox) -> Response:
        if call == "push-messages":
            return _respond(mailbox.begin_reply(fleet_calls.PushMessagesRequest.FromString(body)))
        if call == "push-object":
            whole = mailbox.add_part(object_calls.PushObjectRequest.FromString(body))
            passing_on = BackgroundTask(pass_on, mailbox, whole, headers) if whole else None
            return _respond(object_calls.PushObjectResponse(stored=True), passing_on)
        if call == "pull-object":
            mailbox.allow_reading(object_calls.PullObjectRequest.FromString(body).object_id)
        if call == "confirm-message-received":
            confirmation = object_calls.ConfirmMessageReceivedRequest.FromString(body)
            mailbox.confirm(confirmation.message_object_id)
        rung = signals.sent.last_ring()
        reply = await inner.post(f"/v1/fleet/{call}", content=body, headers=headers)
        if call == "pull-messages" and reply.is_success:
            pulled = mailbox.hand_out(fleet_calls.PullMessagesResponse.FromString(reply.content))
            deadline = time.monotonic() + LONGEST_WAIT
            while not pulled.messages_list and signals.sent.last_ring() == rung:
                if time.monotonic() > deadline:
                    break
                await asyncio.sleep(0.02)  # the site asks again as soon as it is told "nothing"
            return _respond(pulled)
        return Response(
            reply.content, reply.status_code, media_type=reply.headers.get("content-type")
        )

    fleet = [
        Route(f"/v1/fleet/{call}", partial(fleet_call, call), methods=["POST"])
        for call in FLEET_CALLS
    ]
    return Starlette(routes=[Route(HELLO, hello), *fleet])


def _respond(message: Protobuf, afterwards: BackgroundTask | None = None) -> Response:
    return Response(
        message.SerializeToString(), media_type=flower.PROTOBUF_MEDIA_TYPE, background=afterwards
    )
