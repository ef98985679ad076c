"""The default recipe: what is chosen from the size of the job, where a user leaves it open.

`docs/recipe.md` gives the reasons for each number.
"""

import math
from dataclasses import replace
from typing import TypeVar

from fedapp.settings import Recipe

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)
BINNED_INPUTS = 512


def complete(recipe: AnyRecipe, rows: int, sites: int = 1) -> AnyRecipe:
    """Fill in a recipe for so many training rows, at so many sites that train side by side."""
    batch_size = recipe.batch_size or _within(rows // sites // 1000, 32, 512)
    steps = recipe.local_epochs * rows / sites / batch_size
    if sites == 1:
        cycles, rate = _within(4000 / steps, 20, 80), 0.07
    else:
        # An average of n sites moves as far as one of them does, on a gradient with 1/n the noise.
        cycles, rate = _within(8000 / steps, 30, 100), min(0.04 * math.sqrt(sites), 0.5)
    cycles = recipe.cycles or cycles
    is_adam = recipe.optimizer == "adam"
    return replace(
        recipe,
        cycles=cycles,
        batch_size=batch_size,
        learning_rate=recipe.learning_rate or (1e-3 if is_adam else round(rate, 3)),
        weight_decay=min(1.5 / rows, 0.02) if recipe.weight_decay < 0 else recipe.weight_decay,
        patience=recipe.patience or max(math.ceil(cycles / 3), 5),
    )


def default_bins(rows: int, columns: int) -> int:
    """`columns` counts the numbers that have more than two values."""
    return min(_within(rows / 600, 4, 48), max(1, BINNED_INPUTS // max(1, columns)))


def rate_at(recipe: Recipe, cycle: int) -> float:
    if recipe.decay == "none":
        return recipe.learning_rate
    return recipe.learning_rate * (1 + math.cos(math.pi * (cycle - 1) / recipe.cycles)) / 2


def _within(value: float, low: int, high: int) -> int:
    return min(max(round(value), low), high)
