"""SCAFFOLD (Karimireddy et al. 2020), with the control variates of its option II."""

from typing import Any

import numpy as np
from flwr.common import FitIns, FitRes, NDArray, Parameters, Scalar, parameters_to_ndarrays
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg


class Scaffold(FedAvg):
    """Corrects each client's gradients by how far they stray from the federation's.

    A client's control variate follows from its update, so the server keeps them all. The clients
    stay without state, and a message carries one extra vector instead of two.
    """

    needs_sgd = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.controls: dict[str, NDArray] = {}
        self.sizes: dict[str, int] = {}

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        (self.start,) = parameters_to_ndarrays(parameters)
        self.control = np.zeros_like(self.start)
        rows = sum(self.sizes.values())
        for name in sorted(self.controls):
            self.control += self.controls[name] * (self.sizes[name] / rows)
        return [
            (
                client,
                FitIns(
                    parameters, {**ins.config, "correction": self._correction(client).tobytes()}
                ),
            )
            for client, ins in super().configure_fit(server_round, parameters, client_manager)
        ]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        for client, result in results:
            (end,) = parameters_to_ndarrays(result.parameters)
            mean_step = (self.start - end) / float(result.metrics["summed_rates"])
            self.controls[client.cid] = mean_step - self._correction(client)
            self.sizes[client.cid] = result.num_examples
        return super().aggregate_fit(server_round, results, failures)

    def _correction(self, client: ClientProxy) -> NDArray:
        """A client on its first visit is taken to agree with the others."""
        return self.control - self.controls.get(client.cid, self.control)
