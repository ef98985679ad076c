"""A site's own offset on the shared model's outputs, shrunk as far as its rows warrant.

The offsets have a normal prior. Its variance is estimated from four sums over the sites: by how
much more their residuals scatter than chance would make them. Where they do not, it is 0.
"""

import numpy as np
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.tasks.base import Sums, Tally, Task

MOST_STEPS = 50


def scatter_sums(task: Task, outputs: Tensor, targets: Array) -> Sums:
    """A residual's square is expected to be `dispersion * (variance + prior * variance^2)`."""
    residuals, variances = task.residuals(outputs.numpy(), targets)
    weights = 1 / (variances + 1)  # or a class that hardly occurs would decide
    moments = [weights @ part for part in (residuals**2, variances, variances**2)]
    loss = task.row_losses(outputs, targets).sum()
    return {"rows": np.array([len(targets)]), "scatter": np.array([*moments, loss])}


def prior_variance(task: Task, sums: Sums) -> float:
    """In units of the task's dispersion."""
    observed, by_chance, by_the_prior, loss = sums["scatter"].tolist()
    if not by_the_prior:
        return 0.0
    dispersion = task.dispersion(Tally(int(sums["rows"][0]), 0, loss))
    return float(max(observed / dispersion - by_chance, 0) / by_the_prior)


def own_offset(task: Task, outputs: Tensor, targets: Array, prior: float) -> Array:
    """What to add to each output: the likeliest under the prior, by Newton's method."""
    shifts = task.shifts()
    amounts = np.zeros(shifts.shape[1])
    damping = min(len(amounts), 2)  # as each of several shifts takes its step without the others
    for _ in range(MOST_STEPS if prior else 0):
        residuals, variances = task.residuals(outputs.numpy() + shifts @ amounts[:, None], targets)
        step = (prior * residuals - amounts) / (prior * variances + 1) / damping
        amounts += np.clip(step, -1, 1)
        if np.abs(step).max() < 1e-4:
            break
    offset: Array = shifts @ amounts
    return offset
