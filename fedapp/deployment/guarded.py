"""The client at a real site: it holds a run to the site's terms, and keeps a record."""

import hashlib
import hmac
import json
import logging
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import Context, Error, Message, RecordDict
from flwr.common import Config

from fedapp import files
from fedapp.arrays import Array, pack, to_json
from fedapp.deployment.ledger import Ledger, Reply, name_of
from fedapp.errors import FedappError, RefusalError, listed
from fedapp.federation import flower_internals as flower
from fedapp.federation import run_folder
from fedapp.federation.client import Holding, SiteClient
from fedapp.federation.client_app import client_app
from fedapp.federation.link import REFUSED
from fedapp.federation.messages import Examine, Greeting, Verdict
from fedapp.federation.workbench import Prepared, workbench_cache
from fedapp.learning import accounting
from fedapp.reports.run_report import site_report
from fedapp.settings import Reading, Settings, SiteSettings, Terms
from fedapp.tables.cells import key
from fedapp.tables.summary import Summary

FAILED = 101
log = logging.getLogger(__name__)


class GuardedClient(SiteClient):
    def __init__(
        self, data: Callable[[bool], Holding], settings: SiteSettings, folder: Path
    ) -> None:
        super().__init__(data(bool(settings.max_epsilon)), workbench_cache())
        self.data = data
        self.reading, self.terms = settings.part(Reading), settings.part(Terms)
        self.folder, self.ledger = folder, Ledger(folder)
        self.records: list[object] = []
        flower_client = self.to_client()
        self.app = client_app(lambda _: flower_client, is_trusted=False)
        self.contexts: dict[int, Context] = {}
        if not (secret := folder / "secret").exists():
            files.write(secret, secrets.token_bytes(32), private=True)
        self.secret = secret.read_bytes()
        if len(self.secret) != 32 or not any(self.secret):
            raise FedappError(
                f"{secret} is damaged. Restore it, or delete it if no run is to be resumed."
            )

    def fingerprint(self, is_private: bool) -> bytes:
        """With a secret, the fingerprint cannot be used to test guesses at the table's content."""
        return hmac.digest(self.secret, self.data(is_private).table.digest, "sha256")

    def answer(self, message: Message) -> Message:
        """Nothing leaves without its line in the audit log, and no exception's text at all."""
        run_id, self.records = message.metadata.run_id, []
        context = self.contexts.setdefault(run_id, Context(run_id, 0, {}, RecordDict(), {}))
        try:
            reply = self.app(message, context)
        except Exception:
            log.exception("Failed to answer a message.")
            reply = Message(Error(FAILED, "the site's own log has the details"), reply_to=message)
        if reply.has_error() and reply.error.code == REFUSED:
            log.warning("Refused run %s: %s", run_id, reply.error.reason)
        self._audit(message, reply)
        return reply

    def release(self, record: object) -> bytes:
        self.records.append(record)
        return super().release(record)

    def admit(self, greeting: Greeting) -> None:
        self._check_terms(greeting)
        self.holding = self.data(bool(greeting.privacy.dp_epsilon))
        super().admit(greeting)
        reading, table = self.reading, self.holding.table
        if greeting.label and key(greeting.label) != key(reading.label):
            raise RefusalError(
                f"It offers the label {reading.label!r}, and not {greeting.label!r}."
            )
        if greeting.min_count < reading.min_count:
            raise RefusalError(f"It requires --min-count {reading.min_count} or more.")
        offered = (*table.number_names, *table.texts, *table.empty, reading.label)
        withheld = set(map(key, table.headers)) - set(map(key, offered))
        if asked := [name for name in greeting.columns if key(name) in withheld]:
            raise RefusalError(f"It does not offer {listed(map(repr, asked))}. Change --columns.")
        if len(self.split(greeting).training) < reading.min_count:
            raise RefusalError("It would train on fewer than min-count rows. Hold out fewer.")

    def summary(self, greeting: Greeting) -> Summary:
        compute, privacy = partial(super().summary, greeting), greeting.privacy
        if not privacy.hides("summaries"):
            return compute()
        run = self._charge(greeting, accounting.epsilon(accounting.summary_uses(privacy), privacy))
        return self.ledger.once(run, "summary", Summary, compute)

    def visit(
        self, site: Prepared, weights: Array, cycle: int, config: Config
    ) -> tuple[Array, int]:
        compute = partial(super().visit, site, weights, cycle, config)
        return self._within_budget(site, f"cycle-{cycle}", tuple[np.ndarray, int], compute)

    def verdict(self, site: Prepared, weights: Array, request: Examine) -> Verdict:
        """The site's own copy has the exact results, even where they may not leave."""
        compute = partial(super().verdict, site, weights, request)
        verdict = self._within_budget(site, "verdict", Verdict, compute)
        if verdict.federated.confusion.cells.size:
            self._keep(site, weights, verdict)
            return verdict
        try:
            self._keep(site, weights, site.examine(weights, request.alone, 1))
        except Exception:  # that it failed would itself say something about the rows
            log.exception("Failed to write this site's copy of the model.")
        return verdict

    def _check_terms(self, greeting: Greeting) -> None:
        terms, privacy = self.terms, greeting.privacy
        if terms.require_secure_aggregation and not privacy.secure_aggregation:
            raise RefusalError("It requires --secure-aggregation.")
        if not terms.max_epsilon:
            return
        left = max(terms.max_epsilon - self.ledger.spent(without=name_of(pack(greeting))), 0)
        if not 0 < privacy.dp_epsilon <= left + 1e-9:
            raise RefusalError(f"It requires --dp-epsilon, and has {left:.3g} of its budget left.")
        if privacy.dp_public or privacy.dp_delta > terms.max_delta:
            raise RefusalError(
                f"It requires --dp-delta {terms.max_delta:g} or less, and no --dp-public."
            )

    def _charge(self, greeting: Greeting, epsilon: float) -> str:
        self._check_terms(greeting)
        self.ledger.charge(run := name_of(pack(greeting)), epsilon, greeting.privacy.dp_delta)
        return run

    def _within_budget(
        self, site: Prepared, step: str, kind: type[Reply], compute: Callable[[], Reply]
    ) -> Reply:
        plan = site.bench.plan
        if not plan.greeting.privacy.dp_epsilon:
            return compute()
        run = self._charge(plan.greeting, plan.greeting.privacy.dp_epsilon)
        self.ledger.hold_to(run, pack(plan))
        return self.ledger.once(run, step, kind, compute)

    def _keep(self, site: Prepared, weights: Array, verdict: Verdict) -> None:
        plan, layers = site.bench.plan, site.bench.model.layers
        layers.weights[:] = weights
        parts = (
            self.reading,
            plan.greeting.holdout,
            plan.greeting.privacy,
            plan.network,
            plan.recipe,
        )
        settings = Settings(**{name: value for part in parts for name, value in vars(part).items()})
        contents = run_folder.model_files(plan.schema, layers, settings)
        contents[run_folder.REPORT] = site_report(self.name, plan.schema, verdict).encode()
        name = f"{datetime.now(UTC):%Y-%m-%d}-{hashlib.sha256(weights.data).hexdigest()[:12]}"
        files.write_folder(self.folder / "runs" / name, contents)
        log.info(
            "A run has ended. The model and this site's report are in %s",
            self.folder / "runs" / name,
        )

    def _audit(self, message: Message, reply: Message) -> None:
        entry: dict[str, object] = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "run": str(message.metadata.run_id),
            "call": message.metadata.message_type,
            "error": reply.error.reason if reply.has_error() else None,
            "records": [] if reply.has_error() else [{type(r).__name__: r} for r in self.records],
            "secure-aggregation": reply.has_content() and flower.SECAGG in reply.content,
            "weights": [],
            "envelope": {},
        }
        if reply.has_content():
            content = reply.content
            arrays = [
                array for record in content.array_records.values() for array in record.values()
            ]
            entry["weights"] = [_logged(array.data) for array in arrays]
            # Taken from the message itself, so that nothing can leave without being here.
            entry["envelope"] = {
                name: {key: _logged(value) for key, value in record.items()}
                for records in (content.config_records, content.metric_records)
                for name, record in records.items()
            }
        line = json.dumps(json.loads(to_json(entry)), ensure_ascii=False)
        files.append_line(self.folder / "audit.jsonl", line.encode())


def _logged(value: object) -> object:
    if isinstance(value, bytes):
        return {"bytes": len(value), "sha256": hashlib.sha256(value).hexdigest()}
    return list(map(_logged, value)) if isinstance(value, list) else value
