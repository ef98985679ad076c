"""A site: the one client that every engine runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from flwr.client import NumPyClient
from flwr.common import Config, NDArrays, Scalar

from fedapp.arithmetic import quick_arithmetic
from fedapp.arrays import Array, pack, unpack
from fedapp.errors import RefusalError
from fedapp.federation import messages
from fedapp.federation.messages import IDENTIFY, PLAN, RECORD, WEIGHT_RANGE, Greeting, Verdict
from fedapp.federation.workbench import Prepared, Workbench
from fedapp.learning.accounting import summary_noise, threshold_log_odds
from fedapp.learning.metrics import Scores, Tally, tally
from fedapp.learning.private import PrivateSteps, noised_tally
from fedapp.learning.selection import DivergedError
from fedapp.learning.training import Optimizer, train
from fedapp.randomness import generator
from fedapp.settings import Recipe
from fedapp.tables.noised import noised_summary
from fedapp.tables.splits import Split
from fedapp.tables.summary import Summary, summarise
from fedapp.tables.table import Table
from fedapp.version import __version__


@dataclass(frozen=True)
class Holding:
    """A site's rows, and how it holds some of them out."""

    name: str
    label: str
    table: Table
    split: Callable[..., Split]  # from a `Holdout`, and for format 1 the site's name
    origin: messages.Origin = "file"


class SiteClient(NumPyClient):
    def __init__(self, holding: Holding, workbench: Callable[[bytes], Workbench]) -> None:
        self.holding, self.workbench = holding, workbench
        self.name = holding.name
        self._prepared: Prepared | None = None

    @property
    def table(self) -> Table:
        return self.holding.table

    def fingerprint(self, is_private: bool) -> bytes:
        return self.table.digest

    def split(self, greeting: Greeting) -> Split:
        if greeting.splits_by_name and self.holding.origin != "partition":
            return self.holding.split(greeting.holdout, self.name)
        return self.holding.split(greeting.holdout)

    def get_properties(self, config: Config) -> dict[str, Scalar]:
        if IDENTIFY in config:
            request = unpack(config[IDENTIFY], messages.Identify)
            _check_version(request.version)
            identity = messages.Identity(self.name, self.fingerprint(request.is_private))
            return {RECORD: self.release(identity)}
        greeting = unpack(config[RECORD], Greeting)
        _check_version(greeting.version)
        self.admit(greeting)
        introduction = messages.Introduction(
            self.name,
            self.holding.label,
            self.holding.origin,
            self.fingerprint(bool(greeting.privacy.dp_epsilon)),
            self.summary(greeting),
        )
        return {RECORD: self.release(introduction)}

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        site, visit = self.prepare(config), unpack(config[RECORD], messages.Visit)
        plan, privacy = site.bench.plan, site.bench.plan.greeting.privacy
        if visit.cycle > plan.recipe.cycles:
            raise RefusalError("The run asks for more cycles than it has planned.")
        with quick_arithmetic():
            previous = parameters[0] if visit.previous is None else visit.previous
            judged = self._validate(site, previous) if visit.cycle > 1 else Tally()
            weights, steps = self.visit(site, parameters[0], visit.cycle, config)
            if not math.isfinite(weights @ weights):
                raise DivergedError
        if privacy.secure_aggregation:
            if np.abs(weights).max() > WEIGHT_RANGE:
                raise RefusalError(
                    f"A weight has passed {WEIGHT_RANGE:g}, which secure aggregation would clip. "
                    "Lower --learning-rate."
                )
            weights = weights.astype(np.float64)  # Flower quantises in the type that it is given
        rows = len(site.split.training if privacy.dp_epsilon else site.training)
        return (
            [weights],
            rows if plan.recipe.weighting == "rows" else 1,
            {RECORD: self.release(messages.Visited(judged, steps))},
        )

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        request = unpack(config[RECORD], messages.Evaluation)  # type: ignore[arg-type, var-annotated]
        with quick_arithmetic():
            if isinstance(request, messages.Pool):
                reply: object = self.pool(config, request.recipe)
            elif isinstance(request, messages.Validate):
                reply = self._validate(self.prepare(config), parameters[0])
            else:
                reply = self.verdict(self.prepare(config), parameters[0], request)
        return 0.0, 0, {RECORD: self.release(reply)}

    def release(self, record: object) -> bytes:
        """Every record that leaves the site passes through here."""
        return pack(record)

    def min_count(self, greeting: Greeting) -> int:
        """A user who splits up one table has seen all of it, so there is nothing to withhold."""
        return 1 if self.holding.origin == "partition" else greeting.min_count

    def admit(self, greeting: Greeting) -> None:
        if greeting.privacy.dp_epsilon and self.table.persons is not None:
            raise RefusalError(
                "Epsilon holds for one row, and with an id-column a person may have many. Keep "
                "one row for each person, and --drop that column."
            )

    def summary(self, greeting: Greeting) -> Summary:
        split, privacy = self.split(greeting), greeting.privacy
        if not privacy.hides("summaries"):
            return summarise(self.table, split, self.min_count(greeting))
        return noised_summary(
            self.table, split, summary_noise(privacy), threshold_log_odds(privacy)
        )

    def visit(
        self, site: Prepared, weights: Array, cycle: int, config: Config
    ) -> tuple[Array, int]:
        """The trained weights, and the number of steps that they took."""
        model, recipe, greeting = site.bench.model, site.bench.plan.recipe, site.bench.plan.greeting
        model.layers.weights[:] = weights
        correction = config.get("correction")
        optimizer = Optimizer(
            model,
            recipe,
            float(config.get("proximal_mu", 0)),
            np.frombuffer(correction, np.float32) if isinstance(correction, bytes) else None,
        )
        private = None
        if greeting.privacy.dp_epsilon:
            private = PrivateSteps.plan(len(site.split.training), recipe, greeting.privacy)
        rng = generator(greeting.holdout.seed, "visit", self.name, cycle)
        train(model, site.training, recipe, optimizer, cycle, rng, private)
        return model.layers.weights, optimizer.steps

    def verdict(self, site: Prepared, weights: Array, request: messages.Examine) -> Verdict:
        layers, greeting = site.bench.model.layers, site.bench.plan.greeting
        if greeting.privacy.hides("scores"):
            predicted = site.predict(weights, site.test)
            sums = noised_tally(predicted, site.test.labels, len(site.split.test), greeting.privacy)
            return Verdict(Scores.only(layers.classes, sums))
        if len(site.test) < self.min_count(greeting):
            return Verdict(Scores.only(layers.classes, Tally()))
        return site.examine(weights, request.alone, self.min_count(greeting))

    def pool(self, config: Config, recipe: Recipe) -> messages.Pooled:
        raise RefusalError("Only a simulation can pool rows.")

    def prepare(self, config: Config) -> Prepared:
        bench = self.workbench(config[PLAN])  # type: ignore[arg-type]
        if not self._prepared or self._prepared.bench is not bench:
            greeting = bench.plan.greeting
            self.admit(greeting)
            fingerprint = self.fingerprint(bool(greeting.privacy.dp_epsilon))
            if bench.plan.fingerprints.get(self.name) != fingerprint:
                raise RefusalError(
                    "Its data has changed since the run began. Restore it, and add --resume."
                )
            site = Prepared.encode(self.name, bench, self.table, self.split(greeting))
            if not (len(site.training) or greeting.privacy.dp_epsilon):
                raise RefusalError(
                    "It has no training row of the run's classes. Check --classes and --min-count."
                )
            self._prepared = site
        return self._prepared

    def _validate(self, site: Prepared, weights: Array) -> Tally:
        greeting, rows = site.bench.plan.greeting, site.validation
        if greeting.privacy.hides("scores") or len(rows) < self.min_count(greeting):
            return Tally()
        result = tally(site.predict(weights, rows), rows.labels)
        if not math.isfinite(result.loss):
            raise DivergedError
        return result


def _check_version(coordinators: str) -> None:
    if coordinators != __version__:
        raise RefusalError(
            f"It runs fedapp {__version__} and the coordinator {coordinators}. "
            "Install one version at both."
        )
