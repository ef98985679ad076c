"""A site's own offset on the shared model's outputs, shrunk as far as its rows warrant.

The offsets have a normal prior. Its variance is estimated from a few sums over the sites: by how
much the residuals of one site's rows go together. Unless they clearly do, it is 0.
"""

import numpy as np
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.tasks.base import Sums, Tally, Task

MOST_STEPS = 50
CLEARLY = 2.0  # standard errors


def scatter_sums(task: Task, outputs: Tensor, targets: Array) -> Sums:
    """The products of two rows' residuals add up to `prior * variance^2`, give or take chance.
    Chance is judged by the residuals themselves, as a model may be surer than it should be."""
    residuals, variances = task.residuals(outputs.numpy(), targets)
    squares = np.square(residuals).sum(axis=1)
    weights = 1 / (variances + 1)  # or the largest site would decide
    products = weights @ (residuals.sum(axis=1) ** 2 - squares)
    by_chance = 2 * np.square(weights * squares).sum()
    loss = task.row_losses(outputs, targets).sum()
    return {
        "rows": np.array([len(targets)]),
        "scatter": np.array([products, by_chance, weights @ variances**2, loss]),
    }


def prior_variance(task: Task, sums: Sums) -> float:
    """In units of the task's dispersion."""
    products, by_chance, by_the_prior, loss = sums["scatter"].tolist()
    if not by_the_prior or products <= CLEARLY * by_chance**0.5:
        return 0.0
    return float(products / by_the_prior / task.dispersion(Tally(int(sums["rows"][0]), 0, loss)))


def own_offset(task: Task, outputs: Tensor, targets: Array, prior: float) -> Array:
    """What to add to each output: the likeliest under the prior, by Newton's method."""
    shifts = task.shifts()
    amounts = np.zeros(shifts.shape[1])
    damping = min(len(amounts), 2)  # as each of several shifts takes its step without the others
    for _ in range(MOST_STEPS if prior else 0):
        residuals, variances = task.residuals(outputs.numpy() + shifts @ amounts[:, None], targets)
        step = (prior * residuals.sum(axis=1) - amounts) / (prior * variances + 1) / damping
        amounts += np.clip(step, -1, 1)
        if np.abs(step).max() < 1e-4:
            break
    offset: Array = shifts @ amounts
    return offset
