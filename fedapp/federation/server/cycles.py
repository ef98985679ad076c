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
from fedapp.federation.protocol import PLAN, RECORD, SQUARES, Call, Reply
from fedapp.federation.server import checks
from fedapp.federation.server.panel import Panel
from fedapp.federation.server.strategy import SeededManager, strategy_named
from fedapp.federation.server.strategy_state import restore_strategy, strategy_state
from fedapp.learning.scaling import screened, smoothed
from fedapp.learning.tasks.base import Tally
from fedapp.learning.visits import PROBE
from fedapp.settings import Settings

Results = dict[str, FitRes]
Scores = list[Tally]  # one for each network that has not stopped


class Cycles:
    def __init__(self, panel: Panel, settings: Settings, start: Array) -> None:
        adder = panel.adder
        blend = panel.blend
        recipe = panel.plan.recipe
        self.adder = adder
        self.sites = adder.sites
        self.state = adder.state
        self.nodes = {name: self.sites.nodes[name] for name in panel.names}
        self.blend = blend
        self.recipe = recipe
        self.validates = not settings.hides("scores")
        self.networks = tuple(range(len(blend.learners)))
        self.judged, self.squares = self.state.judged, self.state.squares
        self.measured = WeightedMean()  # of this cycle's squares
        if blend.members and not self.state.parameters:
            start = self._probe(start)
        self.kind = strategy_named(settings.strategy)
        initial = ndarrays_to_parameters([start])
        self.strategy = self.kind.build(settings, recipe, initial)
        self.manager = SeededManager(self.nodes, settings.seed)
        self.parameters = self.strategy.initialize_parameters(self.manager) or initial
        if self.state.parameters:
            self.parameters = Parameters([self.state.parameters], initial.tensor_type)
            restore_strategy(self.strategy, self.state.strategy)

    def advance(self, networks: protocol.Networks) -> tuple[Array, Scores]:
        """A cycle's model is judged during the next cycle, in the messages that train it on."""
        self.networks = networks
        if not self.state.cycle:
            self._next_cycle()
        return self._next_cycle()

    def _probe(self, start: Array) -> Array:
        """Measure a blend's first squared gradients, and screen its columns by them."""
        self.sites.begin(0)
        everyone = dict.fromkeys(self.nodes, FitIns(ndarrays_to_parameters([start]), {}))
        results, _ = self._train(everyone, PROBE, start, validates=False)
        probed = _weights(results[min(results)].parameters)
        self.squares = self.measured.take()
        assert self.squares is not None
        parts = zip(self.blend.learners, self.blend.spans, strict=True)
        vectors = start, probed, self.squares
        return np.concatenate([screened(own, *(v[span] for v in vectors)) for own, span in parts])

    def _next_cycle(self) -> tuple[Array, Scores]:
        """Returns the model that the last cycle made, and that one's validation scores."""
        state = self.state
        cycle = self.state.cycle + 1
        self._save_if_due()
        model = _weights(self.parameters) if self.judged is None else self.judged
        trains = cycle <= self.recipe.cycles
        is_judged = cycle > 1 and self.validates
        self.sites.begin(cycle if trains else 0)
        scores = self._rounds(cycle, model, is_judged) if trains else None
        scores = scores or (self._validate(model) if is_judged else self._no_scores())
        state.cycle = cycle
        state.sums = {}
        return model, scores

    def _save_if_due(self) -> None:
        state = self.state
        checkpoints = self.adder.checkpoints
        if (is_due := checkpoints.is_due()) or self.adder.masks:  # which stores each sum
            state.parameters = self.parameters.tensors[0]
            state.strategy = strategy_state(self.strategy)
            state.judged, state.squares = self.judged, self.squares
        if is_due:
            checkpoints.save(state)

    def _rounds(self, cycle: int, model: Array, is_judged: bool) -> Scores | None:
        """Returns the model's scores, if they could travel with the updates."""
        scores = None
        way = WeightedMean()
        rounds = len(self.nodes) if self.kind.is_sequential else 1
        for server_round in range((cycle - 1) * rounds + 1, cycle * rounds + 1):
            self.manager.server_round = server_round
            configured = self.strategy.configure_fit(server_round, self.parameters, self.manager)
            chosen = {proxy.cid: instruction for proxy, instruction in configured}
            if self.kind.needs_each_update:
                results = self._visit(chosen, cycle)
            else:
                are_alike = all(ins.parameters is self.parameters for ins in chosen.values())
                results, scores = self._train(chosen, cycle, model, is_judged and are_alike)
            replies = [(self.manager.clients[name], result) for name, result in results.items()]
            merged, _ = self.strategy.aggregate_fit(server_round, replies, [])
            self.parameters = merged or self.parameters
            if self.blend.members and self.kind.is_sequential:
                way.add(_weights(self.parameters), 1)
        # A chain's end leans towards the last site's rows, and the mean of its way does not.
        self.judged = way.take()
        if self.squares is not None and (measured := self.measured.take()) is not None:
            self.squares = smoothed(self.squares, measured)
        return scores

    def _train(
        self, chosen: dict[str, FitIns], cycle: int, model: Array, validates: bool
    ) -> tuple[Results, Scores | None]:
        """The strategy gets one result, the mean."""
        idle = tuple(name for name in self.nodes if name not in chosen)
        request = protocol.Train(cycle, validates, idle, self.networks)
        resting = dict.fromkeys(idle, FitIns(self.parameters, {})) if idle else {}
        calls = self._calls(resting | chosen, request)
        like = sums.cycle_sums(self._no_scores())
        size = sums.update_size(self.blend, self.networks)
        total = self.adder.total("probe" if cycle == PROBE else "update", calls, like, size, idle)
        scores = list(map(sums.tally_of, total.sums["validation"])) if validates else None
        if not (rows := int(total.sums["rows"][0])):
            return {}, scores
        weights = self._take(sums.mean_update(total.update, rows), model, rows)
        return {min(chosen): _result(weights, rows, {})}, scores

    def _visit(self, chosen: dict[str, FitIns], cycle: int) -> Results:
        def read(name: str, reply: Reply) -> tuple[protocol.Visited, Array]:
            visited = unpack(reply.record, protocol.Visited)
            checks.check_weights(reply.arrays, sums.update_size(self.blend, self.networks))
            most_rows = self.sites.summaries[name].training_rows
            checks.require(visited.rows <= most_rows, "an impossible row count")
            return visited, reply.arrays[0]

        calls = self._calls(chosen, protocol.Visit(cycle, self.networks))
        results = {}
        for name, (visited, update) in self.sites.ask(calls, read).items():
            weights = self._take(update, calls[name].weights, visited.rows)
            rates = visited.steps * self.recipe.rate_at(cycle)
            results[name] = _result(weights, visited.rows, {"summed_rates": rates})
        return results

    def _take(self, update: Array, before: Array, rows: int) -> Array:
        """Keep an update's squares, and return its weights."""
        weights, squares = sums.unpack_update(self.blend, self.networks, update, before)
        if squares is not None:
            self.measured.add(squares, rows)
        return weights

    def _validate(self, model: Array) -> Scores:
        config = {PLAN: self.state.plan, RECORD: pack(protocol.Validate(self.networks))}
        calls = dict.fromkeys(self.nodes, Call("evaluate", config, model))
        total = self.adder.total("validation", calls, sums.cycle_sums(self._no_scores()))
        return list(map(sums.tally_of, total.sums["validation"]))

    def _no_scores(self) -> Scores:
        return [Tally()] * len(self.networks)

    def _calls(self, chosen: dict[str, FitIns], request: object) -> dict[str, Call]:
        """Sites with the very same instruction share one call."""
        common = {PLAN: self.state.plan, RECORD: pack(request)}
        common |= {} if self.squares is None else {SQUARES: self.squares.tobytes()}
        parameters = {id(ins.parameters): ins.parameters for ins in chosen.values()}
        weights = {key: _weights(own) for key, own in parameters.items()}
        calls = {
            id(ins): Call("fit", ins.config | common, weights[id(ins.parameters)])
            for ins in chosen.values()
        }
        return {name: calls[id(ins)] for name, ins in chosen.items()}


class WeightedMean:
    def __init__(self) -> None:
        self.total: Array | None = None
        self.weight = 0

    def add(self, vector: Array, weight: int) -> None:
        part = vector * np.float32(weight)
        self.total = part if self.total is None else np.add(self.total, part, out=part)
        self.weight += weight

    def take(self) -> Array | None:
        """The mean of what was added since the last call, if anything was."""
        mean = None if self.total is None else self.total / np.float32(self.weight)
        self.total, self.weight = None, 0
        return mean


def _weights(parameters: Parameters) -> Array:
    return parameters_to_ndarrays(parameters)[0].astype(np.float32, copy=False)


def _result(weights: Array, rows: int, metrics: dict[str, Scalar]) -> FitRes:
    return FitRes(Status(Code.OK, ""), ndarrays_to_parameters([weights]), rows, metrics)
