"""What a run tells whoever is watching, and how its metrics are written."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

NAMES = {
    "auc": "AUC", "rmse": "RMSE", "mae": "MAE", "r2": "R²", "c-index": "C-index",
    "brier": "Brier score", "ppv": "PPV", "npv": "NPV",
}  # fmt: skip
SHARES = ("accuracy", "sensitivity", "specificity", "ppv", "npv", "flagged")


class Progress(Struct, frozen=True):
    """A step of a run, for whoever is watching."""

    text: str
    cycle: int = 0
    cycles: int = 0
    is_notice: bool = False  # it stays on the screen
    is_detail: bool = False  # a log can do without it
    baselines: float = 0  # they follow the cycles, and take about so many times as long

    def is_minor(self) -> bool:
        """Whether a log can do without it, and so get some ten lines of cycles."""
        return self.is_detail or bool(self.cycle % max(1, self.cycles // 10))


Watcher = Callable[[Progress], None]


def metric_name(key: str) -> str:
    """
    >>> [metric_name(key) for key in ("balanced-accuracy", "r2", "brier-365")]
    ['balanced accuracy', 'R²', 'Brier at 365']
    """
    return NAMES.get(key) or key.replace("brier-", "Brier at ").replace("-", " ")


def metric_range(key: str) -> tuple[float, float]:
    if key.startswith("calibration"):
        return -math.inf, math.inf
    return {"r2": (-math.inf, 1), "rmse": (0, math.inf), "mae": (0, math.inf)}.get(key, (0, 1))


def metric_text(key: str, value: float | None) -> str:
    """
    >>> [metric_text("rmse", value) for value in (0.25, 123456.7, 0.000123)]
    ['0.250', '123,457', '0.000123']
    """
    if value is None:
        return "-"
    if key.endswith(SHARES):
        return f"{value:.1%}"
    if key.startswith("calibration"):
        return f"{value:z.2f}"
    size = abs(value)
    return f"{value:,.0f}" if size >= 1000 else f"{value:.3f}" if size >= 0.01 else f"{value:.3g}"


def estimate_text(key: str, value: float | None, interval: Sequence[float | None] | None) -> str:
    """
    >>> estimate_text("auc", 0.8, (0.75, 0.85)), estimate_text("ppv", 0.8, None)
    ('0.800 (0.750 to 0.850)', '80.0%')
    """
    if not interval or interval[0] is None:
        return metric_text(key, value)
    return "{} ({} to {})".format(*(metric_text(key, figure) for figure in (value, *interval)))
