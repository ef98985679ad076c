"""The one cycle loop: validation rows alone say which cycle a network keeps, and when it stops."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

import numpy as np
from msgspec import Struct, field

from fedapp.arrays import Array
from fedapp.errors import RefusalError
from fedapp.learning.recipe import FEWEST_VALIDATION_ROWS, Recipe
from fedapp.learning.tasks.base import Tally

FAR_BEHIND = 2.0  # times the best loss in a blend
Place = tuple[int, int]  # which model, and which of its networks
# Takes the places of the unfinished networks, and gives each one's next weights and their score.
Advance = Callable[[list[Place]], Iterable[tuple[Place, Array, Tally]]]


class DivergedError(RefusalError):
    def __init__(self, text: str = "The loss became NaN or infinite. Lower --learning-rate."):
        super().__init__(text)  # an argument, so that it can be sent from a worker process


class Selection(Struct):
    history: list[Tally] = []
    cycle: int = 0
    weights: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    def consider(self, weights: Array, score: Tally, recipe: Recipe) -> None:
        """Take the next cycle's weights and their validation score."""
        if not (math.isfinite(score.loss) and np.isfinite(weights).all()):
            raise DivergedError
        self.history.append(score)
        best = self.history[self.cycle - 1]
        # Where a quorum has left out a site, the scores are of other rows and cannot be compared.
        is_judged = recipe.early_stopping and FEWEST_VALIDATION_ROWS <= score.rows == best.rows
        if not (is_judged and score.loss > best.loss):
            self.cycle = len(self.history)
            self.weights = weights.copy()

    @property
    def best_loss(self) -> float:
        best = self.history[self.cycle - 1]
        return best.loss / best.rows if best.rows >= FEWEST_VALIDATION_ROWS else math.nan


def unfinished(networks: Sequence[Selection], recipe: Recipe) -> list[int]:
    """Among one model's networks. One that has stopped stays so."""
    cycles = max(len(own.history) for own in networks)
    running = [i for i, own in enumerate(networks) if len(own.history) == cycles < recipe.cycles]
    if cycles < max(recipe.earliest_stop, 1) or not recipe.early_stopping:
        return running
    lowest = min(own.best_loss for own in networks)
    limit = FAR_BEHIND * lowest if lowest > 0 and recipe.earliest_stop else math.inf
    return [
        index
        for index in running
        if cycles - networks[index].cycle < recipe.patience
        and not networks[index].best_loss > limit
    ]


def best_of_each_cycle(networks: Sequence[Selection]) -> list[Tally]:
    cycles = zip_longest(*(own.history for own in networks))
    return [min(filter(None, scores), key=lambda score: score.loss) for scores in cycles]


def run_cycles(
    advance: Advance, models: Sequence[Sequence[Selection]], recipes: Sequence[Recipe]
) -> None:
    """A federation is one model. The baselines are one for each site, side by side."""
    while places := [
        (model, network)
        for model, networks in enumerate(models)
        for network in unfinished(networks, recipes[model])
    ]:
        for (model, network), weights, score in advance(places):
            models[model][network].consider(weights, score, recipes[model])
