"""Everything that passes between the server and a site.

| Flower call      | the server sends       | the site replies                                    |
|------------------|------------------------|-----------------------------------------------------|
| `get_properties` | `Greeting`             | `Introduction`, with its `Summary`                  |
| `get_properties` | `Identify`             | `Identity`                                          |
| `fit`            | weights, `Train`       | `Share` of the update and of the validation sums    |
| `fit`            | weights, `Visit`       | **its own weights, unmasked,** and `Visited`        |
| `evaluate`       | weights, `Validate`    | `Share` of the validation sums                      |
| `evaluate`       | weights, `Mix`         | `Share` of the sums that fit a blend's shares       |
| `evaluate`       | weights, `Derive`      | `Share` of a linear model's gradient and Hessian    |
| `evaluate`       | weights, `Expect`      | `Share` of the predicted risks' totals              |
| `evaluate`       | weights, `Scatter`     | `Share` of five sums that say how the sites differ  |
| `evaluate`       | weights, `Profile`     | `Share` of the test sums, and its own `Verdict`     |
| `evaluate`       | weights, `Count`       | `Share` of the test labels' sums                    |
| `evaluate`       | weights, `ProfileEach` | `Share` of each subgroup's predictions              |
| `evaluate`       | weights, `CountEach`   | `Share` of each subgroup's labels' sums             |
| `evaluate`       | weights, `Shuffle`     | `Share` of each column's rise in the test loss      |
| `evaluate`       | weights, `Judge`       | its own `Verdict`, with its measures                |
| `get_properties` | `Unlock`               | `Seal`                                              |

Each `fit` and `evaluate` also carries the `Plan`, and for a masked share a `Masking`. `sums.py`
says what the shares hold. A blend's update has, after its weights, their mean squared gradients.
With differential privacy the summary and the weights are noised, no
validation score leaves, and the test sums are one noised `Tally`.

A site keeps nothing between messages that it cannot work out again, so any of them can be sent
twice, or to a site that has just restarted.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from fedapp.arrays import Array
from fedapp.learning.estimates import Estimate
from fedapp.learning.members import Member
from fedapp.learning.recipe import Recipe
from fedapp.learning.tasks.base import Scores, Sums, Tally
from fedapp.settings import Holdout, Network, Privacy, Training
from fedapp.tables.breakdown import Breakdown
from fedapp.tables.schema import Schema
from fedapp.tables.summary import Summary

# Keys in a Flower call's config or metrics.
PLAN, GREETING, RECORD, MASKING = "plan", "greeting", "record", "masking"
SQUARES = "squares"  # of a blend's gradients, which scale its steps
FEWEST_MASKED = 3  # sites in a secure sum; of two, each could work out the other
# A site has a file of its own, or its rows of a table with a site column, or a partition's share.
Origin = Literal["file", "column", "partition"]
Positive = Annotated[int, Meta(ge=1, le=10**12)]
# The positions of a blend's members that have not stopped.
Networks = tuple[Annotated[int, Meta(ge=0)], ...]


@dataclass(frozen=True)
class Call:
    """One of a `NumPyClient`'s methods, with its arguments."""

    method: Literal["get_properties", "fit", "evaluate"]
    config: dict[str, Any]
    weights: Array = field(default_factory=lambda: np.empty(0, np.float32))


@dataclass(frozen=True)
class Reply:
    record: bytes
    arrays: list[Array] = field(default_factory=list)  # only `fit` has one

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self.record) + sum(array.nbytes for array in self.arrays)


# Agreeing on a plan


class Greeting(Struct, frozen=True, omit_defaults=True):
    version: str  # of the fedapp that began the run
    label: str  # empty, like `task` and `time`: whichever the site offers
    columns: tuple[str, ...]
    holdout: Holdout
    min_count: int
    privacy: Privacy
    run: str = ""  # under differential privacy, tells a resumed run from a new one
    splits_by_name: bool = True  # as runs of format 1 did, whose test rows must stay theirs
    task: str = ""
    time: str = ""
    single_updates: bool = False  # the run will ask for what no sum of three sites can hide


class Introduction(Struct, frozen=True):
    name: str
    label: str
    origin: Origin
    fingerprint: bytes  # changes with the site's data
    summary: Summary
    public_key: bytes = b""  # for masks
    allows_single_updates: bool = False


class Identify(Struct, frozen=True, tag=True):
    """Ask only whether the data is still the same, before a run resumes."""

    version: str
    is_private: bool
    task: str
    time: str


class Identity(Struct, frozen=True):
    name: str
    fingerprint: bytes
    public_key: bytes


class Plan(Struct, frozen=True):
    """The same in every message of a run. A ledger knows a run by these very bytes."""

    greeting: Greeting
    schema: Schema
    network: Network
    recipe: Recipe
    fingerprints: dict[str, bytes]
    members: Annotated[tuple[Member, ...], Meta(max_length=16)] = ()  # in place of the network
    held_out: tuple[str, ...] = ()  # sites that do not train, so that all their rows can be tested

    @property
    def training_sites(self) -> list[str]:
        return [name for name in self.fingerprints if name not in self.held_out]

    def __post_init__(self) -> None:
        if self.members and not self.recipe.pace:
            raise ValueError("a blend needs its pace")


# Training


class Train(Struct, frozen=True, tag=True):
    """Add to the sum of the updates. The weights are the last cycle's model, so they can be scored
    in the same message."""

    cycle: Annotated[int, Meta(ge=0)]  # a blend begins with 0, which only measures gradients
    validates: bool
    idle: tuple[str, ...] = ()  # sites that were not drawn for this cycle, and add zeros
    networks: Networks = (0,)


class Visit(Struct, frozen=True, tag=True):
    """Train, and send the weights as they are, for a strategy that needs each site's own."""

    cycle: Positive
    networks: Networks = (0,)


class Visited(Struct, frozen=True):
    rows: Positive  # the site's weight in an average
    steps: Positive  # which SCAFFOLD divides by


class Validate(Struct, frozen=True, tag=True):
    """Score these weights on the validation rows."""

    networks: Networks = (0,)


class Mix(Struct, frozen=True, tag=True):
    """Add up how a blend's validation loss changes with the shares that its weights end in."""


class Derive(Struct, frozen=True, tag=True):
    """Add up a linear model's loss on the training rows, with its first and second derivatives."""


class Expect(Struct, frozen=True, tag=True):
    """Add up how many cases the model expects to find, which needs no label."""


class Scatter(Struct, frozen=True, tag=True):
    """Add up how far the model is off at each site as a whole, apart from its test rows."""


# Testing


class Rivals(Struct, frozen=True):
    """The site's own models to score beside the federated one."""

    alone: Training | None = None  # trained on its rows only
    prior: float | None = None  # adapted by an offset of this variance

    @property
    def ways(self) -> list[str]:
        given = {"federated": True, "adapted": self.prior, "alone": self.alone}
        return [way for way, value in given.items() if value is not None]


class Profile(Struct, frozen=True, tag=True):
    """Score the model on the test rows. If it is a run's final one, the site keeps it."""

    rivals: Rivals
    is_final: bool


class Verdict(Struct, frozen=True):
    """What a site says about itself: whether joining paid off."""

    tallies: dict[str, Tally]  # by the way of training
    # For each two of them, the sum of the squares of the rows' differences in loss.
    squares: dict[str, float] = {}
    measures: dict[str, Estimate] = {}  # only in reply to `Judge`

    @property
    def federated(self) -> Tally:
        return self.tallies["federated"]


class Count(Struct, frozen=True, tag=True):
    """Add up the test rows' labels, within these groups for each model."""

    rivals: Rivals
    groups: dict[str, Sums]


class ProfileEach(Struct, frozen=True, tag=True):
    """Add up the predictions in each subgroup of the test rows or, with none, in the validation
    rows, which a threshold is chosen on."""

    by: Breakdown | None


class CountEach(Struct, frozen=True, tag=True):
    """Add up their labels. A subgroup that is too small counts with another."""

    by: Breakdown | None
    counted_with: list[int]  # for each subgroup
    groups: dict[int, Sums]


class Shuffle(Struct, frozen=True, tag=True):
    """Add up how the test loss rises when each column is shuffled, in a secret order."""

    share: Annotated[float, Meta(gt=0)]  # of the rows to use


class Judge(Struct, frozen=True, tag=True):
    """Say how well a model does at this site, by a few rounded figures and outside any sum."""


# What only a simulation answers


class Pool(Struct, frozen=True, tag=True):
    """Train on all sites' rows together."""

    request: Training


class Boost(Struct, frozen=True, tag=True):
    """The same with gradient-boosted trees."""


class Offsets(Struct, frozen=True, tag=True):
    """Hand out the offsets that real sites keep to themselves."""

    prior: float


class Pooled(Struct, frozen=True):
    scores: Scores
    history: list[Tally]


# Adding up


class Masking(Struct, frozen=True):
    nonce: bytes
    keys: dict[str, bytes]  # of the sites in this sum


class Share(Struct, frozen=True):
    """A site's part of a sum. An update travels beside it, as Flower's parameters."""

    numbers: np.ndarray
    sealed_locks: dict[str, bytes] = {}
    verdict: Verdict | None = None


class Unlock(Struct, frozen=True, tag=True):
    """The sum with this nonce is complete. The site with that key has locked it."""

    nonce: bytes
    key: bytes


class Seal(Struct, frozen=True):
    seal: bytes


# The requests that each of Flower's calls may carry.
Fitting: Any = Train | Visit
Summed: Any = Mix | Derive | Expect | Scatter | Count | ProfileEach | CountEach | Shuffle
Simulated: Any = Pool | Boost | Offsets
Evaluation: Any = Validate | Profile | Judge | Summed | Simulated
Question: Any = Identify | Unlock
