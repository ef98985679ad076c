"""The names inside Flower that have no public equal. A test fails if a release moves one."""

from flwr.common.constant import MessageTypeLegacy
from flwr.compat.common import recorddict_compat as records
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["GET_PROPERTIES", "allow_messages", "records"]

GET_PROPERTIES = MessageTypeLegacy.GET_PROPERTIES


def allow_messages() -> None:
    """A `Message` asks which task makes it, and outside Flower's own processes there is none."""
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
