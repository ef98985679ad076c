"""A site's rows, encoded for one plan, and the work that is done on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Self

import numpy as np
import torch
from msgspec import Raw, Struct
from torch import Tensor

from fedapp.arrays import Array, unpack
from fedapp.errors import RefusalError
from fedapp.federation.protocol import Plan, Rivals
from fedapp.learning.adaptation import own_offset
from fedapp.learning.alone import OwnRows, train_alone
from fedapp.learning.blend import Blend
from fedapp.learning.optimizer import Stepping
from fedapp.learning.rows import Rows
from fedapp.learning.tasks.base import Task
from fedapp.learning.training import Job
from fedapp.learning.visits import visit
from fedapp.privacy.audit import NO_AUDIT, audit_sums, matched
from fedapp.privacy.dpsgd import PrivateSteps
from fedapp.randomness import generator
from fedapp.settings import Training
from fedapp.tables.breakdown import Breakdown
from fedapp.tables.encoding import Encoder
from fedapp.tables.splits import Split
from fedapp.tables.table import Table

# Inputs that fit in this many bytes are expanded once, and larger ones as they are used.
EXPANDED_BYTES = 256 << 20
ENOUGH_ROWS = 20_000  # at one site, for its offset


class _Packed(Struct):
    greeting: Raw


@dataclass(frozen=True)
class OpenPlan:
    """What follows from a plan. The sites in one process share it."""

    plan: Plan
    encoder: Encoder
    blend: Blend
    packed: bytes

    @classmethod
    def unpack(cls, packed: bytes) -> "OpenPlan":
        plan = unpack(packed, Plan)
        return cls(
            plan, Encoder(plan.schema), Blend.of(plan.schema, plan.network, plan.members), packed
        )

    @property
    def packed_greeting(self) -> bytes:
        return bytes(unpack(self.packed, _Packed).greeting)

    def usable_rows(self, table: Table, rows: Array) -> Rows:
        """Encoded, at one value a cell."""
        targets, is_usable = self.blend.task.targets(table, rows)
        return Rows(self.encoder.encode(table, rows[is_usable]), targets[is_usable])


@dataclass(frozen=True)
class Work:
    """Rows that the task cannot use, as of a class that the model lacks, are left out."""

    name: str
    opened: OpenPlan
    table: Table
    split: Split
    training: Rows
    validation: Rows
    test: Rows
    test_places: Array  # in the table
    min_count: int
    own_models: dict[Training, Array] = field(default_factory=dict)
    _outputs: dict[int, tuple[Array, Tensor]] = field(default_factory=dict)

    @classmethod
    def encode(
        cls, name: str, opened: OpenPlan, table: Table, split: Split, min_count: int
    ) -> Self:
        if name in opened.plan.held_out:
            # A noised summary has used up the budget of all but the test rows.
            is_noised = opened.plan.greeting.privacy.hides("scores")
            every = np.sort(np.concatenate([split.training, split.validation, split.test]))
            split = Split(every[:0], every[:0], split.test if is_noised else every)
        rows = np.concatenate(parts := [split.training, split.validation, split.test])
        targets, is_usable = opened.blend.task.targets(table, rows)
        rows, targets = rows[is_usable], targets[is_usable]
        features = opened.encoder.encode(table, rows)
        ends = [int(is_usable[:end].sum()) for end in accumulate(map(len, parts), initial=0)]
        is_small = table.rows * opened.encoder.inputs * 4 <= EXPANDED_BYTES
        training, validation, test = (
            Rows(features[span] if is_small else features.part(span), targets[span])
            for span in starmap(slice, pairwise(ends))
        )
        return cls(
            name, opened, table, split, training, validation, test, rows[ends[2] :], min_count
        )

    @property
    def task(self) -> Task:
        return self.opened.blend.task

    @property
    def plan(self) -> Plan:
        return self.opened.plan

    @property
    def weight(self) -> int:
        """In an average. Under differential privacy only the split's count of rows is public."""
        is_private = self.plan.greeting.privacy.dp_epsilon
        rows = (
            len(self.split.training)
            if is_private
            else self.told_rows(self.training, self.split.training)
        )
        return rows if self.plan.recipe.weighting == "rows" else 1

    def told_rows(self, usable: Rows, held: Array) -> int:
        """The summary has told how many rows are held. A few that are unusable stay untold."""
        return (
            len(held) if len(usable) and len(held) - len(usable) < self.min_count else len(usable)
        )

    def scorable(self, rows: Rows) -> Rows:
        """These rows, or none if scores of them may not leave."""
        if self.plan.greeting.privacy.hides("scores") or len(rows) < self.min_count:
            return Rows(rows.inputs[:0], rows.targets[:0])
        return rows

    def job(self, network: int, weights: Array, cycle: int, stepping: Stepping) -> Job:
        """`weights` are the whole blend's."""
        blend, recipe, greeting = self.opened.blend, self.plan.recipe, self.plan.greeting
        learner = blend.learners[network]
        weights = weights[blend.spans[network]]
        if not greeting.privacy.dp_epsilon:
            rng = generator(greeting.holdout.seed, "visit", self.name, cycle, *blend.names(network))
            return visit(learner, recipe, cycle, weights, self.training, rng, stepping)
        if blend.members:
            raise RefusalError("A blend cannot be trained under differential privacy.")
        private = PrivateSteps.plan(learner, len(self.split.training), recipe, greeting.privacy)
        return visit(learner, recipe, cycle, weights, self.training, private.rng, stepping, private)

    def outputs(self, weights: Array, rows: Rows) -> Tensor:
        """A finished model's. The last of each part is kept, as several messages ask about it."""
        if not any(rows is part for part in (*self._sample, self.validation, self.test)):
            return self.opened.blend.outputs(weights, rows.inputs)
        known = self._outputs.get(id(rows))
        if not (known and np.array_equal(known[0], weights)):
            known = weights, self.opened.blend.outputs(weights, rows.inputs)
            self._outputs[id(rows)] = known
        return known[1]

    def seen(self, weights: Array) -> tuple[Tensor, Array]:
        """The outputs and targets of the training and validation rows, or of enough of them."""
        outputs = torch.cat([self.outputs(weights, rows) for rows in self._sample], 1)
        return outputs, np.concatenate([rows.targets for rows in self._sample])

    @cached_property
    def _sample(self) -> list[Rows]:
        parts = (self.training, self.validation)
        rng = generator(0, "sample")
        share = min(ENOUGH_ROWS / max(sum(map(len, parts)), 1), 1)
        drawn = (np.flatnonzero(rng.random(len(rows)) < share) for rows in parts)
        return list(map(Rows.picked, parts, drawn))

    def offset(self, weights: Array, prior: float) -> Array:
        return own_offset(self.task, *self.seen(weights), prior)

    def test_outputs(self, weights: Array, rivals: Rivals, rows: Rows) -> dict[str, Tensor]:
        """By the way of training."""
        outputs = {"federated": (shared := self.outputs(weights, rows))}
        if rivals.prior is not None:
            outputs["adapted"] = (
                shared + torch.from_numpy(self.offset(weights, rivals.prior))[:, None]
            )
        if rivals.alone:
            train_own_models([self], rivals.alone)
            outputs["alone"] = self.opened.blend.outputs(self.own_models[rivals.alone], rows.inputs)
        return outputs

    def subgroups(self, by: Breakdown | None) -> tuple[Rows, Array]:
        """The test rows and each one's subgroup, or else the validation rows as one."""
        rows = self.scorable(self.test if by else self.validation)
        places = self.test_places[: len(rows)]
        return rows, by.subgroups(self.table, places) if by else np.zeros(len(rows), int)

    def audit(self, weights: Array, min_count: int) -> Array:
        task = self.task
        greeting = self.plan.greeting
        both = self.training, self.test
        rng = generator(greeting.holdout.seed, "audit", self.name)
        members, others = matched(task.strata(both[0].targets), task.strata(both[1].targets), rng)
        if not greeting.privacy.audit or len(members) < min_count:
            return NO_AUDIT
        trained = self.training.picked(members)
        losses = [
            task.row_losses(self.outputs(weights, r), r.targets) for r in (trained, self.test)
        ]
        return audit_sums(losses[0], losses[1][others])


def train_own_models(sites: Sequence[Work], request: Training) -> None:
    """Those that are not trained yet. A site without rows gets weights of zero."""
    if not (due := [site for site in sites if request not in site.own_models]):
        return
    opened = due[0].opened
    seed = opened.plan.greeting.holdout.seed
    able = [OwnRows(site.name, site.training, site.validation) for site in due if site.training]
    models = train_alone(opened.blend, request, seed, able)
    trained = {site.name: weights for site, (weights, _) in zip(able, models, strict=True)}
    nothing = np.zeros(opened.blend.size + len(opened.blend.members), np.float32)
    for site in due:
        site.own_models[request] = trained.get(site.name, nothing)
