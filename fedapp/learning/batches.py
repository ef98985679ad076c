"""Which rows each step takes, and those rows side by side for a stack of networks."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.rows import Rows, chunks

# Torch works through a tensor in vectors, and through what is left over by other code, which may
# round otherwise. With no leftovers, a network gets the same bits at any place in any stack.
VECTOR = 32
NO_ROW = -1


class Batch(NamedTuple):
    """One step of each network that still has one to take."""

    inputs: Tensor  # [networks, inputs, rows]
    targets: Tensor  # [networks, what the task needs, rows]
    shares: Tensor  # [networks, 1, rows]: 1 / the batch's size, or 0 for padding


def padded(size: int) -> int:
    return math.ceil(size / VECTOR) * VECTOR


def shuffled_batches(rows: int, batch_size: int, epochs: int, rng: np.random.Generator) -> Array:
    """Row numbers as [steps, places], with `NO_ROW` in the places that are left.

    The batches are even, since a last one of a row or two would be a wild step.
    """
    is_filled = _even_places(rows, batch_size)
    batches = np.full((epochs, *is_filled.shape), NO_ROW, np.int32)
    for epoch in batches:
        epoch[is_filled] = rng.permutation(rows)
    return batches.reshape(-1, is_filled.shape[1])


def drawn_batches(rows: int, steps: int, batch_size: int, rng: np.random.Generator) -> Array:
    """So many steps, whatever the rows. No row comes twice before all have come once."""
    size = min(batch_size, rows)
    batches = np.full((steps, padded(size)), NO_ROW, np.int32)
    batches[:, :size] = np.resize(rng.choice(rows, min(steps * size, rows), False), (steps, size))
    return batches


@lru_cache(maxsize=1024)
def _even_places(rows: int, batch_size: int) -> Array:
    count = math.ceil(rows / batch_size)
    sizes = np.diff(np.arange(count + 1) * rows // count)
    is_filled: Array = np.arange(padded(sizes.max())) < sizes[:, None]
    return is_filled


def stacked_batches(
    rows: Sequence[Rows], schedules: Sequence[Array], width: int
) -> Iterator[Batch]:
    """The longest schedule comes first, so a stack only ever loses networks at its end."""
    places = schedules[0].shape[1]
    like = rows[0].targets
    for steps in chunks(len(schedules[0]), len(rows) * places * width):
        parts = [schedule[steps] for schedule in schedules if len(schedule) > steps.start]
        shape = (len(parts), steps.stop - steps.start, places)
        inputs = np.empty((*shape, width), np.float32)
        targets = np.zeros((*shape, like.shape[1]), like.dtype)
        is_filled = np.zeros((*shape, 1), np.float32)
        for network, (own, chosen) in enumerate(zip(rows, parts, strict=False)):
            filled = network, slice(len(chosen))
            _gather(own, chosen.ravel(), inputs[filled], targets[filled])
            is_filled[filled] = chosen[..., None] != NO_ROW
        shares = is_filled / np.maximum(is_filled.sum(axis=2, keepdims=True), 1)
        by_step = (torch.from_numpy(part).mT.unbind(1) for part in (inputs, targets, shares))
        networks = len(parts)
        for step, batch in enumerate(zip(*by_step, strict=True)):
            while len(parts[networks - 1]) <= step:
                networks -= 1
            yield Batch(*(batch if networks == len(parts) else (t[:networks] for t in batch)))


def _gather(rows: Rows, chosen: Array, inputs: Array, targets: Array) -> None:
    """A place without a row repeats the last one, and its share of 0 makes that harmless."""
    inputs = inputs.reshape(len(chosen), -1)
    if not len(rows):
        inputs[:] = 0
        return
    if isinstance(rows.inputs, np.ndarray):
        rows.inputs.take(chosen, axis=0, out=inputs, mode="wrap")
    else:
        inputs[:] = rows.inputs[chosen]
    targets.reshape(len(chosen), -1)[:] = rows.targets[chosen]
