"""What a site's reply must satisfy before the server uses it. Each failure is a `ValueError`."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.federation.protocol import Introduction, Verdict
from fedapp.federation.sums import pair
from fedapp.learning.tasks import TASKS
from fedapp.learning.tasks.base import Sums
from fedapp.tables.limits import LIMITS
from fedapp.tables.summary import GRID, PERIODS, Summary

MOST_ROWS = 1024 * LIMITS["rows"]


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def check_introduction(introduction: Introduction, is_noised: bool) -> None:
    summary = introduction.summary
    numbers = introduction.summary.numbers
    rows = (summary.validation_rows, summary.test_rows, summary.unlabelled_rows)
    require(0 < summary.training_rows <= LIMITS["rows"], "impossible row counts")
    require(all(0 <= count <= LIMITS["rows"] for count in rows), "impossible row counts")
    for name, counts in (("", summary.classes), *summary.categories.items()):
        require(min(counts.values(), default=1) > 0, "impossible category counts")
        may_exceed = summary.noised or name in summary.lists
        require(may_exceed or sum(counts.values()) <= summary.rows, "impossible category counts")
    columns = (len(numbers.names),)
    groups = numbers.group_sizes.shape
    require(
        numbers.count.shape == numbers.mean.shape == numbers.variance.shape == columns,
        "wrong shapes",
    )
    require(numbers.group_means.shape == groups and groups[:-1] == columns, "wrong shapes")
    for values in (numbers.mean, numbers.variance, numbers.group_means):
        require(np.isfinite(values).all(), "NaN or infinity in the summary")
    for sizes in (numbers.count, numbers.group_sizes):
        require(((sizes >= 0) & (sizes <= summary.rows)).all(), "impossible counts of numbers")
    require((numbers.variance >= 0).all(), "a negative variance")
    require(summary.task in TASKS and summary.amount in ("", *numbers.names), "an unknown task")
    require(bool(summary.noised) == is_noised, "another kind of summary")
    if summary.noised:
        waves = np.array(summary.noised.waves)
        require(len(waves) == len(PERIODS) * bool(summary.amount), "wrong shapes")
        require(np.isfinite(waves).all(), "NaN or infinity in the summary")
        require(summary.noised.counts.shape == (*columns, len(GRID) + 1), "wrong shapes")
        require(
            summary.noised.counts.dtype == np.int32 and summary.noised.noise > 0,
            "impossible counts",
        )


def check_weights(arrays: Sequence[Array], size: int) -> None:
    require([(a.shape, a.dtype) for a in arrays] == [((size,), np.float32)], "wrong shapes")
    require(np.isfinite(arrays[0]).all(), "NaN or infinity")


def check_share(addends: Sequence[Array], totals: Sequence[Array]) -> None:
    forms = [[(part.shape, part.dtype) for part in parts] for parts in (addends, totals)]
    require(forms[0] == forms[1], "wrong shapes")


def check_locks(sealed_locks: Mapping[str, bytes], sites: Collection[str]) -> None:
    require({k: len(v) for k, v in sealed_locks.items()} == dict.fromkeys(sites, 32), "wrong locks")


def check_verdict(verdict: Verdict, summary: Summary) -> None:
    require("federated" in verdict.tallies, "no score")
    pairs = {pair(*ways) for ways in combinations(verdict.tallies, 2)}
    require(verdict.squares.keys() == pairs, "wrong shapes")
    require(all(0 <= own < math.inf for own in verdict.squares.values()), "an impossible loss")
    for tally in verdict.tallies.values():
        most_rows = summary.rows + summary.test_rows
        require(0 <= tally.rows == verdict.federated.rows <= most_rows, "impossible counts")
        require(math.isfinite(tally.loss) and 0 <= tally.gauge < math.inf, "an impossible loss")
    figures = (figure or 0 for own in verdict.measures.values() for figure in vars(own).values())
    require(all(map(math.isfinite, figures)), "an impossible measure")


def check_total(sums: Sums) -> None:
    """Masks hide who is at fault. If they fail to cancel, numbers are spread over all 64 bits."""
    for values in sums.values():
        lowest, highest = (-(2.0**60), 2.0**60) if values.dtype.kind == "f" else (0, MOST_ROWS)
        if not (lowest <= values.min() and values.max() <= highest):
            raise FedappError(
                "A sum over the sites is impossible, so one of them sent a faulty share. See "
                "their logs, and start afresh with --overwrite."
            )
