"""The speed yardstick: NumPyClient, DataLoader, Adam and stock FedAvg on encoded data."""

import time
from functools import cache

import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@cache
def load(path):
    with np.load(path) as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


def build(config, weights=None):
    data, hidden = load(config["data"]), config["hidden"]
    model = nn.Sequential(
        nn.Linear(data["x"].shape[1], hidden),
        nn.Tanh(),
        nn.Linear(hidden, int(data["y"].max()) + 1),
    )
    if weights is not None:
        model.load_state_dict(
            dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True))
        )
    else:
        nn.utils.vector_to_parameters(data["start"], model.parameters())
    return model


def weights_of(model):
    return [value.numpy() for value in model.state_dict().values()]


class Client(NumPyClient):
    def __init__(self, context):
        self.config = context.run_config
        data, node = load(self.config["data"]), context.node_config
        rows = slice(node["partition-id"], None, node["num-partitions"])
        self.rows = TensorDataset(data["x"][rows], data["y"][rows])

    def fit(self, parameters, config):
        model = build(self.config, parameters)
        optimizer = torch.optim.Adam(model.parameters(), self.config["learning-rate"])
        for x, y in DataLoader(self.rows, self.config["batch-size"], shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return weights_of(model), len(self.rows), {}


class Chain(FedAvg):
    def configure_fit(self, server_round, parameters, client_manager):
        everyone = super().configure_fit(server_round, parameters, client_manager)
        everyone.sort(key=lambda pair: pair[0].cid)
        return [everyone[(server_round - 1) % len(everyone)]]


def server_fn(context):
    config = context.run_config
    hops = config["clients"] if config["strategy"] == "sequential" else 1
    data, started = load(config["data"]), time.monotonic()

    def evaluate(server_round, weights, _):
        if server_round % hops:
            return None
        with torch.no_grad():
            predicted = build(config, weights)(data["x_test"]).argmax(1)
        accuracy = (predicted == data["y_test"]).float().mean().item()
        cycle, seconds = server_round // hops, time.monotonic() - started
        print(f"cycle {cycle} accuracy {accuracy:.4f} at {seconds:.3f} s")
        return 0.0, {"accuracy": accuracy}

    strategy = (Chain if config["strategy"] == "sequential" else FedAvg)(
        fraction_evaluate=0.0,
        min_available_clients=config["clients"],
        min_fit_clients=config["clients"],
        evaluate_fn=evaluate,
        initial_parameters=ndarrays_to_parameters(weights_of(build(config))),
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(config["cycles"] * hops))


client = ClientApp(client_fn=lambda context: Client(context).to_client())
server = ServerApp(server_fn=server_fn)
