"""What a run tells whoever is watching, and how its metrics are written."""

from collections.abc import Callable

from msgspec import Struct

NAMES = {"auc": "AUC", "rmse": "RMSE", "mae": "MAE", "r2": "R²", "c-index": "C-index"}


class Progress(Struct, frozen=True):
    """A step of a run, for whoever is watching."""

    text: str
    cycle: int = 0
    cycles: int = 0
    is_notice: bool = False  # it stays on the screen

    def is_minor(self) -> bool:
        """Whether a log can do without it, and so get some ten lines of cycles."""
        return bool(self.cycle % max(1, self.cycles // 10))


Watcher = Callable[[Progress], None]


def metric_name(key: str) -> str:
    """
    >>> [metric_name(key) for key in ("balanced-accuracy", "r2", "brier-365")]
    ['balanced accuracy', 'R²', 'Brier at 365']
    """
    return NAMES.get(key) or key.replace("brier-", "Brier at ").replace("-", " ")


def metric_text(key: str, value: float | None) -> str:
    """
    >>> [metric_text("rmse", value) for value in (0.25, 123456.7, 0.000123)]
    ['0.250', '123,457', '0.000123']
    """
    if value is None:
        return "-"
    if key.endswith("accuracy"):
        return f"{value:.1%}"
    size = abs(value)
    return f"{value:,.0f}" if size >= 1000 else f"{value:.3f}" if size >= 0.01 else f"{value:.3g}"
