"""Building a Flower strategy from the settings, and the clients that it chooses from."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flwr.common import Parameters
from flwr.server.client_manager import SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion
from flwr.server.strategy import Strategy

from fedapp.errors import FedappError, listed, suggestion
from fedapp.learning.recipe import Recipe
from fedapp.randomness import generator
from fedapp.settings import Settings
from strategies import STRATEGIES, SUM_IS_ENOUGH


@dataclass(frozen=True)
class StrategyKind:
    """All that the server learns from a strategy's class, as docs/recipe.md promises it."""

    name: str
    strategy: type[Strategy]
    keywords: list[str]  # of its constructor
    is_sequential: bool
    needs_sgd: bool
    needs_each_update: bool

    @property
    def has_momentum(self) -> bool:
        return "server_momentum" in self.keywords

    def build(self, settings: Settings, recipe: Recipe, initial: Parameters) -> Strategy:
        options: dict[str, Any] = {
            "initial_parameters": initial,
            "min_fit_clients": 1,
            "min_evaluate_clients": 1,
            "min_available_clients": 1,
            "fit_metrics_aggregation_fn": lambda _: {},
            "fraction_fit": settings.fraction + 1e-9,  # Flower rounds down, and 0.29 * 100 < 29
            "server_momentum": recipe.server_momentum,
            "server_learning_rate": settings.server_learning_rate or 1.0,
            "eta": settings.server_learning_rate or 0.01,
            "tau": 1e-3,  # Reddi et al. 2021; Flower's 1e-9 moves every weight by the full rate
            "proximal_mu": settings.proximal_mu,
            "shuffle": settings.order == "shuffled",
            "seed": settings.seed,
        }
        try:
            return self.strategy(**{key: options[key] for key in self.keywords if key in options})
        except TypeError as error:
            raise FedappError(
                f"The strategy {self.name} cannot be built: {error}. Give that argument a "
                "default in a subclass."
            ) from None


def strategy_named(name: str) -> StrategyKind:
    strategy = STRATEGIES.get(name) or _imported(name)
    is_sequential = getattr(strategy, "one_client_a_round", False)
    # A strategy from elsewhere must say that a sum is enough, or it would get means unawares.
    needs_each = getattr(strategy, "needs_each_update", strategy not in SUM_IS_ENOUGH)
    needs_sgd = getattr(strategy, "needs_sgd", False)
    return StrategyKind(
        name, strategy, _keywords(strategy), is_sequential, needs_sgd, needs_each or is_sequential
    )


def check_strategy(settings: Settings) -> None:
    kind = strategy_named(name := settings.strategy)
    if kind.needs_sgd and settings.optimizer != "sgd":
        raise FedappError(f"The strategy {name} needs --optimizer sgd.")
    if settings.secure_aggregation and kind.needs_each_update:
        able = listed(name for name, strategy in STRATEGIES.items() if strategy in SUM_IS_ENOUGH)
        raise FedappError(
            f"Secure aggregation shows the server only a sum, and {name} needs each site's "
            f"update. Choose one of {able}."
        )
    if settings.dp_public and not settings.dp_epsilon:
        raise FedappError("There is no guarantee for --dp-public to narrow. Add --dp-epsilon.")
    if kind.is_sequential and settings.fraction < 1:
        raise FedappError(f"The strategy {name} visits every site. Leave out --fraction.")


def _imported(name: str) -> type[Strategy]:
    if ":" not in name:
        raise FedappError(f"There is no strategy {name!r}. {suggestion(name, STRATEGIES)}")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FedappError(
            f"The strategy {name!r} cannot be imported: {error}. Install its module, or add its "
            "folder to PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise FedappError(f"{name!r} is not a subclass of flwr.server.strategy.Strategy.")
    return found


def _keywords(strategy: type) -> list[str]:
    """The constructor's arguments, and those of its base class if it passes `**kwargs` on."""
    names: list[str] = []
    for base in strategy.__mro__[:-1]:
        parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        names += parameters
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            break
    return names


class SiteProxy(ClientProxy):
    """A name for a strategy to choose. The round loop sends the messages, all in one call."""

    def _unused(self, *_: object, **__: object) -> Any:
        raise NotImplementedError("A strategy selects sites, and the round loop calls them.")

    get_properties = get_parameters = fit = evaluate = reconnect = _unused


class SeededManager(SimpleClientManager):
    """Samples by the seed and the round, where Flower's uses the global generator."""

    def __init__(self, nodes: Mapping[str, int], seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.server_round = 0
        for name, node in nodes.items():
            proxy = SiteProxy(name)
            proxy.node_id = node
            self.register(proxy)

    def sample(
        self,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> list[ClientProxy]:
        able = [
            proxy for proxy in self.clients.values() if not criterion or criterion.select(proxy)
        ]
        order = generator(self.seed, "sample", self.server_round).permutation(len(able))
        return [able[index] for index in sorted(order[:num_clients])]
