"""Scoring many sites' rows at once, with the very bits that each would get alone."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain, pairwise

import numpy as np
import torch

from fedapp.arrays import Array
from fedapp.learning.batches import VECTOR, padded
from fedapp.learning.cores import spread
from fedapp.learning.learner import Learner, outputs_of
from fedapp.learning.rows import CHUNK_CELLS, Rows, chunks
from fedapp.learning.tasks.base import Tally

SHORT_ROWS = 128
Block = list[int]  # sites whose rows lie one after another in one network's batch


def tallies(learner: Learner, weights: Sequence[Array], rows: Sequence[Rows]) -> list[Tally]:
    """Each site's score with its weights. Short sets of rows are padded, and scored in stacks."""
    stacks = [[[site]] for site, own in enumerate(rows) if len(own) > SHORT_ROWS]
    for places, blocks in _blocks(learner, weights, rows).items():
        is_stacked = len(blocks) > 1 and learner.can_stack(places)
        cells = places * learner.architecture.width if is_stacked else CHUNK_CELLS
        stacks += [blocks[span] for span in chunks(len(blocks), cells)]
    found = dict(chain(*spread(partial(_scored, learner, weights, rows), stacks)))
    return [found.get(site, Tally()) for site in range(len(rows))]


def _blocks(
    learner: Learner, weights: Sequence[Array], rows: Sequence[Rows]
) -> dict[int, list[Block]]:
    """By their number of places. Sites with the same weights and very few rows share one."""
    blocks: dict[int, list[Block]] = defaultdict(list)
    free = 0  # in the last of the smallest blocks
    for site, count in enumerate(map(len, rows)):
        if not 0 < count <= SHORT_ROWS:
            continue
        alike = blocks[padded(count)]
        if count <= free and weights[alike[-1][0]] is weights[site] and learner.can_move_rows:
            alike[-1].append(site)
            free -= count
        else:
            alike.append([site])
            free = VECTOR - count if count <= VECTOR else free
    return blocks


def _scored(
    learner: Learner, weights: Sequence[Array], rows: Sequence[Rows], stack: list[Block]
) -> list[tuple[int, Tally]]:
    task = learner.task
    first = stack[0][0]
    if len(rows[first]) > SHORT_ROWS:
        outputs = outputs_of([learner], [weights[first]], rows[first].inputs)[0]
        return [(first, task.tally(outputs, rows[first].targets))]
    shape = (len(stack), padded(len(rows[first])))
    like = rows[first].targets
    inputs = torch.zeros(*shape, learner.architecture.inputs)
    targets = np.zeros((*shape, like.shape[1]), like.dtype)
    places = {}
    cells = inputs.numpy()
    for network, block in enumerate(stack):
        ends = accumulate((len(rows[site]) for site in block), initial=0)
        for site, (start, end) in zip(block, pairwise(ends), strict=True):
            places[site] = place = network, slice(start, end)
            cells[place] = rows[site].inputs[:]
            targets[place] = rows[site].targets
    outputs = learner.module([weights[block[0]] for block in stack]).stacked(inputs.mT).double()
    gauges = task.gauge(outputs.numpy(), targets)
    losses = task.row_losses(outputs, targets)
    return [
        (site, Tally(len(rows[site]), float(gauges[place].sum()), float(losses[place].sum())))
        for site, place in places.items()
    ]
