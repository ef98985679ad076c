"""The cycles of training, driven by a Flower strategy."""

import numpy as np
from flwr.common import FitIns, FitRes, Parameters, ndarrays_to_parameters, parameters_to_ndarrays

from fedapp.arrays import Array, pack
from fedapp.federation.checkpoint import Checkpoint, Checkpoints, restore_strategy, strategy_state
from fedapp.federation.messages import PLAN, RECORD, Visit
from fedapp.federation.run import Progress, Watcher
from fedapp.federation.secure import secure_fit
from fedapp.federation.sites import Sites
from fedapp.federation.strategy import SeededManager, build_strategy, is_sequential
from fedapp.learning.metrics import Tally, total
from fedapp.learning.recipe import rate_at
from fedapp.settings import Settings


class Cycles:
    def __init__(self, sites: Sites, settings: Settings, initial: Array, state: Checkpoint) -> None:
        self.sites, self.settings, self.state = sites, settings, state
        self.initial = ndarrays_to_parameters([initial])
        self.strategy = build_strategy(settings, self.initial)
        self.manager = SeededManager(sites.nodes, settings.seed)
        self.parameters = self.strategy.initialize_parameters(self.manager) or self.initial
        if state.cycle:
            self.parameters = Parameters([state.parameters], self.initial.tensor_type)
            restore_strategy(self.strategy, state.strategy)

    def run(self, watch: Watcher, checkpoints: Checkpoints) -> None:
        """A cycle's model is judged during the next cycle, in the messages that train it on."""
        settings, state, selection = self.settings, self.state, self.state.selection
        while not selection.is_finished(settings):
            if checkpoints.is_due():
                state.parameters = self.parameters.tensors[0]
                state.strategy = strategy_state(self.strategy)
                checkpoints.save(state)
            model = parameters_to_ndarrays(self.parameters)[0].astype(np.float32, copy=False)
            self.sites.begin(state.cycle + 1 if state.cycle < settings.cycles else 0)
            tallies = self._train(state.cycle + 1, model) if state.cycle < settings.cycles else {}
            if state.cycle:
                tallies |= self.sites.validate(tallies.keys(), model, state.cycle)
                score = total(tallies[name] for name in sorted(tallies))
                selection.consider(model, score, settings)
                judged = (
                    f", validation accuracy {score.correct / score.rows:.1%}" if score.rows else ""
                )
                watch(Progress(f"Cycle {state.cycle}{judged}", state.cycle, settings.cycles))
            state.cycle += 1

    def _train(self, cycle: int, model: Array) -> dict[str, Tally]:
        rounds = len(self.sites.nodes) if is_sequential(self.settings.strategy) else 1
        start, tallies = self.parameters, {}
        plain, chained = pack(Visit(cycle)), pack(Visit(cycle, model if cycle > 1 else None))
        for server_round in range((cycle - 1) * rounds + 1, cycle * rounds + 1):
            self.manager.server_round = server_round
            calls = {}
            for proxy, ins in self.strategy.configure_fit(
                server_round, self.parameters, self.manager
            ):
                visit = plain if ins.parameters is start else chained
                config = {**ins.config, PLAN: self.sites.plan, RECORD: visit}
                calls[proxy.cid] = FitIns(ins.parameters, config)
            replies = []
            for name, (reply, tally) in self._fit(calls, model.size).items():
                tallies[name] = tally
                reply.metrics["summed_rates"] = int(reply.metrics["steps"]) * rate_at(
                    self.settings, cycle
                )
                replies.append((self.manager.clients[name], reply))
            merged, _ = self.strategy.aggregate_fit(server_round, replies, [])
            self.parameters = merged or self.parameters
        return tallies

    def _fit(self, calls: dict[str, FitIns], size: int) -> dict[str, tuple[FitRes, Tally]]:
        if self.settings.secure_aggregation:
            return secure_fit(self.sites, calls, size)
        return self.sites.fit(calls, self.initial, size)
