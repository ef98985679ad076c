"""The names inside Flower that have no public equal. A test fails if a release moves one."""

from flwr.common.constant import ErrorCode, MessageTypeLegacy
from flwr.compat.common import recorddict_compat as records

__all__ = ["GET_PROPERTIES", "NODE_UNAVAILABLE", "records"]

GET_PROPERTIES = MessageTypeLegacy.GET_PROPERTIES
NODE_UNAVAILABLE = ErrorCode.NODE_UNAVAILABLE
