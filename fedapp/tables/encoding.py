"""From a table's rows to the network's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from fedapp.arrays import Array
from fedapp.tables.lists import each_option
from fedapp.tables.schema import Schema
from fedapp.tables.spellings import key, position_of, positions_of
from fedapp.tables.table import Table

LARGEST = 1e6  # of a standardised number, so that float32 can hold it
RAREST = 0.003
MOST_PLAIN_VALUES = 128
FARTHEST = 8.0  # in standard deviations; one typing error must not swamp a step


class Encoder:
    """Every input is a clipped line over one number, or a test of one code for equality."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.keys = [key(number.name) for number in schema.numbers]
        self.mean = np.array([number.mean for number in schema.numbers])
        self.spread = np.array([number.spread for number in schema.numbers])
        lines = []
        reach = LARGEST if schema.is_linear else FARTHEST
        for source, number in enumerate(schema.numbers):
            if number.is_standardised:
                lines.append((source, 1.0, 0.0, -reach, reach))
            edges = [(edge - number.mean) / number.spread for edge in number.edges]
            for start, end, centre in zip(edges, edges[1:], number.centres, strict=False):
                # A bin that few rows reach is made taller, or SGD would hardly learn from it.
                height = 0.5 / max(centre * (1 - centre), RAREST) ** 0.5 if len(edges) > 2 else 1
                slope = height / (end - start)
                low = -centre * height
                lines.append((source, slope, low - start * slope, low, low + height))
        table = np.array(lines).reshape(-1, 5).T
        self.number_source = table[0].astype(np.intp)
        self.slope, self.intercept, self.low, self.high = table[1:].astype(np.float32, order="C")
        self.flagged = np.flatnonzero([number.has_missing for number in schema.numbers])
        # A category has one code. So has each option of a list, and each flag: 0 if it is set.
        widths: list[int] = []
        for own in schema.categories:
            widths += [1] * len(own.values) if own.is_list else [len(own.values)]
        self.first_flag = len(widths)
        widths = widths + [1] * len(self.flagged)
        self.code_source = np.repeat(np.arange(len(widths)), widths)
        self.code = np.array([code for width in widths for code in range(width)], np.int16)
        self.inputs = len(self.slope) + len(self.code)

    def encode(self, table: Table, rows: Array) -> "Features":
        """A column that the table lacks is missing in every row. An unseen category is no input."""
        position = {key(name): index for index, name in enumerate(table.number_names)}
        sources = np.array([position.get(name, -1) for name in self.keys], int)
        found = np.flatnonzero(sources >= 0)
        numbers = np.full((len(rows), len(self.keys)), np.nan, np.float32)
        for span, block in table.number_blocks(sources[found], rows):
            targets = found[span]
            block -= self.mean[targets, None]
            block /= self.spread[targets, None]
            numbers[:, targets] = np.clip(block, -LARGEST, LARGEST, out=block).T
        texts = {key(name): text for name, text in table.texts.items()}
        codes = np.ones((self.first_flag + len(self.flagged), len(rows)), np.int16)
        index = 0
        for category in self.schema.categories:
            column = texts.get(key(category.name))
            if category.is_list:
                places, options = each_option(_or_empty(column, table.rows), rows)
                found = recode(options, np.arange(len(places)), category.values)
                codes[index + found[found >= 0], places[found >= 0]] = 0
            else:
                codes[index] = recode(column, rows, category.values)
            index += len(category.values) if category.is_list else 1
        codes[self.first_flag :] = ~np.isnan(numbers[:, self.flagged].T)
        np.copyto(numbers, 0, where=np.isnan(numbers))
        return Features(self, numbers, np.ascontiguousarray(codes.T))


@dataclass(frozen=True)
class Features:
    """Encoded rows, kept at one value a cell. Indexing expands bins and categories to inputs."""

    encoder: Encoder
    numbers: Array
    codes: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def part(self, rows: slice) -> "Features":
        return Features(self.encoder, self.numbers[rows], self.codes[rows])

    def __getitem__(self, rows: Array | slice) -> Array:
        encoder = self.encoder
        lines: Array = self.numbers[rows].take(encoder.number_source, axis=1)
        lines *= encoder.slope
        lines += encoder.intercept
        np.minimum(np.maximum(lines, encoder.low, out=lines), encoder.high, out=lines)
        if not len(encoder.code):
            return lines
        matches = self.codes[rows].take(encoder.code_source, axis=1) == encoder.code
        return np.concatenate([lines, matches], axis=1, dtype=np.float32)


def inputs_by_column(schema: Schema) -> dict[str, list[int]]:
    """Each column's positions among the inputs. A number's flag for a missing value comes last."""
    widths = [(n.name, n.is_standardised + len(n.centres)) for n in schema.numbers]
    widths += [(category.name, len(category.values)) for category in schema.categories]
    widths += [(number.name, 1) for number in schema.numbers if number.has_missing]
    positions: dict[str, list[int]] = {name: [] for name in schema.kinds}
    start = 0
    for name, width in widths:
        positions[name] += range(start, start + width)
        start += width
    return positions


def plain_inputs(schema: Schema) -> tuple[list[int], list[int]]:
    """Positions among the inputs: one for each number, and those of the codes, without categories
    that have very many values."""
    positions = inputs_by_column(schema)
    few = [category for category in schema.categories if len(category.values) <= MOST_PLAIN_VALUES]
    codes = [position for category in few for position in positions[category.name]]
    codes += [positions[number.name][-1] for number in schema.numbers if number.has_missing]
    return [positions[number.name][0] for number in schema.numbers], codes


def concatenate(parts: Sequence[Any]) -> Any:
    """Join encoded rows, be they `Features` or already expanded."""
    if all(isinstance(part, Features) for part in parts):
        numbers, codes = zip(*((part.numbers, part.codes) for part in parts), strict=True)
        return Features(parts[0].encoder, np.concatenate(numbers), np.concatenate(codes))
    return np.concatenate([part[:] for part in parts])


def _or_empty(column: pd.Categorical | None, rows: int) -> pd.Categorical:
    return pd.Categorical([None] * rows) if column is None else column


def recode(column: pd.Categorical | None, rows: Array, values: tuple[str, ...]) -> Array:
    """Each row's position in `values`, or -1."""
    if column is None:
        return np.full(len(rows), _translation((), values)[-1])
    recoded: Array = _translation(tuple(column.categories.values), values)[column.codes[rows]]
    return recoded


@lru_cache(maxsize=1 << 12)
def _translation(spellings: tuple[str, ...], values: tuple[str, ...]) -> Array:
    positions = positions_of(values)
    return np.array([position_of(spelling, positions) for spelling in (*spellings, "")])
