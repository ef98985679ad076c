"""Federated learning of neural networks on tables."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from fedapp.errors import FedappError, FedappWarning
from fedapp.version import __version__

if TYPE_CHECKING:
    from fedapp.api.estimators import FederatedClassifier, FederatedRegressor
    from fedapp.api.model import load
    from fedapp.api.simulation import evaluate, simulate

__all__ = [
    "FedappError",
    "FedappWarning",
    "FederatedClassifier",
    "FederatedRegressor",
    "__version__",
    "evaluate",
    "load",
    "simulate",
]
_MODULES = {
    "FederatedClassifier": "estimators",
    "FederatedRegressor": "estimators",
    "evaluate": "simulation",
    "load": "model",
    "simulate": "simulation",
}

# Flower reads these when it is first imported, and by default it contacts its makers.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")


def __getattr__(name: str) -> Any:
    """Importing the package stays quick, for the command line's sake."""
    if name not in _MODULES:
        raise AttributeError(f"module 'fedapp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedapp.api.{_MODULES[name]}"), name)
