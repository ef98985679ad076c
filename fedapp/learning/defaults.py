"""Choosing a recipe from the size of the job. `docs/recipe.md` gives the reasons."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from fedapp.learning.recipe import FEWEST_VALIDATION_ROWS, MOST_DECAY, Pace, Recipe
from fedapp.learning.tasks.base import Task
from fedapp.settings import Coordination, Training

BINNED_INPUTS = 512
BLEND_CYCLES = 80
BLEND_MOMENTUM = 0.8
MOST_ROWS_A_CYCLE = 60_000
UNJUDGED_PRIOR = 3.0
GOING_ON = 0.25  # times the usual rate
PRIVATE_STEPS = 12  # of a mean site in an epoch
MOST_NOISE = 0.07  # that a private run leaves in each weight; more makes the model too sure


def for_a_blend(
    request: Training,
    task: Task,
    site_rows: Sequence[int],
    validation_rows: int,
    momentum: float | None,
) -> Recipe:
    """`momentum` is the server's in parallel learning, and None in a chain or at one site.
    The recipe's rate is a factor on each member's own."""
    rows, sites = sum(site_rows), len(site_rows)
    sampled = drawn_rows(rows) / rows
    # Each visit has a price of its own, so very many sites get fewer cycles.
    if momentum is None:
        cycles = _within(BLEND_CYCLES * math.sqrt(16 / sites), 30, BLEND_CYCLES)
        pace = Pace(_within(rows / 32, 2, 16), sampled, rows, is_chain=True)
        batch_size = 32
        rate = 1.3 * BLEND_CYCLES / cycles
    else:
        cycles = _within(BLEND_CYCLES * math.sqrt(32 / sites), 50, BLEND_CYCLES)
        # With each further step, skewed sites drift apart. Only few sites, whose mean is noisy,
        # and very large ones, which have far to go, take more than three.
        steps = _within(min(rows / sites / 16, max(24 / sites, rows / sites / 2000)), 3, 6)
        pace = Pace(steps, sampled, rows)
        batch_size = 32 * _within(16 / sites, 1, 4)
        rate = (10 / steps) ** 0.8 * ((1 - momentum) / (1 - BLEND_MOMENTUM)) ** 0.6
    cycles = request.cycles or cycles
    # Without validation rows, nothing can tell that a member overfits.
    prior = max(task.PRIOR, UNJUDGED_PRIOR * (validation_rows < FEWEST_VALIDATION_ROWS))
    chosen: dict[str, Any] = {
        "cycles": cycles,
        "batch_size": batch_size,
        "learning_rate": round(rate, 2),
        "weight_decay": min(prior / rows, MOST_DECAY),
        "patience": request.patience or max(cycles // 4, 12),
        # On skewed sites the loss swings, and says little until the rate has fallen.
        "earliest_stop": 0 if request.patience else cycles // 2,
    }
    return Recipe(**vars(request) | chosen, server_momentum=momentum or 0.0, pace=pace)


def drawn_rows(rows: int) -> float:
    """How many of so many a blend's cycle trains on."""
    return min(0.75 * rows, MOST_ROWS_A_CYCLE)


def for_one_site(request: Training, rows: int) -> Recipe:
    batch_size = request.batch_size or _within(rows / 1000, 32, 512)
    cycles = request.cycles or _within(4000 / _steps(request, rows, batch_size), 30, 80)
    chosen: dict[str, Any] = {
        "cycles": cycles,
        "batch_size": batch_size,
        "learning_rate": request.learning_rate or (1e-3 if request.optimizer == "adam" else 0.07),
        "weight_decay": min(1.5 / rows, 0.02) if request.weight_decay < 0 else request.weight_decay,
        "patience": request.patience or max(cycles // 2, 40),
    }
    return Recipe(**vars(request) | chosen)


def for_a_chain(request: Training, site_rows: Sequence[int]) -> Recipe:
    """Small sites have short batches and so take more steps, which a lower rate makes up for."""
    recipe = for_one_site(request, sum(site_rows))
    if request.learning_rate or request.optimizer != "sgd":
        return recipe
    steps = sum(_steps(request, rows, recipe.batch_size) for rows in site_rows)
    rate = recipe.learning_rate * _steps(request, sum(site_rows), recipe.batch_size) / steps
    return structs.replace(recipe, learning_rate=float(f"{rate:.2g}"))


def for_parallel(
    request: Training, coordination: Coordination, site_rows: Sequence[int], has_momentum: bool
) -> Recipe:
    """Sites that train side by side, so that the model moves about as far as in a chain."""
    rows, sites = sum(site_rows), len(site_rows)
    batch_size = request.batch_size or _within(rows / sites / 1000, 32, 512)
    steps = _steps(request, rows / sites, batch_size)
    cycles = request.cycles or _within(8000 / steps, 30, 100)
    momentum = coordination.server_momentum
    if momentum < 0:
        # Sites that take many steps in a visit go far already, and much momentum would overshoot.
        momentum = 0.0 if not has_momentum else 0.8 if steps < 50 else 0.5
    rate = request.learning_rate
    if not rate and request.optimizer == "sgd":
        chain = for_one_site(Training(), rows)
        distance = chain.learning_rate * chain.cycles * _steps(Training(), rows, chain.batch_size)
        matching = distance * (1 - momentum * has_momentum) / (cycles * steps)
        # The mean of n sites has 1/n of one's noise, and so bears a higher rate.
        rate = float(f"{min(matching, 0.04 * math.sqrt(sites), 0.5):.2g}")
    request = replace(request, batch_size=batch_size, cycles=cycles, learning_rate=rate)
    return structs.replace(for_one_site(request, rows), server_momentum=momentum * has_momentum)


def made_private(
    request: Training, site_rows: Sequence[int], is_sequential: bool, curvature: float
) -> Training:
    """Each step adds noise of one size, so DP-SGD takes few steps, on large batches."""
    mean_rows = sum(site_rows) / len(site_rows)
    batch_size = request.batch_size or _within(mean_rows / PRIVATE_STEPS, 32, 8192)
    # With the server's momentum, a sharply curved loss would swing at the full rate.
    rate = (0.25 if is_sequential else 0.5 / curvature) * min(math.sqrt(batch_size / 400), 1)
    return replace(
        request,
        batch_size=batch_size,
        cycles=request.cycles or 30,
        learning_rate=request.learning_rate
        or (round(rate, 3) if request.optimizer == "sgd" else 0.005),
        early_stopping=False,
    )


def with_little_noise(
    recipe: Recipe, request: Training, site_rows: Sequence[int], is_chain: bool, noise: float
) -> Recipe:
    """A private recipe, where the request leaves room. `noise` is what a site would add to one
    sum of clipped gradients, if that took its whole budget."""
    rows, sites = sum(site_rows), len(site_rows)
    steps = math.ceil(rows / sites / recipe.batch_size) * (sites if is_chain else 1)
    if not request.batch_size:
        recipe = structs.replace(recipe, pace=Pace(steps, 1.0, rows, is_chain))
    if request.learning_rate or request.optimizer != "sgd":
        return recipe
    rates = np.array([recipe.rate_at(cycle + 1) for cycle in range(recipe.cycles)])
    way = np.sqrt(np.mean(rates**2)) * recipe.cycles * recipe.local_epochs * steps
    left = way / (1 - recipe.server_momentum) * noise * math.sqrt(sites) / rows
    rate = recipe.learning_rate * min(MOST_NOISE / left, 1)
    return structs.replace(recipe, learning_rate=float(f"{rate:.2g}"))


def for_going_on(recipe: Recipe) -> Recipe:
    """From a trained model, which the full rate would make forget its earlier rows."""
    return structs.replace(recipe, learning_rate=float(f"{recipe.learning_rate * GOING_ON:.2g}"))


def default_bins(rows: int, columns: int) -> int:
    """`columns` counts the numbers that have more than two values."""
    return min(_within(rows / 600, 4, 48), max(1, BINNED_INPUTS // max(1, columns)))


def _steps(request: Training, rows: float, batch_size: int) -> int:
    return request.local_epochs * math.ceil(rows / batch_size)


def _within(value: float, low: int, high: int) -> int:
    return min(max(round(value), low), high)
