"""The strategies by name. Each gets those of the run's options that its constructor names."""

from flwr.server.strategy import FedAvg, Strategy

from strategies.sequential import Sequential

STRATEGIES: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "sequential": Sequential,
}
