"""How a run trains: what a user asked for, and what `defaults.py` has chosen for the rest."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

FEWEST_VALIDATION_ROWS = 20  # with fewer, a choice would be chance
MOST_DECAY = 0.05  # of an L2 penalty that grows as rows get fewer
Positive = Annotated[int, Meta(ge=1)]


class Pace(Struct, frozen=True):
    """How many steps a site takes, so that each row counts alike. In parallel all take the same
    number, on batches that grow with their rows. In a chain, the steps grow with the rows."""

    steps: Annotated[int, Meta(ge=1, le=100_000)]  # of each visit or, in a chain, of a whole cycle
    sampled: Annotated[float, Meta(gt=0, le=1)]  # the share of the rows that a cycle needs
    rows: Positive  # of all sites
    is_chain: bool = False

    def visit(self, rows: int, smallest_batch: int) -> tuple[int, int, float]:
        """A site's steps, their batch size, and the factor on the rate that makes up for rounding.

        >>> Pace(32, 1.0, 6400, is_chain=True).visit(500, 32)
        (2, 256, 1.25)
        """
        exact = self.steps * (min(rows / self.rows, 1) if self.is_chain else 1)
        steps = max(round(exact), 1)
        return (
            steps,
            max(32 * round(rows * self.sampled / steps / 32), smallest_batch),
            exact / steps,
        )


class Recipe(Struct, frozen=True, kw_only=True):
    """The settings of `Training`, with nothing left open."""

    cycles: Annotated[int, Meta(ge=1, le=100_000)]
    local_epochs: Annotated[int, Meta(ge=1, le=1000)]
    batch_size: Positive
    optimizer: Literal["sgd", "adam"]
    learning_rate: Annotated[float, Meta(ge=0)]
    decay: Literal["cosine", "none"]
    weight_decay: Annotated[float, Meta(ge=0)]
    max_gradient: Annotated[float, Meta(ge=0)]
    weighting: Literal["rows", "equal"]
    early_stopping: bool
    patience: Positive
    earliest_stop: Annotated[int, Meta(ge=0)] = 0  # the cycles that every network gets
    server_momentum: float = 0.0
    pace: Pace | None = None  # in place of epochs of one batch size

    def rate_at(self, cycle: int) -> float:
        if self.decay == "none":
            return self.learning_rate
        return self.learning_rate * (1 + math.cos(math.pi * (cycle - 1) / self.cycles)) / 2
