"""Fitting: the cycles of training, driven by a Flower strategy."""

import numpy as np
from flwr.common import (
    Code,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)

from fedapp.arrays import Array, pack, unpack
from fedapp.federation import protocol, sums
from fedapp.federation.protocol import PLAN, RECORD, Call, Reply
from fedapp.federation.server import checks
from fedapp.federation.server.strategy import SeededManager, strategy_named
from fedapp.federation.server.strategy_state import restore_strategy, strategy_state
from fedapp.federation.server.sums import Adder
from fedapp.learning.recipe import Recipe
from fedapp.learning.tasks.base import Tally
from fedapp.settings import Settings

Results = dict[str, FitRes]


class Cycles:
    def __init__(self, adder: Adder, settings: Settings, recipe: Recipe, start: Array) -> None:
        self.adder, self.sites, self.state = adder, adder.sites, adder.state
        self.recipe, self.validates = recipe, not settings.hides("scores")
        self.kind, initial = strategy_named(settings.strategy), ndarrays_to_parameters([start])
        self.strategy = self.kind.build(settings, recipe, initial)
        self.manager = SeededManager(self.sites.nodes, settings.seed)
        self.parameters = self.strategy.initialize_parameters(self.manager) or initial
        if self.state.parameters:
            self.parameters = Parameters([self.state.parameters], initial.tensor_type)
            restore_strategy(self.strategy, self.state.strategy)

    def advance(self) -> tuple[Array, Tally]:
        """A cycle's model is judged during the next cycle, in the messages that train it on."""
        if not self.state.cycle:
            self._next_cycle()
        return self._next_cycle()

    def _next_cycle(self) -> tuple[Array, Tally]:
        """Returns the model that it started from, and that one's validation score."""
        state, checkpoints, cycle = self.state, self.adder.checkpoints, self.state.cycle + 1
        if (is_due := checkpoints.is_due()) or self.adder.masks:  # which stores each sum
            state.parameters = self.parameters.tensors[0]
            state.strategy = strategy_state(self.strategy)
        if is_due:
            checkpoints.save(state)
        model, trains = _weights(self.parameters), cycle <= self.recipe.cycles
        self.sites.begin(cycle if trains else 0)
        score = None if cycle > 1 and self.validates else Tally()
        rounds = len(self.sites.nodes) if self.kind.is_sequential else 1
        for server_round in range((cycle - 1) * rounds + 1, cycle * rounds + 1) if trains else ():
            self.manager.server_round = server_round
            configured = self.strategy.configure_fit(server_round, self.parameters, self.manager)
            chosen = {proxy.cid: instruction for proxy, instruction in configured}
            if self.kind.needs_each_update:
                results = self._visit(chosen, cycle, model.size)
            else:
                results, score = self._train(chosen, cycle, model, score)
            replies = [(self.manager.clients[name], result) for name, result in results.items()]
            merged, _ = self.strategy.aggregate_fit(server_round, replies, [])
            self.parameters = merged or self.parameters
        score = score or self._validate(model)
        state.cycle, state.sums = cycle, {}
        return model, score

    def _train(
        self, chosen: dict[str, FitIns], cycle: int, model: Array, score: Tally | None
    ) -> tuple[Results, Tally | None]:
        """The strategy gets one result, the mean. Without a `score`, the model gets one here."""
        are_alike = all(ins.parameters is self.parameters for ins in chosen.values())
        idle = tuple(name for name in self.sites.nodes if name not in chosen)
        request = protocol.Train(cycle, are_alike and not score, idle)
        calls = self._calls(dict.fromkeys(idle, FitIns(self.parameters, {})) | chosen, request)
        total = self.adder.total("update", calls, sums.cycle_sums(Tally()), model.size, idle)
        if request.validates:
            score = sums.tally_of(total.sums["validation"])
        if not (rows := int(total.sums["rows"][0])):
            return {}, score
        return {min(chosen): _result(sums.mean_update(total.update, rows), rows, {})}, score

    def _visit(self, chosen: dict[str, FitIns], cycle: int, size: int) -> Results:
        def read(name: str, reply: Reply) -> FitRes:
            visited = unpack(reply.record, protocol.Visited)
            checks.check_weights(reply.arrays, size)
            most_rows = self.sites.summaries[name].training_rows
            checks.require(visited.rows <= most_rows, "an impossible row count")
            rates = visited.steps * self.recipe.rate_at(cycle)
            return _result(reply.arrays[0], visited.rows, {"summed_rates": rates})

        return self.sites.ask(self._calls(chosen, protocol.Visit(cycle)), read)

    def _validate(self, model: Array) -> Tally:
        call = Call("evaluate", {PLAN: self.state.plan, RECORD: pack(protocol.Validate())}, model)
        calls = dict.fromkeys(self.sites.nodes, call)
        total = self.adder.total("validation", calls, sums.cycle_sums(Tally()))
        return sums.tally_of(total.sums["validation"])

    def _calls(self, chosen: dict[str, FitIns], request: object) -> dict[str, Call]:
        """Sites with the very same instruction share one call."""
        common = {PLAN: self.state.plan, RECORD: pack(request)}
        parameters = {id(ins.parameters): ins.parameters for ins in chosen.values()}
        weights = {key: _weights(own) for key, own in parameters.items()}
        calls = {
            id(ins): Call("fit", ins.config | common, weights[id(ins.parameters)])
            for ins in chosen.values()
        }
        return {name: calls[id(ins)] for name, ins in chosen.items()}


def _weights(parameters: Parameters) -> Array:
    return parameters_to_ndarrays(parameters)[0].astype(np.float32, copy=False)


def _result(weights: Array, rows: int, metrics: dict[str, Scalar]) -> FitRes:
    return FitRes(Status(Code.OK, ""), ndarrays_to_parameters([weights]), rows, metrics)
