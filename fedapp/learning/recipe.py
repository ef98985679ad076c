"""The settings that are chosen from the size of the job, where a user leaves them open."""

import math
from dataclasses import replace
from typing import TypeVar

from fedapp.settings import Recipe

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)


def complete(recipe: AnyRecipe, rows: int, sites: int = 1) -> AnyRecipe:
    """Fill in a recipe for so many training rows, of which `sites` sites train at one time."""
    cycles = recipe.cycles or (100 if rows < 10_000 else 30)
    rate = 1e-3 if recipe.optimizer == "adam" else 0.1 if sites > 1 else 0.05
    return replace(
        recipe,
        cycles=cycles,
        batch_size=recipe.batch_size or 32,
        learning_rate=recipe.learning_rate or rate,
        weight_decay=recipe.weight_decay if recipe.weight_decay >= 0 else 0.0,
        patience=recipe.patience or math.ceil(cycles / 2),
    )


def default_bins(rows: int, columns: int) -> int:
    return 0


def rate_at(recipe: Recipe, cycle: int) -> float:
    if recipe.decay == "none":
        return recipe.learning_rate
    return recipe.learning_rate * (1 + math.cos(math.pi * (cycle - 1) / recipe.cycles)) / 2
