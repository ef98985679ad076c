"""Federated learning of neural networks on tables."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedapp.errors import FedappError
from fedapp.version import __version__

if TYPE_CHECKING:
    from fedapp.classifier import FederatedClassifier
    from fedapp.model import Model

__all__ = ["FedappError", "FederatedClassifier", "__version__", "load"]


# Flower reads these when it is first imported, and by default it contacts its makers.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")


def load(run: str | Path) -> "Model":
    """The model in a run folder, with `predict` and `predict_proba` for DataFrames and files."""
    from fedapp.model import Model

    return Model.load(run)


def __getattr__(name: str) -> Any:
    """Importing the package stays quick, for the command line's sake."""
    if name != "FederatedClassifier":
        raise AttributeError(f"module 'fedapp' has no attribute {name!r}")
    from fedapp.classifier import FederatedClassifier

    return FederatedClassifier
