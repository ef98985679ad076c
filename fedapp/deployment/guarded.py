"""The client at a real site: it holds a run to the site's terms, and keeps a record."""

import hashlib
import hmac
import logging
import secrets
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message, RecordDict

from fedapp import files
from fedapp.arrays import Array, unpack
from fedapp.deployment import terms
from fedapp.deployment.audit_log import log_reply
from fedapp.deployment.ledger import Ledger, name_of
from fedapp.errors import FedappError, RefusalError
from fedapp.federation import sums
from fedapp.federation.flower.client_app import client_app
from fedapp.federation.flower.link import REFUSED
from fedapp.federation.protocol import (
    MASKING,
    RECORD,
    Call,
    Evaluation,
    Fitting,
    Greeting,
    Judge,
    Masking,
    Plan,
    Rivals,
    Train,
    Visit,
)
from fedapp.federation.site.client import Noised, SiteClient
from fedapp.federation.site.data import SiteData
from fedapp.federation.site.work import OpenPlan, Work
from fedapp.learning.visits import PROBE
from fedapp.privacy import accounting
from fedapp.privacy.audit import audit
from fedapp.reports.run_report import site_report
from fedapp.runs import folder as run_folder
from fedapp.runs import storing
from fedapp.runs.examination import Examination
from fedapp.runs.storing import StoredModel
from fedapp.settings import Reading, Settings, SiteSettings
from fedapp.tables.summary import Summary

FAILED = 101
Reader = Callable[[Reading, bool], SiteData]  # the flag asks for rows to be read one by one
log = logging.getLogger(__name__)


class GuardedClient(SiteClient):
    cores = 0  # all

    def __init__(self, read: Reader, settings: SiteSettings, folder: Path) -> None:
        self.read = read
        self.settings = settings
        self.reading = settings.part(Reading)
        self.run_reading = self.reading
        self.as_offered = read(self.reading, bool(settings.max_epsilon))
        super().__init__(self.as_offered, lru_cache(maxsize=1)(OpenPlan.unpack), _secret(folder))
        self.folder = folder
        self.ledger = Ledger(folder)
        self.allows_single_updates = (
            settings.allow_single_updates and not settings.require_secure_aggregation
        )
        self.records: list[object] = []
        self.is_masked = False
        flower_client = self.to_client()
        self.app = client_app(lambda _: flower_client, is_trusted=False)

    def answer(self, message: Message) -> Message:
        """Nothing leaves without its line in the audit log, and no exception's text at all."""
        run_id = message.metadata.run_id
        self.records = []
        self.is_masked = False
        try:
            reply = self.app(message, Context(run_id, 0, {}, RecordDict(), {}))
        except Exception:
            log.exception("Failed to answer a message.")
            reply = Message(Error(FAILED, "the site's own log has the details"), reply_to=message)
        if reply.has_error() and reply.error.code == REFUSED:
            log.warning("Refused run %s: %s", run_id, reply.error.reason)
        log_reply(self.folder / "audit.jsonl", message, reply, self.records, self.is_masked)
        return reply

    def release(self, record: object) -> bytes:
        self.records.append(record)
        return super().release(record)

    def read_for(self, is_private: bool, task: str, time: str) -> None:
        own = self.reading
        self.run_reading = replace(own, task=own.task or task, time=own.time or time)
        self.data = self.read(self.run_reading, is_private)

    def fingerprint(self) -> bytes:
        """With a secret, the fingerprint cannot be used to test guesses at the table's content."""
        return hmac.digest(self.secret, super().fingerprint(), "sha256")

    def admit(self, greeting: Greeting, packed: bytes) -> None:
        terms.check_budget(greeting.privacy, self.settings, self.ledger.spent(name_of(packed)))
        terms.check_request(greeting, self.settings)
        if not greeting.splits_by_name:  # a run of format 1 may resume, but not begin
            terms.check_holdout(greeting, self.settings)
        terms.check_columns(greeting, self.settings, self.as_offered.table)
        self.read_for(bool(greeting.privacy.dp_epsilon), greeting.task, greeting.time)
        terms.check_rows(greeting, self.data.table, self.as_offered.table)
        super().admit(greeting, packed)

    def admit_call(self, call: Call, plan: Plan) -> None:
        request: Any = unpack(call.config[RECORD], Fitting if call.method == "fit" else Evaluation)
        planned = range(PROBE if plan.members else 1, plan.recipe.cycles + 1)
        if isinstance(request, Train | Visit) and request.cycle not in planned:
            raise RefusalError("The run asks for more cycles than it has planned.")
        if isinstance(request, Judge):  # which asks for a few rounded figures, and for no sum
            return
        keys = {}
        if MASKING in call.config and not isinstance(request, Visit):
            keys = unpack(call.config[MASKING], Masking).keys
        idle = request.idle if isinstance(request, Train) else ()
        contributors = {key for name, key in keys.items() if name not in idle}
        terms.check_hidden(plan.greeting.privacy, self.settings, len(contributors))
        self.is_masked = len(keys) > 1

    def admit_rows(self, greeting: Greeting, rows: int) -> None:
        if rows < greeting.min_count:
            raise RefusalError(
                "It would train on fewer than min-count rows of the run's classes. Check "
                "--classes and --min-count."
            )

    def spend_on_summary(self, greeting: Greeting, packed: bytes, summary: Summary) -> Summary:
        terms.check_holdout(greeting, self.settings)
        if not (privacy := greeting.privacy).hides("summaries"):
            return summary
        run = self._charge(
            greeting, packed, accounting.epsilon(accounting.summary_uses(privacy), privacy)
        )
        return self.ledger.once(run, "summary", Summary, summary)

    def spend(self, work: Work, step: str, kind: type[Noised], value: Noised) -> Noised:
        greeting = work.plan.greeting
        if not greeting.privacy.dp_epsilon:
            return value
        run = self._charge(greeting, work.opened.packed_greeting, greeting.privacy.dp_epsilon)
        self.ledger.hold_to(run, work.opened.packed)
        return self.ledger.once(run, step, kind, value)

    def keep(self, work: Work, weights: Array, rivals: Rivals | None) -> None:
        try:
            self._write_copy(work, weights, rivals)
        except Exception:
            if not work.plan.greeting.privacy.dp_epsilon:
                raise
            # That it failed would itself say something about the rows.
            log.exception("Failed to write this site's copy of the model.")

    def _charge(self, greeting: Greeting, packed: bytes, epsilon: float) -> str:
        run = name_of(packed)
        terms.check_budget(greeting.privacy, self.settings, self.ledger.spent(without=run))
        self.ledger.charge(run, epsilon, greeting.privacy.dp_delta)
        return run

    def _write_copy(self, work: Work, weights: Array, rivals: Rivals | None) -> None:
        """The site's own report has the exact results, even where they may not leave."""
        plan, task, test = work.plan, work.task, work.test
        outputs = work.test_outputs(weights, rivals or Rivals(), test)
        own = sums.profile_sums(task, outputs, test.targets, work.audit(weights, 1))
        scores = {way: task.scores(each, test.targets) for way, each in outputs.items()}
        prior = rivals.prior if rivals else None
        examination = Examination(scores, sums.verdict_of(own), {}, audit(own["audit"]), prior)
        parts = (self.run_reading, plan.greeting.holdout, plan.greeting.privacy, plan.network)
        values = {name: value for part in parts for name, value in vars(part).items()}
        offsets = {} if prior is None else {self.name: work.offset(weights, prior).tolist()}
        settings = Settings(**values, blend=bool(plan.members))
        contents = storing.model_files(StoredModel(work.opened.blend, weights, settings, offsets))
        contents[run_folder.REPORT] = site_report(self.name, task, examination).encode()
        # The same message again replaces its folder, but a check on a changed table does not.
        digest = hashlib.sha256(weights.tobytes() + self.fingerprint()).hexdigest()
        name = f"{datetime.now(UTC):%Y-%m-%d}-{digest[:12]}"
        files.write_folder(
            folder := self.folder / ("runs" if rivals else "checks") / name, contents
        )
        log.info("A model has been tested. It is in %s, with this site's report.", folder)


def _secret(folder: Path) -> bytes:
    if not (path := folder / "secret").exists():
        files.write(path, secrets.token_bytes(32), private=True)
    if len(secret := path.read_bytes()) != 32 or not any(secret):
        raise FedappError(f"{path} is damaged. Restore it, or delete it if no run is to resume.")
    return secret
