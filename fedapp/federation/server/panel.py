"""Some of a run's sites, which are asked about a model under one plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
from msgspec import structs
from torch import Tensor

from fedapp.arrays import Array, pack, unpack
from fedapp.federation.protocol import PLAN, RECORD, Call, Plan
from fedapp.federation.server.sums import Adder, Total
from fedapp.learning.blend import Blend
from fedapp.learning.rows import Rows
from fedapp.learning.tasks.base import Sums, Task
from fedapp.tables.schema import Schema

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Panel:
    adder: Adder
    packed_plan: bytes
    names: Sequence[str]
    prefix: str = ""  # sets its sums apart from another panel's

    @classmethod
    def of_training_sites(cls, adder: Adder) -> Self:
        return cls(adder, adder.state.plan, unpack(adder.state.plan, Plan).training_sites)

    def with_schema(self, schema: Schema) -> Self:
        return replace(self, packed_plan=pack(structs.replace(self.plan, schema=schema)))

    @cached_property
    def plan(self) -> Plan:
        return unpack(self.packed_plan, Plan)

    @cached_property
    def blend(self) -> Blend:
        return Blend.of(self.plan.schema, self.plan.network, self.plan.members)

    @property
    def task(self) -> Task:
        return self.blend.task

    @property
    def min_count(self) -> int:
        return 1 if self.adder.state.are_virtual else self.plan.greeting.min_count

    @property
    def no_rows(self) -> Rows:
        """A site's sums of these have the shapes that the server expects."""
        return Rows(np.empty((0, self.plan.schema.inputs), np.float32), self.task.no_targets())

    def no_outputs(self, weights: Array) -> Tensor:
        return self.blend.outputs(weights, self.no_rows.inputs)

    def call(self, request: object, weights: Array) -> Call:
        return Call("evaluate", {PLAN: self.packed_plan, RECORD: pack(request)}, weights)

    def total(self, quantity: str, request: object, weights: Array, like: Sums) -> Total:
        calls = dict.fromkeys(self.names, self.call(request, weights))
        return self.adder.total(self.prefix + quantity, calls, like)

    def total_over(
        self, first: Total, quantity: str, request: object, weights: Array, like: Sums
    ) -> Total | None:
        """Over the sites of a first sum, or not at all. Over others, the groups that were cut
        from it could be too small, and the two sums would give a site away."""
        calls = dict.fromkeys(first.verdicts, self.call(request, weights))
        return self.adder.total_over_all(self.prefix + quantity, calls, like)

    def ask_simulation(self, request: object, weights: Array, kind: type[Answer]) -> Answer:
        return self.adder.sites.ask_simulation(self.call(request, weights), kind)
