"""A round through Flower's SecAgg+, in which the server learns only the mean update."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.common import FitIns, FitRes, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow

from fedapp.errors import FedappError, listed
from fedapp.federation import checks
from fedapp.federation import flower_internals as flower
from fedapp.federation.link import ATTEMPTS, Absence, GridLink
from fedapp.federation.messages import FEWEST_MASKED, WEIGHT_RANGE
from fedapp.federation.sites import Sites
from fedapp.federation.strategy import SeededManager
from fedapp.learning.metrics import Tally

MOST_SHARES = 7  # the cost of a site's key shares grows with the square of this
STEPS, MODULUS = 1 << 30, 1 << 48  # Flower quantises to int32, and adds up in int64


class _RestartError(Exception):
    """A site dropped out before anything was unmasked, so the round can safely begin again."""


def secure_fit(
    sites: Sites, calls: Mapping[str, FitIns], size: int
) -> dict[str, tuple[FitRes, Tally]]:
    """As `Sites.fit`, but each reply holds the sites' weighted mean in place of its own weights."""
    flower.strengthen_masks()
    restarts = 0
    while restarts < ATTEMPTS:
        present = {name: call for name, call in calls.items() if name not in sites.absent}
        if len(present) < FEWEST_MASKED:
            raise FedappError(
                f"Secure aggregation needs {FEWEST_MASKED} sites in a round, and has only "
                f"{listed(present) or 'none'}. Add sites, or raise --fraction."
            )
        excused = len(sites.absent)
        try:
            with _flower_silenced():
                return _Round(sites, present, size).run()
        except _RestartError:
            restarts += len(sites.absent) == excused
    raise FedappError(
        "Sites keep dropping out of the secure round. See their logs, then add --resume."
    )


@contextmanager
def _flower_silenced() -> Iterator[None]:
    """It would log five lines a round."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


class _Round:
    """Flower's workflow sees this as both its strategy and its grid."""

    def __init__(self, sites: Sites, calls: Mapping[str, FitIns], size: int) -> None:
        self.sites, self.calls, self.size = sites, calls, size
        self.manager = SeededManager({name: sites.nodes[name] for name in calls}, 0)
        self.replies: dict[str, tuple[FitRes, Tally]] = {}
        self.mean: Parameters | None = None

    def run(self) -> dict[str, tuple[FitRes, Tally]]:
        shares = min(len(self.calls), MOST_SHARES)
        # No site's weight exceeds this, so Flower scales weights down and never past the range.
        heaviest = max(self.sites.summaries[name].training_rows for name in self.calls)
        workflow = SecAggPlusWorkflow(
            shares, shares // 2 + 1, max_weight=float(1 if self.sites.is_unweighted else heaviest),
            clipping_range=WEIGHT_RANGE, quantization_range=STEPS, modulus_range=MODULUS,
        )  # fmt: skip
        anything: Any = self
        workflow(
            anything, LegacyContext(Context(0, 0, {}, flower.workflow_state(), {}), None, anything)
        )
        if not self.mean:
            raise FedappError("Too many sites dropped out to unmask the round. Add --resume.")
        for reply, _ in self.replies.values():
            reply.parameters = self.mean
        return dict(sorted(self.replies.items()))

    def configure_fit(self, *_: object) -> list[tuple[Any, FitIns]]:
        return [(self.manager.clients[name], call) for name, call in self.calls.items()]

    def aggregate_fit(
        self, _: int, results: list[tuple[Any, FitRes]], __: object
    ) -> tuple[None, dict[str, Any]]:
        (mean,) = parameters_to_ndarrays(results[0][1].parameters)
        if not np.abs(mean).max() <= WEIGHT_RANGE:
            raise FedappError("The unmasked mean is out of range, so a site sent a faulty update.")
        self.mean = ndarrays_to_parameters([mean.astype(np.float32)])
        return None, {}

    def send_and_receive(self, messages: Iterable[Message], **_: object) -> list[Message]:
        sent = {message.metadata.dst_node_id: message for message in messages}
        stage = next(iter(sent.values())).content.config_records[flower.SECAGG][
            flower.SecAggKey.STAGE
        ]
        stages, link, names = flower.SecAggStage, self.sites.link, self.sites.names
        assert isinstance(link, GridLink)

        def read(node: int, content: RecordDict) -> Message:
            if stage == stages.COLLECT_MASKED_VECTORS:
                self._read_masked(node, content)
            else:
                self.sites.count(node, *self._parts(content.config_records[flower.SECAGG]))
            return Message(content, reply_to=sent[node])

        requests = {node: (m.metadata.message_type, m.content) for node, m in sent.items()}
        # Only the first stage can be sent twice. The others need what the site holds in memory.
        attempts = ATTEMPTS if stage == stages.SETUP else 1
        replies = link.deliver(requests, read, self.sites.refused, attempts)
        absent = {names[node]: r.reason for node, r in replies.items() if isinstance(r, Absence)}
        if absent and stage != stages.UNMASK:
            is_masked = stage == stages.COLLECT_MASKED_VECTORS
            can_go_on = (
                is_masked and self.sites.can_spare(absent) and len(self.replies) >= FEWEST_MASKED
            )
            if can_go_on or stage == stages.SETUP:
                self.sites.excuse(absent)
            if not can_go_on:
                link.away -= {
                    self.sites.nodes[name] for name in absent.keys() - self.sites.absent.keys()
                }
                raise _RestartError
        return [reply for reply in replies.values() if isinstance(reply, Message)]

    def _read_masked(self, node: int, content: RecordDict) -> None:
        masked = self._parts(content.config_records[flower.SECAGG])
        arrays = parameters_to_ndarrays(Parameters(masked, ""))
        checks.require(
            [(a.shape, a.dtype.name) for a in arrays] == [((1,), "int64"), ((self.size,), "int64")],
            "wrong shapes",
        )
        reply = flower.records.recorddict_to_fitres(content, keep_input=True)
        self.replies[self.sites.names[node]] = self.sites.read_visit(node, reply, masked)

    @staticmethod
    def _parts(record: ConfigRecord) -> list[bytes]:
        values = (
            item
            for value in record.values()
            for item in (value if isinstance(value, list) else [value])
        )
        return [value for value in values if isinstance(value, bytes)]
