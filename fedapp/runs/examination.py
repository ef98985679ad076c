"""What testing a model at some sites has found."""

from dataclasses import dataclass, field

from fedapp.federation.protocol import Verdict
from fedapp.learning.estimates import Estimate
from fedapp.learning.tasks.base import Scores
from fedapp.privacy.audit import Audit
from fedapp.runs.comparison import Advice, Comparison, advice


@dataclass(frozen=True)
class Examination:
    scores: dict[str, Scores]  # of the federated model, and of the sites' own together
    overall: Verdict
    verdicts: dict[str, Verdict]  # what each site said of itself
    audit: Audit | None = None
    prior: float | None = None  # the variance of the sites' offsets
    subgroups: dict[str, dict[str, Scores]] = field(default_factory=dict)  # by column and value
    importance: dict[str, Estimate] = field(default_factory=dict)

    @property
    def joint(self) -> str:
        """What joining gives a site. No test row has a say in that."""
        return "adapted" if self.prior else "federated"

    def joining(self, verdict: Verdict) -> Comparison | None:
        return Comparison.of(verdict, self.joint, "alone")

    def advice(self, verdict: Verdict) -> Advice:
        return advice(verdict, self.overall, self.joint)
