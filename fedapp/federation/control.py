"""A SuperLink's Control API, which Flower offers in public only through its command line."""

from pathlib import Path

import httpx
from flwr.proto import control_pb2 as control
from flwr.supercore.control.control_http_client import ControlHttpClient


class Control:
    def __init__(self, port: int, authority: Path | None = None) -> None:
        self.client = ControlHttpClient.from_server_address(
            f"127.0.0.1:{port}",
            not authority,
            authority.read_bytes() if authority else None,
            interceptors=[],
        )

    def is_up(self) -> bool:
        try:
            self.client.ListNodes(control.ListNodesRequest())
        except httpx.HTTPError:
            return False
        return True

    def ending(self, run_id: int) -> str:
        """Why a run is over, or nothing if it is not."""
        try:
            runs = self.client.ListRuns(control.ListRunsRequest(run_id=run_id)).run_dict
        except httpx.HTTPError:
            return "the SuperLink has stopped."
        status = runs[run_id].status
        return (status.details or status.sub_status) if status.status == "finished" else ""
