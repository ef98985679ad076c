"""Predicting the time to an event, by proportional hazards that are constant within intervals.

Cox's loss compares rows across sites. This one, the piecewise exponential model's (Friedman 1982),
is a sum over rows. The network gives a row's log risk, and each interval has a bias of its own.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from msgspec import structs

from fedapp.arrays import Array
from fedapp.errors import FedappError, listed
from fedapp.learning.tasks import life_table, ranking
from fedapp.learning.tasks.base import (
    Chart,
    Estimates,
    Line,
    Scores,
    Sums,
    Tally,
    Task,
    refuse_settings,
)
from fedapp.settings import Network, Settings
from fedapp.tables.reading.outcomes import Outcome, OutcomeColumns
from fedapp.tables.schema import Hazards, Schema
from fedapp.tables.spellings import MAYBE_MISSING, NO, SIGNS, YES, category_key
from fedapp.tables.summary import Summaries
from fedapp.tables.table import Table

if TYPE_CHECKING:
    from torch import Tensor

STATES = ("censored", "event")
SPELLINGS = (
    {"0", *NO, "censored", "alive", "living"},
    {"1", *YES, "event", "dead", "died", "deceased", "death"},
)
MOST_INTERVALS, EVENTS_AN_INTERVAL = 12, 25
FINER = 3  # times as many for a linear model, which brings its coefficients close to Cox's
TIME_STEPS, MOST_GROUPS = 256, 200  # of the counts behind the scores
STEEPEST = 12.0  # a log hazard past which the loss goes on as a line, so that it cannot overflow
FEWEST_EVENTS = 10
RISK_GROUPS = ("low risk", "middle risk", "high risk")


class Survival(Task):
    """Targets are a row's time at risk in each interval, then 1 where its event fell, then its
    step on the grid of times."""

    PRIOR = 4.0
    RATIO = "hazard ratio"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        assert schema.hazards
        self.hazards: Hazards = schema.hazards
        self.starts = np.array(self.hazards.starts)
        self.intervals = len(self.starts)
        self.grid = np.array(self.hazards.grid)

    @classmethod
    def recognises(cls, columns: OutcomeColumns) -> bool:
        return bool(columns.reading.time)

    @classmethod
    def read(cls, columns: OutcomeColumns, name: str) -> Outcome:
        reading = columns.reading
        labels = columns.categories()
        if not reading.time:
            raise FedappError("Say with --time which column has the time to the event or the end.")
        keys = [category_key(spelling) for spelling in labels.categories]
        if unknown := set(keys).difference(*SPELLINGS, MAYBE_MISSING, SIGNS):
            raise FedappError(
                f"{columns.where} must say whether the event happened, as 1 and 0 or yes and no, "
                f"but has {listed(sorted(unknown), 3)}. Map its values with --recode "
                f"'{reading.label}:OLD=1'."
            )
        states = [0 if k in SPELLINGS[0] else 1 if k in SPELLINGS[1] else -1 for k in keys]
        events = pd.Categorical.from_codes(
            np.array([*states, -1])[labels.codes], pd.Index(STATES, dtype=object)
        )
        return Outcome(name, classes=events, amount=reading.time, least_amount=0)

    @classmethod
    def complete(cls, schema: Schema, summaries: Summaries, settings: Settings) -> Schema:
        refuse_settings(settings, schema.task, "classes", "output", "boosting")
        if not (times := schema.amount) or times.mean <= 0:
            raise FedappError(
                "The times are all alike, or each site has too few rows to summarise them. "
                "Check --time."
            )
        rows = sum(summary.rows for summary in summaries.values())
        # A real site rounds its count down, and hides a small one.
        events = sum(s.classes.get("event", 0) + s.grain // 2 for s in summaries.values())
        if not (events or any(summary.noised for summary in summaries.values())):
            raise FedappError(f"The label {schema.label!r} shows no event. Check --label.")
        known = np.maximum(times.edges, 0)
        distinct = np.unique(known)  # or a fixed end of follow-up would take all the quantiles

        def quantiles(points: Array, count: int) -> Array:
            levels = np.linspace(0, len(points) - 1, count + 1)
            return np.unique(np.interp(levels, np.arange(len(points)), points))

        finer = FINER if schema.is_linear and not settings.dp_epsilon else 1
        intervals = int(np.clip(events * finer // EVENTS_AN_INTERVAL, 2, MOST_INTERVALS * finer))
        inner = quantiles(distinct, intervals)[1:-1]
        quartiles = quantiles(distinct, 4)[1:-1] if len(distinct) > 1 else [times.mean]
        horizons = sorted(set(settings.horizon or (float(f"{t:.2g}") for t in quartiles)))
        # Evenly spaced steps too, as the quantiles say nothing about the ends.
        even = np.r_[np.linspace(0, 1, 17) ** 2 * known[0], np.linspace(0, 1.5, 65) * known[-1]]
        hazards = Hazards(
            starts=(0.0, *inner.tolist()),
            rate=max(events, 0.01 * rows) / rows / times.mean,
            horizons=tuple(horizons),
            grid=tuple(np.unique(np.r_[quantiles(known, TIME_STEPS), even, horizons]).tolist()),
        )
        return structs.replace(schema, classes=STATES, hazards=hazards)

    def findings(self, summaries: Summaries) -> Iterator[str]:
        if not any("event" in summary.classes for summary in summaries.values()):
            yield "No site has enough events to report their number. Check that 1 means the event."

    def head(self, network: Network) -> tuple[int, int]:
        return 1, self.intervals

    def targets(self, table: Table, rows: Array) -> tuple[Array, Array]:
        assert table.labels is not None
        times = table.amounts[rows]
        has_event = table.labels.codes[rows] == 1
        # With no time at risk at all, an event's loss would fall for ever as its hazard rises.
        shortest = 0.01 * (self.starts[1] if self.intervals > 1 else 1 / self.hazards.rate)
        interval = np.maximum(self.starts.searchsorted(times) - 1, 0)
        events = (interval[:, None] == np.arange(self.intervals)) & has_event[:, None]
        parts = self._exposures(np.maximum(times, shortest)), events, self.grid.searchsorted(times)
        return np.column_stack(parts).astype(np.float32), np.ones(len(rows), bool)

    def no_targets(self) -> Array:
        return np.empty((0, 2 * self.intervals + 1), np.float32)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        exposures, events, _ = targets.tensor_split([self.intervals, 2 * self.intervals], -2)
        capped = outputs.clamp(max=STEEPEST)
        hazards = capped.exp() * (outputs - capped + 1)
        return (exposures * hazards - events * outputs).sum(-2, keepdim=True)

    def residuals(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        hazards = np.exp(np.minimum(outputs, STEEPEST))
        expected = (targets[:, : self.intervals].T * hazards).sum(axis=0, keepdims=True)
        return self.strata(targets) - expected, expected.sum(axis=1)

    def strata(self, targets: Array) -> Array:
        has_event: Array = targets[:, self.intervals : -1].sum(axis=1).astype(int)
        return has_event

    def profile(self, outputs: "Tensor") -> Sums:
        return {"ranked": ranking.histogram(self._risk(outputs).numpy())}

    def groups(self, profile: Sums, min_count: int) -> Sums:
        fewest = max(min_count, int(profile["ranked"].sum()) // MOST_GROUPS)
        return {"of-bins": ranking.group_bins(profile["ranked"], fewest)}

    def sums(self, outputs: "Tensor", targets: Array, groups: Sums) -> Sums:
        group = groups["of-bins"][ranking.bins_of(self._risk(outputs).numpy())]
        counts = np.zeros((2, groups["of-bins"][-1] + 1, len(self.grid) + 1), int)
        np.add.at(counts, (self.strata(targets), group, targets[:, -1].astype(int)), 1)
        chances = self._survival(outputs, self._times()).numpy()
        survival = [np.bincount(group, chance, counts.shape[1]) for chance in chances]
        return {"endings": counts, "survival": np.stack(survival).astype(float)}

    def tally_metrics(self, tally: Tally) -> dict[str, float]:
        return {"loss": tally.loss / tally.rows}

    def measures(self, scores: Scores) -> Estimates:
        briers = self._briers()
        measures = self.known_measures(scores, "c-index", *briers, "loss")
        if scores.sums:
            endings = scores.sums["endings"]
            measures["c-index"] = life_table.concordance(endings)
            rows = endings.sum(axis=(0, 2))
            for name, horizon in zip(briers, self.hazards.horizons, strict=True):
                chances = scores.sums["survival"][self._times().searchsorted(horizon)]
                step = int(self.grid.searchsorted(horizon))
                measures[name] = life_table.brier(endings, chances / rows, step)
        return measures

    def leading(self) -> dict[str, float | None]:
        return dict.fromkeys(["c-index", *self._briers()[:3]])

    def details(self, scores: Scores) -> dict[str, Any]:
        return {"events": int(scores.sums["endings"][1].sum())}

    def caveats(self, scores: Scores) -> Iterator[str]:
        if (events := scores.sums["endings"][1].sum()) < FEWEST_EVENTS:
            yield f"The test rows have only {events} events, too few to rely on these figures."
        measures = self.measures(scores)
        horizons = map(_text, self.hazards.horizons)
        if late := [horizon for horizon in horizons if not measures[f"brier-{horizon}"]]:
            yield (
                f"No test row was followed beyond {listed(late)}. Predictions for such a horizon "
                "are untested, and have no Brier score."
            )

    def charts(self, scores: Mapping[str, Scores]) -> Iterator[Chart]:
        federated = next(iter(scores.values()))
        lines = []
        endings = federated.sums["endings"]
        times = self._times()
        level = ranking.quantile_groups(endings.sum(axis=(0, 2)), len(RISK_GROUPS))
        for index, name in enumerate(RISK_GROUPS):
            censored, events = endings[:, level == index].sum(axis=1)
            if not (rows := censored.sum() + events.sum()):
                continue
            last = min(np.flatnonzero(censored + events)[-1] + 1, len(self.grid))
            seen = zip(self.grid[:last], life_table.kaplan_meier(events, censored), strict=False)
            predicted = federated.sums["survival"][:, level == index].sum(axis=1) / rows
            lines.append(Line(name, [(0, 1), *seen], is_stepped=True, colour=index))
            points = [(0, 1), *zip(times, predicted, strict=True)]
            shown = [point for point in points if point[0] <= self.grid[last - 1]]
            lines.append(Line("", shown, is_reference=True, colour=index))
        assert self.schema.amount
        title = "Observed (Kaplan-Meier) and predicted (dashed), by third of the risk"
        yield Chart(
            title, self.schema.amount.name, "still without the event", lines, is_percent=True
        )

    def predictions(self, outputs: "Tensor") -> dict[str, "Tensor"]:
        horizons = self.hazards.horizons
        chances = self._survival(outputs, np.array(horizons))
        named = {f"survival_{_text(t)}": chances[index] for index, t in enumerate(horizons)}
        return {"risk": self._risk(outputs).exp()} | named

    def _briers(self) -> list[str]:
        return [f"brier-{_text(horizon)}" for horizon in self.hazards.horizons]

    def _exposures(self, times: Array) -> Array:
        """The time in each interval, [times, intervals], in units of the overall event rate."""
        lengths = np.diff(self.starts, append=np.inf)
        exposures: Array = np.clip(times[:, None] - self.starts, 0, lengths) * self.hazards.rate
        return exposures

    def _risk(self, outputs: "Tensor") -> "Tensor":
        """The log of the hazard over the overall event rate, as the mean of the intervals."""
        return outputs.mean(0)

    def _survival(self, outputs: "Tensor", times: Array) -> "Tensor":
        hazards = outputs.clamp(max=50).exp()
        return (-outputs.new_tensor(self._exposures(times)) @ hazards).exp()

    def _times(self) -> Array:
        """Those at which predicted survival is summed: the horizons, and enough for a curve."""
        return np.unique(np.r_[self.hazards.horizons, np.linspace(0, self.grid[-1], 25)[1:]])


def _text(horizon: float) -> str:
    """
    >>> _text(365.0), _text(0.5), _text(1e6)
    ('365', '0.5', '1000000')
    """
    return f"{horizon:.12g}"
