"""A SuperLink's Control API, which Flower makes public only through its command line."""

import ssl
from collections.abc import Sequence
from pathlib import Path

import httpx

from fedapp.federation.flower.internals import ControlHttpClient, NodeInfo, api_client
from fedapp.federation.flower.internals import control_calls as calls


class Control:
    """Calls wait for a SuperLink that is busy or paused, and fail at once if it is gone."""

    def __init__(self, port: int, authority: Path | None = None) -> None:
        self.port = port
        trust = ssl.create_default_context(cafile=authority) if authority else False
        http = httpx.Client(
            verify=trust, timeout=None, trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),  # a pause would outlast an idle one
        )  # fmt: skip
        url = f"{'https' if authority else 'http'}://127.0.0.1:{port}"
        self.client = api_client(ControlHttpClient, url, http)

    def is_up(self) -> bool:
        try:
            self.nodes()
        except httpx.HTTPError:
            return False
        return True

    def nodes(self) -> Sequence[NodeInfo]:
        return list(self.client.ListNodes(calls.ListNodesRequest()).nodes_info)

    def register(self, site: str, public_key: str) -> int:
        request = calls.RegisterNodeRequest(public_key=public_key.encode(), name=site)
        return self.client.RegisterNode(request).node_id

    def unregister(self, node: int) -> None:
        self.client.UnregisterNode(calls.UnregisterNodeRequest(node_id=node))

    def stop(self, run_id: int) -> None:
        self.client.StopRun(calls.StopRunRequest(run_id=run_id))

    def active_runs(self) -> int:
        runs = self.client.ListRuns(calls.ListRunsRequest()).run_dict.values()
        return sum(run.status.status != "finished" for run in runs)

    def ending(self, run_id: int) -> str:
        """Why a run is over, or nothing if it is not."""
        try:
            status = (
                self.client.ListRuns(calls.ListRunsRequest(run_id=run_id)).run_dict[run_id].status
            )
        except httpx.HTTPError:
            return "Flower's SuperLink has stopped."
        return (status.details or status.sub_status) if status.status == "finished" else ""
