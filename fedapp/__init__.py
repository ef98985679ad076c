"""Federated learning of neural networks on tables."""

import os

__version__ = "0.1.0"

# Flower reads these when it is first imported, and by default it contacts its makers.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
