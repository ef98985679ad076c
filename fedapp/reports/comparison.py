"""Whether the federated model beats a site's own, on the same test rows."""

import math
from dataclasses import dataclass
from typing import Self

from fedapp.federation.protocol import Verdict

CLOSE = 0.02  # an interval inside plus or minus this shows that the two are about as good
FEWEST_ROWS = 10  # with fewer, the spread of the differences is itself a guess
JOIN, KEEP = "use the federated model", "keep your own model"
SAME, UNCLEAR = "about as good", "too few rows to tell"


@dataclass(frozen=True)
class Comparison:
    """By how much the federated model lowers a row's loss, with the paired 95% t interval."""

    rows: int
    gain: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of(cls, verdict: Verdict) -> Self:
        from scipy.special import stdtrit

        rows = verdict.alone.rows if verdict.alone else 0
        if not verdict.alone or rows < 2:
            return cls(0)
        gain = (verdict.alone.loss - verdict.federated.loss) / rows
        variance = max(verdict.squares - rows * gain**2, 0) / (rows - 1)
        margin = float(stdtrit(rows - 1, 0.975)) * math.sqrt(variance / rows)
        return cls(rows, gain, gain - margin, gain + margin)

    @property
    def advice(self) -> str:
        if self.rows < FEWEST_ROWS:
            return UNCLEAR
        if self.low > 0 or self.high < 0:
            return JOIN if self.low > 0 else KEEP
        return SAME if max(-self.low, self.high) <= CLOSE else UNCLEAR
