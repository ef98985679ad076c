"""What a finished run knows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct, structs

from fedapp.arrays import Array
from fedapp.federation.protocol import Plan, Pooled, Verdict
from fedapp.learning.blend import Blend
from fedapp.learning.coefficients import Coefficient
from fedapp.learning.selection import Selection, best_of_each_cycle
from fedapp.learning.tasks.base import Scores, Tally
from fedapp.runs.examination import Examination
from fedapp.settings import OF_A_SINGLE_NETWORK, Settings
from fedapp.tables.schema import Schema
from fedapp.tables.summary import Summary


class Traffic(Struct):
    """What the server got from one site."""

    messages: int = 0
    size: int = 0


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
    overlap: str  # why the model may have trained on some test rows, if it may
    traffic: dict[str, Traffic]
    missed: dict[str, list[int]]  # the cycles that a site was away for
    selections: list[Selection]  # none without cycles, as for a linear model
    examination: Examination
    is_evaluation: bool = False  # of a stored model, with no training
    held_out: Examination | None = None
    left_out: dict[str, Verdict] = field(default_factory=dict)  # each on a model of the others
    coefficients: list[Coefficient] = field(default_factory=list)
    # Only a simulation has these.
    pooled: Pooled | None = None
    boosted: Scores | None = None
    offsets: dict[str, list[float]] = field(default_factory=dict)

    @property
    def schema(self) -> Schema:
        return self.plan.schema

    @property
    def history(self) -> list[Tally]:
        return best_of_each_cycle(self.selections)

    @property
    def cycle(self) -> int:
        """The chosen one, of the network with the largest share."""
        if not self.selections:
            return 0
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

    def rows_at(self, site: str) -> tuple[int, int, int]:
        """Those for training, validation and testing."""
        summary = self.summaries[site]
        is_held_out = site in self.plan.held_out
        if not (is_held_out or self.is_evaluation):
            return summary.training_rows, summary.validation_rows, summary.test_rows
        is_whole = is_held_out and not self.settings.hides("scores")
        return 0, 0, summary.test_rows + summary.rows * is_whole

    def scores(self) -> dict[str, Scores]:
        """Each way of training, on the same test rows."""
        own = self.examination.scores
        pooled = {"pooled": self.pooled.scores} if self.pooled else {}
        pooled |= {"boosting": self.boosted} if self.boosted else {}
        return {"federated": own["federated"]} | pooled | own

    def caveats(self) -> Iterator[str]:
        """What a reader of the headline must know."""
        yield from filter(None, [self.overlap])
        if (federated := self.examination.scores["federated"]).sums:
            yield from self.blend.task.caveats(federated)
        if self.settings.chooses_threshold and not (self.schema.threshold or self.is_evaluation):
            yield (
                f"No threshold meets {self.settings.threshold} on the validation rows, so the "
                "likelier class is predicted."
            )

    def choices(self) -> dict[str, Any]:
        """The settings that the run has filled in, by their keys."""
        chosen = structs.asdict(self.plan.recipe) if self.selections else {}
        chosen |= {"bins": self.bins, "task": self.schema.task, "positive": self.schema.positive}
        chosen |= {"threshold": self.schema.threshold} if self.schema.threshold else {}
        asked = self.settings.flat()
        keyed = {name.replace("_", "-"): value for name, value in chosen.items()}
        unused = {"pace", "earliest-stop", *(OF_A_SINGLE_NETWORK if self.settings.blend else ())}
        return {
            key: value for key, value in keyed.items() if key not in unused and value != asked[key]
        }
