"""The strategies by name. Each gets those of the run's options that its constructor names.

A class may describe itself with three flags, all false by default: `one_client_a_round`,
`needs_sgd` and `needs_each_update`, which means that a sum of the updates is not enough.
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
