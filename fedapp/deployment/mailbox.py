"""What one site may do at the gateway: read the message that it was last sent, and answer it.

A SuperLink would store any pushed message, even an instruction to another site. And it announces
a reply before its parts have arrived, so that one broken upload blocks the server's reading. So a
reply is collected here, and only its content is passed on, once it is whole.
"""

import logging
import secrets
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Lock

import httpx
from flwr.app import Message

from fedapp.federation.flower import internals as flower
from fedapp.federation.flower.internals import fleet_calls, object_calls, objects

LARGEST_REPLY = 2 << 30
ATTEMPTS = 5
Pulled = fleet_calls.PullMessagesResponse
log = logging.getLogger(__name__)


class ForbiddenError(Exception):
    pass


@dataclass
class Upload:
    instruction: Message
    root: str
    missing: set[str]
    parts: dict[str, bytes] = field(default_factory=dict)
    session: str = field(default_factory=secrets.token_hex)


class Mailbox:
    def __init__(self, superlink: str, trust: ssl.SSLContext) -> None:
        self.http = httpx.Client(verify=trust, timeout=None, trust_env=False)
        self.fleet = flower.api_client(flower.FleetHttpClient, superlink, self.http)
        self.passing_on = Lock()
        self.instruction: Message | None = None  # without its content
        self.readable: set[str] = set()
        self.unconfirmed: Pulled | None = None
        self.upload: Upload | None = None

    def hand_out(self, pulled: Pulled) -> Pulled:
        """A site that asks again without having read its message never got it, and does now."""
        if not pulled.messages_list:
            again = self.unconfirmed
            self.unconfirmed = None
            return again or pulled
        self.instruction = flower.message_from_proto(pulled.messages_list[0])
        self.readable = _ids(pulled.message_object_trees[0])
        self.unconfirmed = pulled
        return pulled

    def allow_reading(self, part: str) -> None:
        if part not in self.readable:
            raise ForbiddenError

    def confirm(self, message_id: str) -> None:
        self._instruction_with(message_id)
        self.unconfirmed = None

    def begin_reply(
        self, request: fleet_calls.PushMessagesRequest
    ) -> fleet_calls.PushMessagesResponse:
        if not len(request.messages_list) == len(request.message_object_trees) == 1:
            raise ForbiddenError
        claimed = request.messages_list[0].metadata
        tree = request.message_object_trees[0]
        instruction = self._instruction_with(claimed.reply_to_message_id)
        self.upload = Upload(instruction, tree.object_id, _ids(tree))
        return fleet_calls.PushMessagesResponse(
            objects_to_push=self.upload.missing, session_id=self.upload.session
        )

    def add_part(self, request: object_calls.PushObjectRequest) -> Upload | None:
        """Returns the upload if this was its last part."""
        upload, content = self.upload, request.object_content
        if not (upload and request.session_id == upload.session):
            raise ForbiddenError
        size = len(content) + sum(map(len, upload.parts.values()))
        if request.object_id not in upload.missing or size > LARGEST_REPLY:
            raise ForbiddenError
        upload.parts[request.object_id] = content
        upload.missing.remove(request.object_id)
        if upload.missing:
            return None
        self.upload = None
        return upload

    def pass_on(self, upload: Upload, credentials: dict[str, str]) -> None:
        """Under the site's own signature, so the SuperLink still checks whose node this is."""
        try:
            sent = flower.transfer.inflate_object_from_contents(upload.root, upload.parts)
            assert isinstance(sent, Message)
            body = sent.content if sent.has_content() else sent.error
            reply = Message(body, reply_to=upload.instruction)
        except Exception as error:  # a site may have sent anything
            log.warning("Dropped a malformed reply (%s).", type(error).__name__)
            return
        node = flower.Node(node_id=reply.metadata.src_node_id)
        # A reply that the SuperLink refuses has come too late.
        with self.passing_on, suppress(httpx.HTTPStatusError, flower.transfer.ObjectPushError):
            self.http.headers.update(credentials)
            for _ in range(ATTEMPTS):
                with suppress(httpx.TransportError):  # after a pause, it drops idle connections
                    flower.push_message(self.fleet, node, reply)
                    break

    def _instruction_with(self, message_id: str) -> Message:
        if not (self.instruction and self.instruction.metadata.message_id == message_id):
            raise ForbiddenError
        return self.instruction


def _ids(tree: object_calls.ObjectTree) -> set[str]:
    return {part.object_id for part in objects.iterate_object_tree(tree)}
