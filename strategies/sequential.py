"""Sequential learning (Pustozerova, Rauber and Mayer 2021): the weights go from site to site."""

import numpy as np
from flwr.common import FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy


class Sequential(Strategy):
    """Selects one client a round, so a cycle through n clients takes n rounds."""

    one_client_a_round = True

    def __init__(self, *, initial_parameters: Parameters, shuffle: bool = True, seed: int = 0):
        self.initial_parameters = initial_parameters
        self.shuffle = shuffle
        self.seed = seed

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return self.initial_parameters

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        clients = client_manager.all()
        cycle, hop = divmod(server_round - 1, len(clients))
        if self.shuffle:
            hop = np.random.default_rng([self.seed, cycle]).permutation(len(clients))[hop]
        return [(clients[sorted(clients)[hop]], FitIns(parameters, {}))]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Without a result the server keeps its weights, and the next client starts from them."""
        return (results[0][1].parameters if results else None), {}

    def configure_evaluate(self, *_: object, **__: object) -> list:  # type: ignore[type-arg]
        return []

    def aggregate_evaluate(self, *_: object, **__: object) -> tuple[None, dict[str, Scalar]]:
        return None, {}

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        return None
