"""The networks of the default blend. `docs/recipe.md` says what each is good for."""

import math
from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct, structs

from fedapp.learning.tasks.base import Task
from fedapp.settings import Network
from fedapp.tables.encoding import plain_inputs

MOST_WAVY_NUMBERS = 100
Share = Annotated[float, Meta(ge=0, lt=1)]
Strength = Annotated[float, Meta(ge=0, le=10)]


class Member(Struct, frozen=True, kw_only=True, rename="kebab"):
    """One network's shape, and how hard it is driven and held back."""

    name: str
    network: Network
    is_plain: bool = False  # it sees no bins, and no category with very many values
    waves: Annotated[int, Meta(ge=0, le=16)] = 0  # learnt cosines of each number
    kept_numbers: Annotated[int, Meta(ge=0)] = 0  # so many, by their first gradients; 0 for all
    rate: Strength
    weight_decay: Strength  # decoupled from the gradient
    prior: Strength = 0.0  # an L2 penalty, divided by the rows, which holds back on small tables
    input_decay: Strength  # an L1 step on each input's learnt scale
    output_decay: Strength  # a penalty on the squared outputs, against overconfidence
    input_dropout: Share = 0.0
    share: Share  # in the blend, before validation rows have had their say


MEMBERS = (
    Member(
        name="binned", network=Network(hidden=(128, 128), dropout=0.2), input_dropout=0.1,
        rate=0.008, weight_decay=0.1, input_decay=0.05, output_decay=0.001, share=0.2,
    ),
    Member(
        name="smooth", network=Network(hidden=(128, 128, 64), activation="silu"), is_plain=True,
        rate=0.016, weight_decay=0.03, input_decay=0.01, output_decay=0.005, share=0.15,
    ),
    Member(
        name="periodic", network=Network(hidden=(128, 128)), is_plain=True, waves=4,
        rate=0.012, weight_decay=0.05, input_decay=0.02, output_decay=0.005, share=0.15,
    ),
    Member(
        name="sparse", network=Network(hidden=(64,), dropout=0.1),
        rate=0.0015, weight_decay=0.3, input_decay=0.25, output_decay=0.005, share=0.35,
        prior=6,
    ),
    Member(
        name="screened", network=Network(hidden=(64, 64), dropout=0.1), is_plain=True,
        kept_numbers=16, prior=2,
        rate=0.008, weight_decay=0.15, input_decay=0.05, output_decay=0.01, share=0.15,
    ),
)  # fmt: skip


def members_for(task: Task) -> tuple[Member, ...]:
    """Those that have something to work on."""
    numbers, codes = plain_inputs(task.schema)
    return tuple(
        _suited(member, task)
        for member in MEMBERS
        if (numbers or codes or not member.is_plain)
        and (0 < len(numbers) <= MOST_WAVY_NUMBERS or not member.waves)
    )


def _suited(member: Member, task: Task) -> Member:
    restraint = task.RESTRAINT
    return structs.replace(
        member,
        network=replace(member.network, dropout=member.network.dropout * restraint),
        rate=member.rate / math.sqrt(task.CURVATURE),
        weight_decay=member.weight_decay * restraint,
        input_decay=member.input_decay * restraint,
        output_decay=member.output_decay * restraint,
        input_dropout=member.input_dropout * restraint,
    )
