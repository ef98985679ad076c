"""A plan made ready for work: its model, and a site's rows in its encoding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import Self

import numpy as np

from fedapp.arrays import Array, unpack
from fedapp.federation.messages import Plan, Verdict
from fedapp.learning.audit import audit_counts
from fedapp.learning.layers import Layers
from fedapp.learning.metrics import score
from fedapp.learning.mlp import MLP
from fedapp.learning.recipe import complete
from fedapp.learning.rows import Rows
from fedapp.learning.selection import Selection
from fedapp.learning.training import train_alone
from fedapp.randomness import generator
from fedapp.settings import Recipe
from fedapp.tables.encoding import Encoder, recode
from fedapp.tables.splits import Split
from fedapp.tables.table import Table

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

    def train_alone(self, training: Rows, validation: Rows, recipe: Recipe, name: str) -> Selection:
        """Leave in `model` the weights that these rows give by themselves."""
        seed = self.plan.greeting.holdout.seed
        self.model.layers.initialise(generator(seed, "weights"))
        recipe = complete(recipe, len(training))
        return train_alone(self.model, training, validation, recipe, generator(seed, "alone", name))


def workbench_cache() -> Callable[[bytes], Workbench]:
    return lru_cache(maxsize=1)(Workbench.unpack)


@dataclass(frozen=True)
class Prepared:
    """A site's rows, encoded for one plan. Rows of a class that the model lacks are left out."""

    name: str
    bench: Workbench
    split: Split
    training: Rows
    validation: Rows
    test: Rows

    @classmethod
    def encode(cls, name: str, bench: Workbench, table: Table, split: Split) -> Self:
        rows = np.concatenate(parts := [split.training, split.validation, split.test])
        labels = recode(table.labels, rows, bench.plan.schema.classes)
        is_known = labels >= 0
        features, labels = bench.encoder.encode(table, rows[is_known]), labels[is_known]
        ends = [int(is_known[:end].sum()) for end in accumulate(map(len, parts), initial=0)]
        is_small = table.rows * bench.encoder.inputs * 4 <= EXPANDED_BYTES
        encoded = (
            Rows(features[span] if is_small else features.part(span), labels[span])
            for span in starmap(slice, pairwise(ends))
        )
        return cls(name, bench, split, *encoded)

    def predict(self, weights: Array, rows: Rows) -> Array:
        self.bench.model.layers.weights[:] = weights
        return self.bench.model.layers.log_probabilities(rows.inputs)

    def examine(self, weights: Array, own_recipe: Recipe | None, min_count: int) -> Verdict:
        """The exact results, whether or not they may leave the site."""
        layers, greeting, test = self.bench.model.layers, self.bench.plan.greeting, self.test
        federated, audit = self.predict(weights, test), None
        if greeting.privacy.audit:
            rng = generator(greeting.holdout.seed, "audit", self.name)
            audit = audit_counts(layers, self.training, test, rng)
            audit = audit if audit.counts.sum() >= 2 * min_count else None
        if own_recipe is None or not len(self.training):
            return Verdict(score(federated, test.labels), audit=audit)
        own = self.bench.train_alone(self.training, self.validation, own_recipe, self.name)
        alone = self.predict(own.weights, test)
        federated_right, alone_right = (p.argmax(axis=1) == test.labels for p in (federated, alone))
        return Verdict(
            score(federated, test.labels),
            score(alone, test.labels),
            only_federated_right=int((federated_right & ~alone_right).sum()),
            only_alone_right=int((alone_right & ~federated_right).sum()),
            audit=audit,
        )
