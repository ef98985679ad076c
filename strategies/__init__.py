"""The strategies by name. Each gets those of the run's options that its constructor names.

A class may describe itself with the flags `one_client_a_round` and `needs_sgd`. It can be used
with secure aggregation if it is in `SUM_IS_ENOUGH`, or sets `needs_each_update = False`.
"""

from flwr.server.strategy import FedAdam, FedAvg, FedAvgM, FedMedian, FedProx, FedYogi, Strategy

from strategies.scaffold import Scaffold
from strategies.sequential import Sequential

STRATEGIES: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedprox": FedProx,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedmedian": FedMedian,
    "scaffold": Scaffold,
    "sequential": Sequential,
}
SUM_IS_ENOUGH = {FedAvg, FedAvgM, FedProx, FedAdam, FedYogi}
