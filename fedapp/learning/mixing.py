"""The members' shares in a blend, fitted to validation rows from sums alone.

The blend's outputs are linear in the shares, so its loss is convex in them, and Newton's method
needs only a gradient and a Hessian, which add up over rows. The shares need not add up to one:
their total also corrects members that are too sure, or too timid.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.blend import mixed
from fedapp.learning.recipe import FEWEST_VALIDATION_ROWS
from fedapp.learning.tasks.base import Sums, Tally, Task

ROUNDS = 5
# A prior holds each share, and more firmly their total, so that few rows cannot move them far.
EACH_HELD, TOTAL_HELD = 8.0, 32.0


def mixing_sums(task: Task, each_output: Tensor, targets: Array, shares: Array) -> Sums:
    """`each_output` is [members, outputs, rows]."""
    with torch.enable_grad():
        point = torch.tensor(shares, dtype=torch.float64, requires_grad=True)
        loss = task.loss(mixed(each_output, point), task.as_tensor(targets, each_output)).sum()
        (gradient,) = torch.autograd.grad(loss, point, create_graph=True)
        hessian = [torch.autograd.grad(part, point, retain_graph=True)[0] for part in gradient]
    return {
        "rows": np.array([len(targets)]),
        "loss": np.array([loss.item()]),
        "gradient": gradient.detach().numpy(),
        "hessian": torch.stack(hessian).numpy(),
    }


def fit_shares(task: Task, first: Array, sums_at: Callable[[int, Array], Sums]) -> Array:
    """`sums_at` takes the round and the shares, and gives the total of `mixing_sums`."""
    prior = EACH_HELD * np.eye(len(first)) + TOTAL_HELD
    best = first
    shares = first
    best_loss = np.inf
    best_rows = 0
    for round_ in range(ROUNDS):
        sums = sums_at(round_, shares)
        rows = int(sums["rows"][0])
        loss = float(sums["loss"][0])
        offset = shares - first
        if rows < FEWEST_VALIDATION_ROWS:
            break
        held = prior * task.dispersion(Tally(rows, 0, loss))
        # Where a quorum has left out a site, the losses are of other rows and cannot be compared.
        before = best_loss + (best - first) @ held @ (best - first) / 2
        if rows == best_rows and loss + offset @ held @ offset / 2 > before:
            shares = (shares + best) / 2
            continue
        best, best_loss, best_rows = shares, loss, rows
        shares = _newton_step(shares, sums["gradient"] + held @ offset, sums["hessian"] + held)
        if np.abs(shares - best).max() < 0.01:
            return shares
    return best


def _newton_step(shares: Array, gradient: Array, hessian: Array) -> Array:
    """The lowest point of the quadratic where no share is negative, one share at a time.

    >>> _newton_step(np.array([0.5, 0.5]), np.array([-1.0, 4.0]), 2 * np.eye(2)).tolist()
    [1.0, 0.0]
    """
    # Sums are rounded, which could leave nearly equal members a direction that curves downwards.
    lowest = np.linalg.eigvalsh(hessian)[0]
    hessian = hessian + np.eye(len(shares)) * max(1e-3 * hessian.diagonal().mean() - lowest, 0)
    point = shares.copy()
    for index in list(range(len(shares))) * 300:
        slope = gradient[index] + hessian[index] @ (point - shares)
        point[index] = max(point[index] - slope / hessian[index, index], 0)
    return point
