"""What a site's reply must satisfy before the server uses it. Each failure is a `ValueError`."""

import math
from typing import Any

import numpy as np
from flwr.common import FitRes, Parameters

from fedapp.federation.messages import Introduction, Verdict
from fedapp.learning.audit import AUDIT_BINS
from fedapp.learning.metrics import BINS, Counts, Tally
from fedapp.tables.limits import LIMITS
from fedapp.tables.summary import GRID, Summary


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def check_introduction(introduction: Introduction, is_noised: bool) -> None:
    summary, numbers = introduction.summary, introduction.summary.numbers
    rows = (summary.validation_rows, summary.test_rows, summary.unlabelled_rows)
    require(0 < summary.training_rows <= LIMITS["rows"], "impossible row counts")
    require(all(0 <= count <= LIMITS["rows"] for count in rows), "impossible row counts")
    for counts in (summary.classes, *summary.categories.values()):
        require(min(counts.values(), default=1) > 0, "impossible category counts")
        require(
            summary.noised or sum(counts.values()) <= summary.rows, "impossible category counts"
        )
    columns, groups = (len(numbers.names),), numbers.group_sizes.shape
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
    require(bool(summary.noised) == is_noised, "another kind of summary")
    if summary.noised:
        require(summary.noised.counts.shape == (*columns, len(GRID) + 1), "wrong shapes")
        require(
            summary.noised.counts.dtype == np.int32 and summary.noised.noise > 0,
            "impossible counts",
        )


def check_update(result: FitRes, like: Parameters, size: int) -> None:
    """`like` holds `size` float32 weights. An equal header means an equal shape and type."""
    require(len(result.parameters.tensors) == 1, "wrong shapes")
    (update,), (model,) = result.parameters.tensors, like.tensors
    header = len(model) - 4 * size
    require(len(update) == len(model) and update[:header] == model[:header], "wrong shapes")
    require(np.isfinite(np.frombuffer(update, np.float32, offset=header)).all(), "NaN or infinity")


def check_effort(result: FitRes, most_rows: int) -> None:
    require(isinstance(result.num_examples, int), "an impossible row count")
    require(0 < result.num_examples <= most_rows, "an impossible row count")


def check_tally(tally: Tally, most_rows: int) -> None:
    require(tally.correct <= tally.rows <= most_rows, "impossible counts")
    require(0 <= tally.loss < math.inf, "an impossible loss")


def check_verdict(verdict: Verdict, summary: Summary, classes: int) -> None:
    rows = verdict.federated.tally.rows
    require(verdict.only_alone_right + verdict.only_federated_right <= rows, "impossible counts")
    for scores in filter(None, (verdict.federated, verdict.alone)):
        require(scores.classes == classes and scores.tally.rows == rows, "wrong shapes")
        check_tally(scores.tally, summary.test_rows)
        if scores.confusion.cells.size or scores.ranking.cells.size:  # noised scores have neither
            _check_counts(scores.confusion, classes**2, rows)
            _check_counts(scores.ranking, classes * 2 * BINS, rows * classes)
    if audit := verdict.audit:
        _check_counts(audit, 2 * AUDIT_BINS, int(audit.counts.sum()))
        others, members = audit.dense(2, AUDIT_BINS).sum(axis=1)
        require(others == members <= rows, "impossible counts")


def _check_counts(counts: Counts, cells: int, total: int) -> None:
    require(counts.cells.shape == counts.counts.shape == (counts.cells.size,), "wrong shapes")
    require(counts.cells.dtype == counts.counts.dtype == np.int32, "wrong types")
    require(((counts.cells >= 0) & (counts.cells < cells)).all(), "impossible counts")
    require((counts.counts > 0).all() and counts.counts.sum() == total, "impossible counts")
