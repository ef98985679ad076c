"""All that sites add up, and its form as integers, whose sum is exact in any order.

A further sum is one more key in one of these functions. The server calls them on no rows, and so
knows what to expect.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from fedapp.arrays import Array, significant
from fedapp.federation.protocol import Verdict
from fedapp.learning.estimates import Estimate
from fedapp.learning.selection import DivergedError
from fedapp.learning.tasks.base import Sums, Tally, Task
from fedapp.privacy import rounding

if TYPE_CHECKING:
    from torch import Tensor

    from fedapp.learning.blend import Blend
    from fedapp.learning.training import Trained

SQUARES_GAIN = 1024  # squared gradients are tiny, and travel multiplied by this
UPDATE_STEPS = 2.0**24  # to a unit of weight times rows
FRACTION_STEPS = 2.0**40  # to a unit, in the fraction of any other real number
LARGEST = 2.0**52  # of a real number, so that those of 1,024 sites add up within 63 bits
FEWEST_MEASURED = 4  # times `min_count` rows, for the measures of one site or subgroup
Outputs = Mapping[str, "Tensor"]  # by the way of training


def cycle_sums(validation: Sequence[Tally], rows: int = 0) -> Sums:
    """With a tally for each network. `rows` is the site's weight in the update beside them."""
    return {"validation": np.array([*map(tally_numbers, validation)]), "rows": np.array([rows])}


def profile_sums(
    task: Task, outputs: Outputs, targets: Array, audit: Array, min_count: int = 1
) -> Sums:
    """The adapted model has only its tally. It ranks the rows almost as the federated one does,
    so the two's groups of labels would differ by single rows."""
    losses = {way: task.row_losses(own, targets) for way, own in outputs.items()}
    sums = {"audit": audit}
    for one, other in combinations(outputs, 2):
        squares = np.square(losses[one] - losses[other]).sum(keepdims=True)
        sums[f"squares/{pair(one, other)}"] = significant(squares, 3)
    for way, own in outputs.items():
        sums |= _within(way, _tally_sums(task, own, targets, min_count))
        sums |= {} if way == "adapted" else _within(way, task.profile(own))
    return sums


def pair(one: str, other: str) -> str:
    return " and ".join(sorted([one, other]))


def noised_sums(tally: Tally) -> Sums:
    """In place of the profile, under differential privacy."""
    return _within("federated", {"tally": tally_numbers(tally)}) | {"rows": np.array([tally.rows])}


def label_sums(task: Task, outputs: Outputs, targets: Array, groups: Mapping[str, Sums]) -> Sums:
    sums: Sums = {}
    for way, own in groups.items():
        sums |= _within(way, task.sums(outputs[way], targets, own))
    return sums


def subgroup_profiles(task: Task, outputs: "Tensor", subgroups: Array, count: int) -> Sums:
    sums = {"rows": np.bincount(subgroups, minlength=count)}
    for index in range(count):
        sums |= _within(index, task.profile(outputs[:, subgroups == index]))
    return sums


def subgroup_sums(
    task: Task,
    outputs: "Tensor",
    targets: Array,
    subgroups: Array,
    groups: Mapping[int, Sums],
    min_count: int = 1,
) -> Sums:
    sums: Sums = {}
    for index, own in groups.items():
        rows = outputs[:, subgroups == index], targets[subgroups == index]
        sums |= _within(index, _tally_sums(task, *rows, min_count) | task.sums(*rows, own))
    return sums


def verdict_of(profile: Sums) -> Verdict:
    tallies = {
        key.removesuffix("/tally"): tally_of(numbers)
        for key, numbers in profile.items()
        if key.endswith("/tally")
    }
    return Verdict(tallies, {key: own.item() for key, own in part_for("squares", profile).items()})


def own_verdict(profile: Sums, rows: int, min_count: int) -> Verdict:
    """As a site may say it of itself, for its rows. The rounding widens the intervals."""
    exact = verdict_of(profile)
    if min_count == 1:
        return exact
    errors = {way: rounding.step_for(t.loss, t.rows) ** 2 / 4 for way, t in exact.tallies.items()}
    squares = {
        pair(one, other): float(
            f"{exact.squares[pair(one, other)] + errors[one] + errors[other]:.2g}"
        )
        for one, other in combinations(errors, 2)
    }
    return Verdict({way: rounding.by_itself(t, rows) for way, t in exact.tallies.items()}, squares)


def own_measures(
    task: Task, outputs: "Tensor", targets: Array, min_count: int
) -> dict[str, Estimate]:
    """Nothing, unless the two commonest outcomes each have enough rows."""
    commonest = np.sort(np.bincount(task.strata(targets), minlength=1))[-2:]
    if len(targets) < FEWEST_MEASURED * min_count or commonest.min() < min_count:
        return {}
    measures = task.measures(task.scores(outputs, targets, min_count))
    return {
        key: own if min_count == 1 else rounding.within_its_interval(own)
        for key, own in measures.items()
        if own and (own.error or min_count == 1)
    }


def part_for(way: str | int, sums: Sums) -> Sums:
    return {
        key.partition("/")[2]: value for key, value in sums.items() if key.startswith(f"{way}/")
    }


def tally_numbers(tally: Tally) -> Array:
    return np.array([tally.rows, tally.gauge, tally.loss], float)


def tally_of(numbers: Array) -> Tally:
    rows, gauge, loss = numbers.tolist()
    return Tally(round(rows), gauge, loss)


def encode(sums: Sums) -> Array:
    """A real number takes two integers: its whole part, and its fraction.

    >>> sums = {"rows": np.array([3]), "loss": np.array([-0.25, 1e12])}
    >>> decode(2 * encode(sums), like=sums)
    {'rows': array([6]), 'loss': array([-5.e-01,  2.e+12])}
    """
    parts = []
    for values in sums.values():
        if values.dtype.kind != "f":
            parts.append(values.ravel())
        elif np.abs(values).max(initial=0) < LARGEST:
            fractions, wholes = np.modf(values.ravel())
            parts += [wholes, fractions * FRACTION_STEPS]
        else:
            raise DivergedError
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")


def decode(numbers: Array, like: Sums) -> Sums:
    sums = {}
    for key, blank in like.items():
        values, numbers = np.split(numbers, [blank.size])
        if blank.dtype.kind == "f":
            fractions, numbers = np.split(numbers, [blank.size])
            values = values + fractions / FRACTION_STEPS
        sums[key] = values.reshape(blank.shape)
    return sums


def update_of(networks: Sequence["Trained"]) -> Array:
    """One vector: the networks' weights, and then any mean squared gradients."""
    parts = [own.weights for own in networks]
    parts += [own.squares * SQUARES_GAIN for own in networks if own.squares is not None]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def update_size(blend: "Blend", networks: Sequence[int]) -> int:
    weights = sum(blend.learners[network].architecture.size for network in networks)
    return weights * (2 if blend.members else 1)


def unpack_update(
    blend: "Blend", networks: Sequence[int], update: Array, weights: Array
) -> tuple[Array, Array | None]:
    """The whole blend's weights and squares. Networks that have stopped keep the given weights."""
    if not blend.members:
        return update, None
    wholes = weights.copy(), np.zeros_like(weights)
    position = 0
    for whole, gain in zip(wholes, (1, SQUARES_GAIN), strict=True):
        for span in (blend.spans[network] for network in networks):
            start = position
            position = position + span.stop - span.start
            whole[span] = update[start:position] / np.float32(gain)
    return wholes[0], np.abs(wholes[1])


def encode_update(weights: Array, rows: int, sites: int) -> Array:
    """Nothing is clipped: weights so large that the sites' sum could overflow are an error."""
    largest = 2.0**62 / UPDATE_STEPS / sites / rows
    if not (weights @ weights < largest**2 or np.abs(weights).max() < largest):
        raise DivergedError
    return (weights * np.float32(rows * UPDATE_STEPS)).astype(np.int64)


def mean_update(total: Array, rows: int) -> Array:
    mean: Array = (total / (rows * UPDATE_STEPS)).astype(np.float32)
    return mean


def _tally_sums(task: Task, outputs: "Tensor", targets: Array, min_count: int) -> Sums:
    tally = rounding.for_a_sum(task.tally(outputs, targets), task, min_count)
    return {"tally": tally_numbers(tally)}


def _within(way: str | int, sums: Sums) -> Sums:
    return {f"{way}/{key}": value for key, value in sums.items()}
