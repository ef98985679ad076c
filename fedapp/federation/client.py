"""A site: the one client that every engine runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from flwr.client import NumPyClient
from flwr.common import Config, NDArrays, Scalar

from fedapp.arithmetic import quick_arithmetic
from fedapp.arrays import Array, pack, unpack
from fedapp.errors import RefusalError
from fedapp.federation import messages
from fedapp.federation.messages import PLAN, RECORD, Greeting, Plan
from fedapp.learning.layers import Layers
from fedapp.learning.metrics import Tally, score, tally
from fedapp.learning.mlp import MLP
from fedapp.learning.recipe import complete, rate_at
from fedapp.learning.rows import Rows
from fedapp.learning.selection import DivergedError, Selection
from fedapp.learning.training import Optimizer, train, train_alone
from fedapp.randomness import generator
from fedapp.settings import Holdout, Recipe
from fedapp.tables.encoding import Encoder, recode
from fedapp.tables.splits import Split
from fedapp.tables.summary import summarise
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


class SiteClient(NumPyClient):
    def __init__(self, holding: Holding, workbench: Callable[[bytes], Workbench]) -> None:
        self.holding, self.workbench = holding, workbench
        self.name, self.table, self.fingerprint = holding.name, holding.table, holding.table.digest
        self._encoded: tuple[Workbench, list[Rows]] | None = None

    def get_properties(self, config: Config) -> dict[str, Scalar]:
        greeting, holding = unpack(config[RECORD], Greeting), self.holding
        self.admit(greeting)
        summary = summarise(self.table, holding.split(greeting.holdout), self.min_count(greeting))
        introduction = messages.Introduction(
            self.name, holding.label, holding.origin, self.fingerprint, summary
        )
        return {RECORD: self.release(introduction)}

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        bench, (training, validation, _) = self.prepare(config)
        visit, model, recipe = (
            unpack(config[RECORD], messages.Visit),
            bench.model,
            bench.plan.recipe,
        )
        with quick_arithmetic():
            previous = parameters[0] if visit.previous is None else visit.previous
            judged = self._validate(bench, previous, validation) if visit.cycle > 1 else Tally()
            model.layers.weights[:] = parameters[0]
            correction = config.get("correction")
            optimizer = Optimizer(
                model,
                recipe,
                float(config.get("proximal_mu", 0)),
                np.frombuffer(correction, np.float32) if isinstance(correction, bytes) else None,
            )
            rng = generator(bench.plan.greeting.holdout.seed, "visit", self.name, visit.cycle)
            train(model, training, recipe, optimizer, visit.cycle, rng)
        if not np.isfinite(model.layers.weights).all():
            raise DivergedError
        return (
            [model.layers.weights],
            len(training) if recipe.weighting == "rows" else 1,
            {
                RECORD: self.release(messages.Visited(judged)),
                "summed_rates": optimizer.steps * rate_at(recipe, visit.cycle),
            },
        )

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        request = unpack(config[RECORD], messages.Evaluation)  # type: ignore[arg-type, var-annotated]
        with quick_arithmetic():
            if isinstance(request, messages.Pool):
                return 0.0, 0, {RECORD: self.release(self.pool(config, request.recipe))}
            bench, (_, validation, _) = self.prepare(config)
            if isinstance(request, messages.Validate):
                return (
                    0.0,
                    0,
                    {RECORD: self.release(self._validate(bench, parameters[0], validation))},
                )
            return 0.0, 0, {RECORD: self.release(self.examine(config, parameters[0], request))}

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

    def pool(self, config: Config, recipe: Recipe) -> messages.Pooled:
        raise RefusalError("Only a simulation can pool rows.")

    def examine(
        self, config: Config, weights: Array, request: messages.Examine
    ) -> messages.Verdict:
        bench, (training, validation, test) = self.prepare(config)
        if len(test) < self.min_count(bench.plan.greeting):
            test = Rows(test.inputs[:0], test.labels[:0])
        bench.model.layers.weights[:] = weights
        federated = bench.model.layers.log_probabilities(test.inputs)
        if request.alone is None or not len(test):
            return messages.Verdict(score(federated, test.labels))
        own_model(bench, training, validation, request.alone, self.name)
        alone = bench.model.layers.log_probabilities(test.inputs)
        federated_right, alone_right = (p.argmax(axis=1) == test.labels for p in (federated, alone))
        return messages.Verdict(
            score(federated, test.labels),
            score(alone, test.labels),
            only_federated_right=int((federated_right & ~alone_right).sum()),
            only_alone_right=int((alone_right & ~federated_right).sum()),
        )

    def _validate(self, bench: Workbench, weights: Array, rows: Rows) -> Tally:
        model = bench.model
        if len(rows) < self.min_count(bench.plan.greeting):
            return Tally()
        model.layers.weights[:] = weights
        result = tally(model.layers.log_probabilities(rows.inputs), rows.labels)
        if not np.isfinite(result.loss):
            raise DivergedError
        return result

    def prepare(self, config: Config) -> tuple[Workbench, list[Rows]]:
        """The training, validation and test rows, encoded once for each plan."""
        bench = self.workbench(config[PLAN])  # type: ignore[arg-type]
        if not self._encoded or self._encoded[0] is not bench:
            self.admit(bench.plan.greeting)
            if bench.plan.fingerprints.get(self.name) != self.fingerprint:
                raise RefusalError(
                    "Its data has changed since the run began. Restore it, and add --resume."
                )
            split = self.holding.split(bench.plan.greeting.holdout)
            parts = [
                self._encode(bench, rows) for rows in (split.training, split.validation, split.test)
            ]
            if not len(parts[0]):
                raise RefusalError(
                    "It has no training row of the run's classes. Check --classes and --min-count."
                )
            self._encoded = bench, parts
        return self._encoded

    def _encode(self, bench: Workbench, rows: Array) -> Rows:
        labels = recode(self.table.labels, rows, bench.plan.schema.classes)
        features = bench.encoder.encode(self.table, rows[labels >= 0])
        is_small = self.table.rows * bench.encoder.inputs * 4 <= EXPANDED_BYTES
        return Rows(features[:] if is_small else features, labels[labels >= 0])


def own_model(
    bench: Workbench, training: Rows, validation: Rows, recipe: Recipe, name: str
) -> Selection:
    """Leave in the workbench the model that these rows give by themselves."""
    seed = bench.plan.greeting.holdout.seed
    bench.model.layers.initialise(generator(seed, "weights"))
    recipe = complete(recipe, len(training))
    return train_alone(bench.model, training, validation, recipe, generator(seed, "alone", name))
