"""Which of two models is better, by the difference in each test row's loss."""

from dataclasses import dataclass
from typing import Self

from fedapp.federation.protocol import Verdict
from fedapp.federation.sums import pair
from fedapp.learning import estimates
from fedapp.learning.estimates import Estimate

CLOSE = 0.02  # an interval inside plus or minus this shows that the two are about as good
FEWEST_ROWS = 10  # with fewer, the spread of the differences is itself a guess
BETTER, WORSE, SAME, UNCLEAR = "better", "worse", "about as good", "unclear"


@dataclass(frozen=True)
class Comparison:
    """By how much a model lowers a row's loss, with the paired 95% t interval."""

    rows: int
    gain: Estimate

    @classmethod
    def of(cls, verdict: Verdict, way: str, rival: str) -> Self | None:
        tallies = verdict.tallies
        rows = verdict.federated.rows
        if rows < 2 or not tallies.keys() >= {way, rival}:
            return None
        total = tallies[rival].loss - tallies[way].loss
        return cls(rows, estimates.mean_of(total, verdict.squares[pair(way, rival)], rows))

    @property
    def outcome(self) -> str:
        low, high = self.gain.low or 0, self.gain.high or 0
        if self.rows < FEWEST_ROWS:
            return UNCLEAR
        if low > 0 or high < 0:
            return BETTER if low > 0 else WORSE
        return SAME if max(-low, high) <= CLOSE else UNCLEAR


@dataclass(frozen=True)
class Advice:
    way: str
    is_own_result: bool  # or else the site's rows cannot tell, and all sites' have decided


def advice(own: Verdict, overall: Verdict, joint: str) -> Advice:
    """Which model a site should use. It is `joint`, unless another is clearly better: on the
    site's own test rows or, where those leave it open, on all sites' together."""

    def outcome(verdict: Verdict, rival: str) -> str:
        comparison = Comparison.of(verdict, joint, rival) if rival != joint else None
        return comparison.outcome if comparison else UNCLEAR

    rivals = sorted(own.tallies, key=lambda way: own.tallies[way].loss)
    for rival in rivals:
        if outcome(own, rival) == WORSE:
            return Advice(rival, True)
    for rival in rivals:
        if outcome(overall, rival) == WORSE and outcome(own, rival) != BETTER:
            return Advice(rival, False)
    return Advice(joint, outcome(own, "alone") == BETTER)
