"""What a finished run knows."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct, structs

from fedapp.arrays import Array
from fedapp.federation.protocol import Plan, Pooled, Verdict
from fedapp.learning.blend import Blend
from fedapp.learning.selection import Selection, best_of_each_cycle
from fedapp.learning.tasks.base import Scores, Tally
from fedapp.privacy.audit import Audit
from fedapp.settings import OF_A_SINGLE_NETWORK, Settings
from fedapp.tables.schema import Schema
from fedapp.tables.summary import Summary


class Traffic(Struct):
    """What the server got from one site."""

    messages: int = 0
    size: int = 0


@dataclass(frozen=True)
class Examination:
    scores: dict[str, Scores]  # of the federated model, and of the sites' own together
    overall: Verdict
    verdicts: dict[str, Verdict]  # what each site said of itself
    audit: Audit | None


@dataclass(frozen=True)
class Run:
    settings: Settings  # as the user gave them; they repeat the run
    plan: Plan  # with what was chosen where they left it open
    bins: int
    blend: Blend
    weights: Array
    summaries: dict[str, Summary]
    are_simulated: bool
    are_virtual: bool
    findings: list[str]
    traffic: dict[str, Traffic]
    missed: dict[str, list[int]]  # the cycles that a site was away for
    selections: list[Selection]
    examination: Examination
    pooled: Pooled | None
    boosted: Scores | None

    @property
    def schema(self) -> Schema:
        return self.plan.schema

    @property
    def history(self) -> list[Tally]:
        return best_of_each_cycle(self.selections)

    @property
    def cycle(self) -> int:
        """The chosen one, of the network with the largest share."""
        return self.selections[self.blend.shares(self.weights).argmax()].cycle

    def members(self) -> dict[str, dict[str, Any]]:
        parts = self.blend.members, self.blend.shares(self.weights), self.selections
        return {
            member.name: {
                "share": round(float(share), 3),
                "chosen-cycle": own.cycle,
                "cycles-run": len(own.history),
            }
            for member, share, own in zip(*parts, strict=False)
        }

    def scores(self) -> dict[str, Scores]:
        """Each way of training, on the same test rows."""
        own = self.examination.scores
        pooled = {"pooled": self.pooled.scores} if self.pooled else {}
        pooled |= {"boosting": self.boosted} if self.boosted else {}
        return {"federated": own["federated"]} | pooled | own

    def choices(self) -> dict[str, Any]:
        """The settings that the run has filled in, by their keys."""
        chosen = structs.asdict(self.plan.recipe) | {"bins": self.bins, "task": self.schema.task}
        asked = self.settings.flat()
        keyed = {name.replace("_", "-"): value for name, value in chosen.items()}
        unused = {"pace", "earliest-stop", *(OF_A_SINGLE_NETWORK if self.settings.blend else ())}
        return {
            key: value for key, value in keyed.items() if key not in unused and value != asked[key]
        }
