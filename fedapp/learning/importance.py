"""Which columns matter: by how much the loss rises when one is shuffled among a site's rows."""

import math

import numpy as np

from fedapp.arrays import Array
from fedapp.learning import estimates
from fedapp.learning.blend import Blend
from fedapp.learning.estimates import Estimate
from fedapp.learning.rows import Rows, chunks
from fedapp.learning.tasks.base import Sums
from fedapp.tables.encoding import inputs_by_column
from fedapp.tables.schema import Schema

ROWS = 2000  # over all sites; more are sampled from, and fewer are shuffled several times
MOST_SHUFFLES = 5


def shuffle_sums(
    blend: Blend, weights: Array, rows: Rows, share: float, rng: np.random.Generator
) -> Sums:
    """`share` is `ROWS` over all sites' rows."""
    columns = list(inputs_by_column(blend.task.schema).values())
    chosen = rng.permutation(len(rows))[: max(math.ceil(share * len(rows)), 2)]
    rises = np.zeros((len(columns), len(chosen)))
    if len(chosen) > 1:
        inputs, targets = rows.inputs[chosen], rows.targets[chosen]
        shuffles = int(np.clip(share, 1, min(MOST_SHUFFLES, len(chosen) - 1)))
        # The rows are in a random order, so moving a column down gives each another row's value.
        trials = [
            (column, shift + 1) for column in range(len(columns)) for shift in range(shuffles)
        ]
        losses = np.zeros((len(trials), len(chosen)))
        for span in chunks(len(trials), inputs.size // 8 + 1):
            copies = np.tile(inputs, (len(trials[span]), 1, 1))
            for copy, (column, shift) in zip(copies, trials[span], strict=True):
                copy[:, columns[column]] = np.roll(inputs[:, columns[column]], shift, axis=0)
            outputs = blend.outputs(weights, copies.reshape(-1, inputs.shape[1]))
            each = blend.task.row_losses(outputs, np.tile(targets, (len(copies), 1)))
            losses[span] = each.reshape(len(copies), -1)
        before = blend.task.row_losses(blend.outputs(weights, inputs), targets)
        rises = losses.reshape(len(columns), shuffles, -1).mean(axis=1) - before
    return {
        "rows": np.array([len(chosen) * (len(chosen) > 1)]),
        "rises": np.stack([rises.sum(axis=1), np.square(rises).sum(axis=1)], axis=1),
    }


def importances(schema: Schema, sums: Sums) -> dict[str, Estimate]:
    """The most important first."""
    if not (rows := int(sums["rows"][0])):
        return {}
    rises = (estimates.mean_of(total, squares, rows) for total, squares in sums["rises"])
    return dict(sorted(zip(schema.kinds, rises, strict=True), key=lambda pair: -pair[1].value))
