"""Whether the federated model beats a site's own, on the same test rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from fedapp.federation.messages import Verdict

Z_95 = 1.96
CLOSE = 0.03  # an interval inside plus or minus this shows that the two are about as good
JOIN, KEEP = "use the federated model", "keep your own model"
SAME, UNCLEAR = "about as good", "too few rows to tell"


@dataclass(frozen=True)
class Comparison:
    """The difference in accuracy, with Agresti and Min's (2005) interval for paired proportions."""

    rows: int
    difference: float
    low: float
    high: float

    @classmethod
    def of(cls, verdicts: Iterable[Verdict]) -> Self:
        paired = [verdict for verdict in verdicts if verdict.alone]
        rows = sum(verdict.federated.tally.rows for verdict in paired)
        wins = sum(verdict.only_federated_right for verdict in paired)
        losses = sum(verdict.only_alone_right for verdict in paired)
        padded, lead = rows + 2, wins - losses
        margin = Z_95 * math.sqrt(wins + losses + 1 - lead**2 / padded)
        low, high = max(-1, (lead - margin) / padded), min(1, (lead + margin) / padded)
        return cls(rows, lead / rows if rows else 0.0, low, high)

    @property
    def advice(self) -> str:
        if self.low > 0 or self.high < 0:
            return JOIN if self.low > 0 else KEEP
        return SAME if max(-self.low, self.high) <= CLOSE else UNCLEAR
