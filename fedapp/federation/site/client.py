"""A site: the one client that every engine runs.

`fit_together` answers for any number of sites with stacks of networks. A real site is the same with
only itself in each stack.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
from flwr.client import NumPyClient
from flwr.common import Config, NDArrays, Scalar
from msgspec import structs

from fedapp.arrays import Array, pack, unpack
from fedapp.errors import RefusalError
from fedapp.federation import protocol, sums
from fedapp.federation.protocol import GREETING, MASKING, PLAN, RECORD, Call, Greeting, Reply
from fedapp.federation.site.answers import own_sums
from fedapp.federation.site.data import SiteData
from fedapp.federation.site.together import train_together, validate_together
from fedapp.federation.site.work import OpenPlan, Work, train_own_models
from fedapp.learning.cores import computing
from fedapp.learning.selection import DivergedError
from fedapp.learning.tasks.base import Sums, Tally
from fedapp.privacy.accounting import summary_noise, threshold_log_odds
from fedapp.privacy.audit import NO_AUDIT
from fedapp.privacy.dpsgd import noised_tally
from fedapp.privacy.masks import Masker
from fedapp.tables.noised import noised_summary
from fedapp.tables.splits import Split
from fedapp.tables.summary import Summary, summarise
from fedapp.version import __version__

Noised = TypeVar("Noised")


class SiteClient(NumPyClient):
    """A simulated site as it is. `GuardedClient` adds a real site's terms and records."""

    cores = 1  # since Ray has a process on each
    allows_single_updates = True

    def __init__(
        self, data: SiteData, open_plan: Callable[[bytes], OpenPlan], secret: bytes
    ) -> None:
        self.data = data
        self.name = data.name
        self.open_plan = open_plan
        self.secret = secret
        self._work: Work | None = None

    # Flower's calls

    def get_properties(self, config: Config) -> dict[str, Scalar]:
        if GREETING in config:
            return {RECORD: self.release(self._introduce(config[GREETING]))}
        request = unpack(config[RECORD], protocol.Question)
        if isinstance(request, protocol.Unlock):
            return {
                RECORD: self.release(protocol.Seal(self.masker.seal(request.nonce, request.key)))
            }
        _check_version(request.version)
        self.read_for(request.is_private, request.task, request.time)
        identity = protocol.Identity(self.name, self.fingerprint(), self.masker.public_key)
        return {RECORD: self.release(identity)}

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """The row count is in the record, where a sum can mask it."""
        with computing(self.cores):
            ((_, reply),) = fit_together([self], [Call("fit", config, parameters[0])])
        return reply.arrays, 0, {RECORD: reply.record}

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        with computing(self.cores):
            ((_, reply),) = evaluate_together([self], [Call("evaluate", config, parameters[0])])
        return 0.0, 0, {RECORD: reply.record}

    # What a real site does otherwise

    def read_for(self, is_private: bool, task: str, time: str) -> None:
        """A simulation has read its tables for its own run already."""

    def fingerprint(self) -> bytes:
        return self.data.table.digest

    def admit(self, greeting: Greeting, packed: bytes) -> None:
        if greeting.privacy.dp_epsilon and self.data.table.persons is not None:
            raise RefusalError(
                "Epsilon holds for one row, and with an id-column a person may have many. Keep "
                "one row for each person, and --drop that column."
            )

    def admit_call(self, call: Call, plan: protocol.Plan) -> None:
        """Before any work on weights."""

    def admit_rows(self, greeting: Greeting, rows: int) -> None:
        """For the training rows that are left once the plan's classes are known."""
        if not rows:
            raise RefusalError(
                "It has no training row of the run's classes. Check --classes and --min-count."
            )

    def spend_on_summary(self, greeting: Greeting, packed: bytes, summary: Summary) -> Summary:
        return summary

    def spend(self, work: Work, step: str, kind: type[Noised], value: Noised) -> Noised:
        """What may leave for this step of a private run."""
        return value

    def keep(self, work: Work, weights: Array, rivals: protocol.Rivals | None) -> None:
        """A run's final model has come or, without `rivals`, one that it is to judge."""

    def simulate(self, call: Call, request: protocol.Simulated) -> object:
        raise RefusalError("Only a simulation can pool rows, or hand out a site's offset.")

    def release(self, record: object) -> bytes:
        """Every record that leaves the site passes through here."""
        return pack(record)

    # The answers

    @cached_property
    def masker(self) -> Masker:
        return Masker(self.name, self.secret)

    def min_count(self, greeting: Greeting) -> int:
        """A user who splits up one table has seen all of it, so there is nothing to withhold."""
        return 1 if self.data.origin == "partition" else greeting.min_count

    def split(self, greeting: Greeting) -> Split:
        return self.data.split(greeting.holdout, greeting.splits_by_name)

    def summary(self, greeting: Greeting) -> Summary:
        table = self.data.table
        split = self.split(greeting)
        privacy = greeting.privacy
        if not privacy.hides("summaries"):
            return summarise(table, split, self.min_count(greeting))
        return noised_summary(table, split, summary_noise(privacy), threshold_log_odds(privacy))

    def _introduce(self, packed: Any) -> protocol.Introduction:
        greeting = unpack(packed, Greeting)
        _check_version(greeting.version)
        self.admit(greeting, packed)
        summary = self.spend_on_summary(greeting, packed, self.summary(greeting))
        return protocol.Introduction(
            self.name, self.data.label, self.data.origin, self.fingerprint(), summary,
            self.masker.public_key, self.allows_single_updates,
        )  # fmt: skip

    def prepare(self, call: Call) -> Work:
        opened = self.open_plan(call.config[PLAN])
        self.admit_call(call, opened.plan)
        if not self._work or self._work.opened is not opened:
            greeting = opened.plan.greeting
            self.admit(greeting, opened.packed_greeting)
            if opened.plan.fingerprints.get(self.name) != self.fingerprint():
                raise RefusalError(
                    "Its data has changed since the run began. Restore it, and add --resume."
                )
            work = Work.encode(
                self.name, opened, self.data.table, self.split(greeting), self.min_count(greeting)
            )
            if not (greeting.privacy.dp_epsilon or self.name in opened.plan.held_out):
                self.admit_rows(greeting, len(work.training))
            self._work = work
        return self._work

    def profile(self, work: Work, call: Call, request: protocol.Profile) -> Reply:
        if request.is_final:
            self.keep(work, call.weights, request.rivals)
        own, verdict = self._tested(work, call.weights, request.rivals, audits=request.is_final)
        return self.share(work, call, own, verdict=verdict)

    def judge(self, work: Work, weights: Array) -> protocol.Verdict:
        self.keep(work, weights, None)
        _, verdict = self._tested(work, weights, protocol.Rivals(), audits=False)
        test = work.scorable(work.test)
        outputs = work.outputs(weights, test)
        measures = sums.own_measures(work.task, outputs, test.targets, work.min_count)
        return structs.replace(verdict, measures=measures)

    def _tested(
        self, work: Work, weights: Array, rivals: protocol.Rivals, audits: bool
    ) -> tuple[Sums, protocol.Verdict]:
        """Its part of the test sums, and what it says of itself."""
        privacy = work.plan.greeting.privacy
        if privacy.hides("scores"):
            outputs = work.outputs(weights, work.test)
            rows = len(work.split.test)
            tally = noised_tally(work.task, outputs, work.test.targets, rows, privacy)
            tally = self.spend(work, "verdict", Tally, tally)
            return sums.noised_sums(tally), protocol.Verdict({"federated": tally})
        test = work.scorable(work.test)
        audit = work.audit(weights, work.min_count) if audits and len(test) else NO_AUDIT
        each = work.test_outputs(weights, rivals, test)
        own = sums.profile_sums(work.task, each, test.targets, audit, work.min_count)
        return own, sums.own_verdict(own, work.told_rows(test, work.split.test), work.min_count)

    def share(
        self,
        work: Work,
        call: Call,
        own: Sums,
        update: Array | None = None,
        verdict: protocol.Verdict | None = None,
    ) -> Reply:
        """Every sum leaves the site through here."""
        numbers = sums.encode(own)
        arrays = [] if update is None else [update]
        sealed_locks = {}
        if MASKING in call.config:
            masking = unpack(call.config[MASKING], protocol.Masking)
            sealed_locks = self.masker.mask([numbers, *arrays], masking.nonce, masking.keys)
        return Reply(self.release(protocol.Share(numbers, sealed_locks, verdict)), arrays)


def fit_together(sites: Sequence[SiteClient], calls: Sequence[Call]) -> Iterator[tuple[int, Reply]]:
    """Each site's position and reply, in any order. The calls are one round's."""
    works = [site.prepare(call) for site, call in zip(sites, calls, strict=True)]
    request = unpack(calls[0].config[RECORD], protocol.Fitting)
    opened = works[0].opened
    is_summed = isinstance(request, protocol.Train)
    idle = request.idle if is_summed else ()

    @cache  # when the first site has trained, so that no core waits for it
    def tallies() -> list[list[Tally]]:
        if is_summed and request.validates:
            return validate_together(works, calls[0].weights, request.networks)
        return [[Tally()] * len(request.networks)] * len(sites)

    def share(index: int, update: Array, rows: int) -> Reply:
        own = sums.cycle_sums(tallies()[index], rows)
        return sites[index].share(works[index], calls[index], own, update)

    busy = []
    for index, site in enumerate(sites):
        if site.name in idle:
            size = sums.update_size(opened.blend, request.networks)
            yield index, share(index, np.zeros(size, np.int64), 0)
        else:
            busy.append(index)
    visits = train_together([works[i] for i in busy], [calls[i] for i in busy], request)
    for position, update, steps in visits:
        index = busy[position]
        site, work = sites[index], works[index]
        update, steps = site.spend(
            work, f"cycle-{request.cycle}", tuple[np.ndarray, int], (update, steps)
        )
        if is_summed:
            encoded = sums.encode_update(update, work.weight, len(opened.plan.fingerprints))
            yield index, share(index, encoded, work.weight)
        elif np.isfinite(update @ update):
            yield index, Reply(site.release(protocol.Visited(work.weight, steps)), [update])
        else:
            raise DivergedError


def evaluate_together(
    sites: Sequence[SiteClient], calls: Sequence[Call]
) -> Iterator[tuple[int, Reply]]:
    works = [site.prepare(call) for site, call in zip(sites, calls, strict=True)]
    request = unpack(calls[0].config[RECORD], protocol.Evaluation)
    opened = works[0].opened
    if isinstance(request, protocol.Validate):
        tallies = validate_together(works, calls[0].weights, request.networks)
    is_exact = not opened.plan.greeting.privacy.hides("scores")
    if isinstance(request, protocol.Profile) and request.rivals.alone and is_exact:
        train_own_models(works, request.rivals.alone)
    for index, (site, work, call) in enumerate(zip(sites, works, calls, strict=True)):
        match request:
            case protocol.Validate():
                yield index, site.share(work, call, sums.cycle_sums(tallies[index]))
            case protocol.Profile():
                yield index, site.profile(work, call, request)
            case protocol.Judge():
                yield index, Reply(site.release(site.judge(work, call.weights)))
            case protocol.Pool() | protocol.Boost() | protocol.Offsets():
                yield index, Reply(site.release(site.simulate(call, request)))
            case _:
                own = own_sums(work, call.weights, request, site.secret)
                yield index, site.share(work, call, own)


def _check_version(coordinators: str) -> None:
    if coordinators != __version__:
        raise RefusalError(
            f"It runs fedapp {__version__} and the coordinator {coordinators}. "
            "Install one version at both."
        )
