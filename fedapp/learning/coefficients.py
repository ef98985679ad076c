"""A linear model's weights as coefficients in the columns' own units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedapp.arrays import Array
from fedapp.learning import estimates
from fedapp.learning.estimates import Estimate
from fedapp.learning.learner import Learner
from fedapp.learning.linear import LinearFit
from fedapp.learning.tasks.base import Task
from fedapp.tables.encoding import inputs_by_column
from fedapp.tables.schema import Schema
from fedapp.tables.spellings import value_text

INTERCEPT = "(intercept)"
UNSETTLED = 5.0  # a standard error, on the model's own scale, that only the ridge keeps finite


@dataclass(frozen=True)
class Coefficient:
    equation: str  # the class, where there are classes
    term: str
    reference: str  # the value that a category's term is compared with
    estimate: Estimate | None  # none for a term that follows from the others
    standard_error: float | None = None
    is_settled: bool = True


def coefficients(learner: Learner, weights: Array, fit: LinearFit | None) -> list[Coefficient]:
    """Without an exact `fit`, as under differential privacy, there are no intervals."""
    task, architecture = learner.task, learner.architecture
    factor, offset = task.unit()
    found = []
    for equation, units in task.equations().items():
        for term, reference, inputs in _contrasts(task.schema):
            if term == INTERCEPT and architecture.biases != len(units):
                continue  # each interval of time has its own
            biases = units if term == INTERCEPT else np.zeros(architecture.biases)
            contrast = np.r_[np.outer(units, inputs).ravel(), biases]
            used = np.flatnonzero(contrast)
            value = contrast[used] @ weights[used] * factor + offset * (term == INTERCEPT)
            if not fit:
                found.append(Coefficient(equation, term, reference, Estimate(float(value))))
                continue
            error = math.sqrt(contrast[used] @ fit.covariance[np.ix_(used, used)] @ contrast[used])
            freedom = fit.freedom if task.HAS_DISPERSION else math.inf
            estimate = estimates.normal(value, (error * factor) ** 2, freedom) if error else None
            is_settled = term == INTERCEPT or 0 < error < UNSETTLED * np.abs(inputs).max()
            found.append(
                Coefficient(equation, term, reference, estimate, error * factor or None, is_settled)
            )
    return found


def coefficient_columns(task: Task, terms: Sequence[Coefficient]) -> dict[str, list[Any]]:
    """The table that a run stores and shows."""
    columns: dict[str, list[Any]] = {"term": [own.term for own in terms]}
    for name, part in {"estimate": "value", "lower": "low", "upper": "high"}.items():
        columns[name] = [own.estimate and getattr(own.estimate, part) for own in terms]
    columns["standard_error"] = [own.standard_error for own in terms]
    if ratio := task.RATIO.replace(" ", "_"):
        for name, part in {
            ratio: "estimate",
            "ratio_lower": "lower",
            "ratio_upper": "upper",
        }.items():
            columns[name] = [None if v is None else math.exp(min(v, 700)) for v in columns[part]]
    columns["reference"] = [own.reference for own in terms]
    return columns | ({"class": [own.equation for own in terms]} if terms[0].equation else {})


def _contrasts(schema: Schema) -> Iterator[tuple[str, str, Array]]:
    """Each term, its reference, and the change of the inputs that it stands for."""
    positions = inputs_by_column(schema)

    def change(steps: dict[int, float]) -> Array:
        inputs = np.zeros(schema.inputs)
        inputs[list(steps)] = list(steps.values())
        return inputs

    at_zero = {positions[n.name][0]: -n.mean / n.spread for n in schema.numbers}
    references = {positions[own.name][0]: 1 for own in schema.categories if not own.is_list}
    yield INTERCEPT, "", change(at_zero | references)
    for number in schema.numbers:
        yield number.name, "", change({positions[number.name][0]: 1 / number.spread})
        if number.has_missing:
            yield f"{number.name} is missing", "its mean", change({positions[number.name][-1]: 1})
    for category in schema.categories:
        pairs = list(zip(positions[category.name], map(value_text, category.values), strict=True))
        first, reference = (None, "") if category.is_list else pairs.pop(0)
        for position, value in pairs:
            term = f"{category.name} {'has' if category.is_list else '='} {value}"
            steps = {position: 1.0} | ({} if first is None else {first: -1.0})
            yield term if value else f"{category.name} is missing", reference, change(steps)
