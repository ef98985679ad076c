"""The one cycle loop: it keeps each model's best cycle, and stops it, by validation rows alone."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec import Struct, field

from fedapp.arrays import Array
from fedapp.errors import RefusalError
from fedapp.learning.recipe import Recipe
from fedapp.learning.tasks.base import Tally

FEWEST_ROWS = 20  # with fewer validation rows the choice would be chance, so the last cycle is kept
# Takes the positions of the unfinished models, and gives each one's next weights and their score.
Advance = Callable[[list[int]], Iterable[tuple[int, Array, Tally]]]


class DivergedError(RefusalError):
    def __init__(self) -> None:
        super().__init__("The loss became NaN or infinite. Lower --learning-rate.")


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
        is_judged = recipe.early_stopping and FEWEST_ROWS <= score.rows == best.rows
        if not (is_judged and score.loss > best.loss):
            self.cycle, self.weights = len(self.history), weights.copy()

    def is_finished(self, recipe: Recipe) -> bool:
        cycles = len(self.history)
        return cycles >= recipe.cycles or cycles - self.cycle >= recipe.patience


def run_cycles(
    advance: Advance, selections: Sequence[Selection], recipes: Sequence[Recipe]
) -> None:
    """A federation is one model. The baselines are one for each site, side by side."""
    while unfinished := [i for i, own in enumerate(selections) if not own.is_finished(recipes[i])]:
        for index, weights, score in advance(unfinished):
            selections[index].consider(weights, score, recipes[index])
