"""A site: the one client that every engine runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise, starmap

import numpy as np
from flwr.client import NumPyClient
from flwr.common import Config, NDArrays, Scalar

from fedapp.arithmetic import quick_arithmetic
from fedapp.arrays import Array, pack, unpack
from fedapp.errors import RefusalError
from fedapp.federation import messages
from fedapp.federation.messages import PLAN, RECORD, WEIGHT_RANGE, Greeting, Plan, Verdict
from fedapp.learning.accounting import summary_noise
from fedapp.learning.audit import audit_counts
from fedapp.learning.layers import Layers
from fedapp.learning.metrics import Scores, Tally, score, tally
from fedapp.learning.mlp import MLP
from fedapp.learning.private import PrivateSteps, noised_tally
from fedapp.learning.recipe import complete, rate_at
from fedapp.learning.rows import Rows
from fedapp.learning.selection import DivergedError, Selection
from fedapp.learning.training import Optimizer, train, train_alone
from fedapp.randomness import generator
from fedapp.settings import Holdout, Recipe
from fedapp.tables.encoding import Encoder, recode
from fedapp.tables.noised import noised_summary
from fedapp.tables.splits import Split
from fedapp.tables.summary import Summary, summarise
from fedapp.tables.table import Table
from fedapp.version import __version__

# Inputs that fit in this many bytes are expanded once, and larger ones as they are used.
EXPANDED_BYTES = 256 << 20


@dataclass(frozen=True)
class Workbench:
    """What follows from a plan. The sites in one process share it, as they work in turn."""

    plan: Plan
    encoder: Encoder
    model: MLP

    @classmethod
    def unpack(cls, packed: bytes) -> "Workbench":
        plan = unpack(packed, Plan)
        encoder = Encoder(plan.schema)
        return cls(
            plan, encoder, MLP(Layers(encoder.inputs, len(plan.schema.classes), plan.network))
        )


def workbench_cache() -> Callable[[bytes], Workbench]:
    return lru_cache(maxsize=1)(Workbench.unpack)


@dataclass(frozen=True)
class Holding:
    """A site's rows, and its terms for them."""

    name: str
    label: str
    table: Table
    split: Callable[[Holdout], Split]
    origin: messages.Origin = "file"


@dataclass(frozen=True)
class Prepared:
    """A site's rows, encoded for one plan. Rows of a class that the model lacks are left out."""

    bench: Workbench
    split: Split
    training: Rows
    validation: Rows
    test: Rows


class SiteClient(NumPyClient):
    def __init__(self, holding: Holding, workbench: Callable[[bytes], Workbench]) -> None:
        self.holding, self.workbench = holding, workbench
        self.name, self.table, self.fingerprint = holding.name, holding.table, holding.table.digest
        self._prepared: Prepared | None = None

    def get_properties(self, config: Config) -> dict[str, Scalar]:
        greeting, holding = unpack(config[RECORD], Greeting), self.holding
        self.admit(greeting)
        summary = self.summary(greeting)
        introduction = messages.Introduction(
            self.name, holding.label, holding.origin, self.fingerprint, summary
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
        if not np.isfinite(weights).all():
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
            {
                RECORD: self.release(messages.Visited(judged)),
                "summed_rates": steps * rate_at(plan.recipe, visit.cycle),
            },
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
        if greeting.version != __version__:
            raise RefusalError(
                f"It runs fedapp {__version__} and the coordinator {greeting.version}. "
                "Install one version at both."
            )
        if greeting.privacy.dp_epsilon and self.table.persons is not None:
            raise RefusalError(
                "Epsilon holds for one row, and with an id-column a person may have many. Keep "
                "one row for each person, and --drop that column."
            )

    def summary(self, greeting: Greeting) -> Summary:
        split, privacy = self.holding.split(greeting.holdout), greeting.privacy
        if not privacy.hides("summaries"):
            return summarise(self.table, split, self.min_count(greeting))
        # That chance counts 1 + exp(epsilon) times towards the half of delta that is kept for it.
        log_odds = np.log(2 / privacy.dp_delta) + np.logaddexp(0, privacy.dp_epsilon)
        return noised_summary(self.table, split, summary_noise(privacy), log_odds)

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
        """What may leave the site of `examine`."""
        layers, greeting = site.bench.model.layers, site.bench.plan.greeting
        if greeting.privacy.hides("scores"):
            layers.weights[:] = weights
            predicted = layers.log_probabilities(site.test.inputs)
            sums = noised_tally(predicted, site.test.labels, len(site.split.test), greeting.privacy)
            return Verdict(Scores.only(layers.classes, sums))
        if len(site.test) < self.min_count(greeting):
            return Verdict(Scores.only(layers.classes, Tally()))
        return self.examine(site, weights, request)

    def examine(self, site: Prepared, weights: Array, request: messages.Examine) -> Verdict:
        layers, greeting, test = site.bench.model.layers, site.bench.plan.greeting, site.test
        layers.weights[:] = weights
        federated = layers.log_probabilities(test.inputs)
        audit = None
        if greeting.privacy.audit:
            rng = generator(greeting.holdout.seed, "audit", self.name)
            audit = audit_counts(layers, site.training, test, rng)
            audit = audit if audit.counts.sum() >= 2 * self.min_count(greeting) else None
        if request.alone is None or not len(site.training):
            return Verdict(score(federated, test.labels), audit=audit)
        own_model(site.bench, site.training, site.validation, request.alone, self.name)
        alone = layers.log_probabilities(test.inputs)
        federated_right, alone_right = (p.argmax(axis=1) == test.labels for p in (federated, alone))
        return Verdict(
            score(federated, test.labels),
            score(alone, test.labels),
            only_federated_right=int((federated_right & ~alone_right).sum()),
            only_alone_right=int((alone_right & ~federated_right).sum()),
            audit=audit,
        )

    def pool(self, config: Config, recipe: Recipe) -> messages.Pooled:
        raise RefusalError("Only a simulation can pool rows.")

    def prepare(self, config: Config) -> Prepared:
        bench = self.workbench(config[PLAN])  # type: ignore[arg-type]
        if not self._prepared or self._prepared.bench is not bench:
            greeting = bench.plan.greeting
            self.admit(greeting)
            if bench.plan.fingerprints.get(self.name) != self.fingerprint:
                raise RefusalError(
                    "Its data has changed since the run began. Restore it, and add --resume."
                )
            split = self.holding.split(greeting.holdout)
            parts = self._encode(bench, [split.training, split.validation, split.test])
            if not (len(parts[0]) or greeting.privacy.dp_epsilon):
                raise RefusalError(
                    "It has no training row of the run's classes. Check --classes and --min-count."
                )
            self._prepared = Prepared(bench, split, *parts)
        return self._prepared

    def _validate(self, site: Prepared, weights: Array) -> Tally:
        layers, greeting, rows = site.bench.model.layers, site.bench.plan.greeting, site.validation
        if greeting.privacy.hides("scores") or len(rows) < self.min_count(greeting):
            return Tally()
        layers.weights[:] = weights
        result = tally(layers.log_probabilities(rows.inputs), rows.labels)
        if not np.isfinite(result.loss):
            raise DivergedError
        return result

    def _encode(self, bench: Workbench, parts: list[Array]) -> list[Rows]:
        rows = np.concatenate(parts)
        labels = recode(self.table.labels, rows, bench.plan.schema.classes)
        is_known = labels >= 0
        features, labels = bench.encoder.encode(self.table, rows[is_known]), labels[is_known]
        ends = [int(is_known[:end].sum()) for end in accumulate(map(len, parts), initial=0)]
        is_small = self.table.rows * bench.encoder.inputs * 4 <= EXPANDED_BYTES
        return [
            Rows(features[span] if is_small else features.part(span), labels[span])
            for span in starmap(slice, pairwise(ends))
        ]


def own_model(
    bench: Workbench, training: Rows, validation: Rows, recipe: Recipe, name: str
) -> Selection:
    """Leave in the workbench the model that these rows give by themselves."""
    seed = bench.plan.greeting.holdout.seed
    bench.model.layers.initialise(generator(seed, "weights"))
    recipe = complete(recipe, len(training))
    return train_alone(bench.model, training, validation, recipe, generator(seed, "alone", name))
