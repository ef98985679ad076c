"""A strategy's attributes, such as its momentum, in a form that a checkpoint can hold."""

from typing import Any

import numpy as np
from flwr.common import Parameters
from flwr.server.strategy import Strategy

from fedapp.arrays import pack, unpack
from fedapp.errors import FedappError


def strategy_state(strategy: Strategy) -> dict[str, Any]:
    """Functions are code, and no state."""
    return {name: _frozen(value) for name, value in vars(strategy).items() if not callable(value)}


def restore_strategy(strategy: Strategy, state: dict[str, Any]) -> None:
    vars(strategy).update({name: _thawed(name, *value) for name, value in state.items()})


def _frozen(value: Any) -> tuple[str, Any]:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "array", pack(np.asarray(value))
    if isinstance(value, Parameters):
        return "parameters", value.tensors
    if type(value) in (list, tuple, set):
        return type(value).__name__, [_frozen(item) for item in value]
    if type(value) is dict:
        return "dict", [_frozen(item) for item in value.items()]
    if isinstance(value, bool | int | float | str | bytes | None):
        return "plain", value
    return "unknown", type(value).__name__


def _thawed(name: str, kind: str, content: Any) -> Any:
    if kind == "array":
        return unpack(content, np.ndarray).copy()[()]
    if kind == "parameters":
        return Parameters(content, "numpy.ndarray")
    if container := {"list": list, "tuple": tuple, "set": set, "dict": dict}.get(kind):
        return container(_thawed(name, *item) for item in content)
    if kind == "plain":
        return content
    raise FedappError(
        f"The strategy cannot resume: its {name} holds a {content}, which is not stored."
    )
