"""The default recipe: what is chosen from the size of the job, where a user leaves it open.

`docs/recipe.md` gives the reasons for each number.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from fedapp.settings import Recipe, Settings

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)
BINNED_INPUTS = 512


def complete(recipe: AnyRecipe, rows: int) -> AnyRecipe:
    """Fill in a recipe for so many training rows, in one place."""
    batch_size = recipe.batch_size or _within(rows / 1000, 32, 512)
    cycles = recipe.cycles or _within(4000 / _steps(recipe, rows, batch_size), 30, 80)
    return replace(
        recipe,
        cycles=cycles,
        batch_size=batch_size,
        learning_rate=recipe.learning_rate or (1e-3 if recipe.optimizer == "adam" else 0.07),
        weight_decay=min(1.5 / rows, 0.02) if recipe.weight_decay < 0 else recipe.weight_decay,
        patience=recipe.patience or max(cycles // 2, 40),
    )


def complete_sequential(settings: Settings, site_rows: Sequence[int]) -> Settings:
    """Small sites have short batches and so take more steps, which a lower rate makes up for."""
    chosen = complete(settings, sum(site_rows))
    if settings.learning_rate or settings.optimizer != "sgd":
        return chosen
    steps = sum(_steps(chosen, rows, chosen.batch_size) for rows in site_rows)
    rate = chosen.learning_rate * _steps(chosen, sum(site_rows), chosen.batch_size) / steps
    return replace(chosen, learning_rate=float(f"{rate:.2g}"))


def complete_parallel(settings: Settings, rows: int, sites: int, has_momentum: bool) -> Settings:
    """The same for sites that train side by side, so that the model goes about as far."""
    batch_size = settings.batch_size or _within(rows / sites / 1000, 32, 512)
    steps = _steps(settings, rows / sites, batch_size)
    cycles = settings.cycles or _within(8000 / steps, 30, 100)
    momentum = settings.server_momentum
    if momentum < 0:
        # Sites that take many steps in a visit go far already, and much momentum would overshoot.
        momentum = 0.0 if not has_momentum else 0.8 if steps < 50 else 0.5
    rate = settings.learning_rate
    if not rate and settings.optimizer == "sgd":
        chain = complete(Recipe(), rows)
        distance = chain.learning_rate * chain.cycles * _steps(chain, rows, chain.batch_size)
        matching = distance * (1 - momentum * has_momentum) / (cycles * steps)
        # The mean of n sites has 1/n of one's noise, and so bears a higher rate.
        rate = float(f"{min(matching, 0.04 * math.sqrt(sites), 0.5):.2g}")
    chosen = replace(settings, batch_size=batch_size, cycles=cycles, learning_rate=rate)
    return complete(replace(chosen, server_momentum=momentum), rows)


def private_defaults(settings: Settings, rows: int, sites: int, is_sequential: bool) -> Settings:
    """Each step adds noise of one size, so DP-SGD takes few steps, on large batches. Clipping
    skews the probabilities, which makes the loss a poor judge of the cycles."""
    batch_size = settings.batch_size or _within(rows / sites / 12, 32, 8192)
    rate = (0.25 if is_sequential else 0.5) * min(math.sqrt(batch_size / 400), 1)
    return replace(
        settings,
        batch_size=batch_size,
        cycles=settings.cycles or 30,
        learning_rate=settings.learning_rate
        or (round(rate, 3) if settings.optimizer == "sgd" else 0.005),
        early_stopping=False,
    )


def default_bins(rows: int, columns: int) -> int:
    """`columns` counts the numbers that have more than two values."""
    return min(_within(rows / 600, 4, 48), max(1, BINNED_INPUTS // max(1, columns)))


def rate_at(recipe: Recipe, cycle: int) -> float:
    if recipe.decay == "none":
        return recipe.learning_rate
    return recipe.learning_rate * (1 + math.cos(math.pi * (cycle - 1) / recipe.cycles)) / 2


def _steps(recipe: Recipe, rows: float, batch_size: int) -> int:
    return recipe.local_epochs * math.ceil(rows / batch_size)


def _within(value: float, low: int, high: int) -> int:
    return min(max(round(value), low), high)
