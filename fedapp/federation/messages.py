"""Everything that passes between the server and a site.

| Flower call      | the server sends           | the site replies                       |
|------------------|----------------------------|----------------------------------------|
| `get_properties` | `Greeting`                 | `Introduction`, with its `Summary`     |
| `get_properties` | `Identify`                 | `Identity`                             |
| `fit`            | weights, `Plan`, `Visit`   | its new weights and row count, `Visited` |
| `evaluate`       | weights, `Plan`, `Validate`| `Tally`                                |
| `evaluate`       | weights, `Plan`, `Examine` | `Verdict`                              |

With secure aggregation the weights leave masked, among Flower's own SecAgg+ messages. With
differential privacy the summary and the weights are noised, no validation score leaves, and the
verdict is one noised `Tally`.

A site keeps nothing between messages that it cannot work out again, so any of them can be sent
twice, or to a site that has just restarted.
"""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from fedapp.learning.metrics import Count, Counts, Scores, Tally
from fedapp.settings import Holdout, Network, Privacy, Recipe
from fedapp.tables.schema import Schema
from fedapp.tables.summary import Summary

PLAN, RECORD, IDENTIFY = (
    "plan",
    "record",
    "identify",
)  # keys in a Flower call's config

FEWEST_MASKED = 3  # sites in a secure round; of two, each could work out the other
MOST_MASKED = 30_000_000  # weights, which at 8 bytes each must pass the gateway in one piece
WEIGHT_RANGE = 1024.0  # a secure round carries weights up to this size, and refuses larger ones
# A site has a file of its own, or its rows of a table with a site column, or a partition's share.
Origin = Literal["file", "column", "partition"]


class Identify(Struct, frozen=True):
    """Ask only whether the data is still the same, before a run resumes."""

    version: str
    is_private: bool


class Identity(Struct, frozen=True):
    name: str
    fingerprint: bytes


class Greeting(Struct, frozen=True, omit_defaults=True):
    """A ledger knows a run by these bytes, so a field that is added needs a default."""

    version: str  # of the fedapp that began the run
    label: str  # empty: whichever the site offers
    columns: tuple[str, ...]
    holdout: Holdout
    min_count: int
    privacy: Privacy
    run: str = ""  # under differential privacy, tells a resumed run from a new one
    splits_by_name: bool = True  # as runs of format 1 did, whose test rows must stay theirs


class Introduction(Struct, frozen=True):
    name: str
    label: str
    origin: Origin
    fingerprint: bytes  # changes with the site's data
    summary: Summary


class Plan(Struct, frozen=True):
    """The same in every message of a run."""

    greeting: Greeting
    schema: Schema
    network: Network
    recipe: Recipe
    fingerprints: dict[str, bytes]


class Visit(Struct, frozen=True):
    """Train. The site also scores the model of the cycle before, which saves a message."""

    cycle: Annotated[int, Meta(ge=1)]
    # That model, where it is not the one to train, as in the middle of a sequential chain.
    previous: np.ndarray | None = None


class Visited(Struct, frozen=True):
    validation: Tally
    steps: Annotated[int, Meta(ge=1, le=10**12)]  # taken in the visit, which SCAFFOLD divides by


class Validate(Struct, frozen=True, tag=True):
    """Score these weights on the validation rows."""

    cycle: int


class Examine(Struct, frozen=True, tag=True):
    """Score the final model on the test rows, and beside it the site's own."""

    alone: Recipe | None


class Pool(Struct, frozen=True, tag=True):
    """Train on all sites' rows together. Only a simulation can."""

    recipe: Recipe


class Verdict(Struct, frozen=True):
    federated: Scores
    alone: Scores | None = None
    # Test rows that only one of the two models gets right, for the interval of their difference.
    only_federated_right: Count = 0
    only_alone_right: Count = 0
    audit: Counts | None = None


class Pooled(Struct, frozen=True):
    scores: Scores
    history: list[Tally]


Evaluation = Validate | Examine | Pool
