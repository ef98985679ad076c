"""Dividing a run's privacy budget, with Opacus's Rényi accountant.

A training row is used twice: in the summary and in DP-SGD. A test row is used once, for the
scores, and in nothing else, so those have the whole budget to themselves.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache

from fedapp.errors import RefusalError
from fedapp.settings import Privacy

ORDERS = (1.25, 1.5, 1.75, 2.5, *range(2, 33), 40, 48, 64, 96, 128, 192, 256, 512, 1024)
SUMMARY_SHARE = 0.2  # of the Rényi budget
Use = tuple[float, float, int]  # a Gaussian mechanism's sampling rate, noise multiplier and steps


def epsilon(uses: list[Use], privacy: Privacy) -> float:
    """Half of delta is kept for the chance that a summary names a category of a single row."""
    from opacus.accountants.analysis import rdp

    divergences = sum(
        rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=steps, orders=ORDERS)
        for rate, noise, steps in uses
    )
    with warnings.catch_warnings(action="ignore"):  # that the best order is the first or last
        return float(
            rdp.get_privacy_spent(orders=ORDERS, rdp=divergences, delta=privacy.dp_delta / 2)[0]
        )


@cache
def whole_budget_noise(privacy: Privacy) -> float:
    return _least_noise(lambda noise: [(1.0, noise, 1)], privacy)


def summary_noise(privacy: Privacy) -> float:
    return whole_budget_noise(privacy) / math.sqrt(SUMMARY_SHARE)


def threshold_log_odds(privacy: Privacy) -> float:
    """Naming a single row's category counts 1 + exp(epsilon) times against its half of delta."""
    return math.log(2 / privacy.dp_delta) + math.log1p(math.exp(privacy.dp_epsilon))


def summary_uses(privacy: Privacy) -> list[Use]:
    return [(1.0, summary_noise(privacy), 1)] if privacy.hides("summaries") else []


@cache
def training_noise(privacy: Privacy, rate: float, steps: int) -> float:
    return _least_noise(lambda noise: [*summary_uses(privacy), (rate, noise, steps)], privacy)


def _least_noise(uses: Callable[[float], list[Use]], privacy: Privacy) -> float:
    low, high = 0.1, 1e5
    if epsilon(uses(high), privacy) > privacy.dp_epsilon:
        raise RefusalError("No amount of noise reaches that epsilon. Raise --dp-epsilon.")
    while high / low > 1.002:
        middle = math.sqrt(low * high)
        low, high = (
            (middle, high) if epsilon(uses(middle), privacy) > privacy.dp_epsilon else (low, middle)
        )
    return high
