"""A summary under differential privacy: one noised histogram for each column."""

import math

import numpy as np
import pandas as pd

from fedapp.arrays import Array
from fedapp.randomness import secret_generator
from fedapp.tables.distributions import Numbers
from fedapp.tables.lists import each_option
from fedapp.tables.splits import Split
from fedapp.tables.summary import GRID, PERIODS, WAVE_HEIGHT, NoisedNumbers, Summary
from fedapp.tables.table import Table


def noised_summary(table: Table, split: Split, multiplier: float, log_odds: float) -> Summary:
    """A row adds 1 to one count in each column, which sets the noise.

    Numbers are counted on a grid that no data has a part in. The set of categories is private
    itself, so only those whose noised count clears a threshold are named. One that a single row
    has does so with a chance below `exp(-log_odds)`. A numeric outcome is also summed as waves of
    many periods, since the grid is too coarse for values like 1000 ± 1.
    """
    rows = np.concatenate([split.training, split.validation])
    rng = secret_generator()
    columns = len(table.number_names) + len(table.texts) + (table.labels is not None)
    columns += math.ceil(len(PERIODS) * WAVE_HEIGHT**2) * bool(table.amount)
    noise = multiplier * math.sqrt(columns)
    threshold = 1 + noise * math.sqrt(2 * (log_odds + math.log(columns)))

    def common(column: pd.Categorical, is_list: bool = False) -> dict[str, int]:
        chosen = rows
        if is_list:  # a row counts for one of its options, drawn at random
            places, column = each_option(column, rows)
            sizes = np.bincount(places)
            chosen = np.cumsum(sizes) - 1 - rng.integers(sizes)
        codes, counts = np.unique(column.codes[chosen], return_counts=True)
        noised = counts + rng.normal(0, noise, len(counts))
        # Each spelling is counted by itself, as the most frequent one would tell something more.
        return {
            column.categories[code] if code >= 0 else "": round(count)
            for code, count in zip(
                codes[noised > threshold], noised[noised > threshold], strict=True
            )
        }

    def histogram(values: Array) -> Array:
        nearest = np.searchsorted((GRID[1:] + GRID[:-1]) / 2, values)
        return np.bincount(np.where(np.isnan(values), len(GRID), nearest), minlength=len(GRID) + 1)

    counts = np.array([histogram(values[rows]) for values in table.numbers]).reshape(
        -1, len(GRID) + 1
    )
    zeros = np.zeros(len(counts))
    waves = []
    for period in PERIODS if table.amount else ():
        turns = 2 * np.pi * (table.amounts[rows] / period % 1)
        exact = WAVE_HEIGHT * np.array([np.cos(turns).sum(), np.sin(turns).sum()])
        waves.append(tuple((exact + rng.normal(0, noise, 2)).tolist()))
    return Summary(
        training_rows=len(split.training),
        validation_rows=len(split.validation),
        test_rows=len(split.test),
        unlabelled_rows=0,
        classes={} if table.labels is None else common(table.labels),
        numbers=Numbers(table.number_names, zeros, zeros, zeros, zeros[:, None], zeros[:, None]),
        dates=sorted(table.dates),
        categories={name: common(text, name in table.lists) for name, text in table.texts.items()},
        lists=sorted(table.lists),
        reasons=table.identifiers,
        empty=list(table.empty),
        identifiers=list(table.identifiers),
        telltale=[],
        noised=NoisedNumbers(
            noise, np.round(counts + rng.normal(0, noise, counts.shape)).astype(np.int32), waves
        ),
        task=table.task,
        amount=table.amount,
    )
