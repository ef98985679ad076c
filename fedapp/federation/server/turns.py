"""Leaving out each site in turn: a run without it, whose model it then judges."""

from dataclasses import replace

from msgspec import structs

from fedapp.arrays import unpack
from fedapp.federation.protocol import Plan, Verdict
from fedapp.federation.server.agreeing import first_state
from fedapp.federation.server.examining import judgements
from fedapp.federation.server.fitting import fit
from fedapp.federation.server.panel import Panel
from fedapp.federation.server.sums import Adder
from fedapp.randomness import generator
from fedapp.runs.checkpoint import Checkpoint, Checkpoints
from fedapp.runs.progress import Progress, Watcher
from fedapp.settings import Settings


class _TurnCheckpoints(Checkpoints):
    """A turn's state is stored inside the run's."""

    def __init__(self, run: Adder) -> None:
        super().__init__()
        self.run = run

    def is_due(self) -> bool:
        return self.run.checkpoints.is_due()

    def save(self, checkpoint: Checkpoint) -> None:
        self.run.checkpoints.save(structs.replace(self.run.state, turn=checkpoint))


def leave_out_each(adder: Adder, settings: Settings, watch: Watcher) -> dict[str, Verdict]:
    """A site that is away at its turn has no verdict."""
    state = adder.state
    plan = unpack(adder.state.plan, Plan)
    # A site's absence must not change what is predicted.
    settings = replace(settings, positive=plan.schema.positive)
    for number, name in enumerate(plan.training_sites, 1):
        if name in state.turns:
            continue
        text = f"Without {name} ({number} of {len(plan.training_sites)})"
        turn = state.turn or first_state(
            plan.greeting, state.introductions, replace(settings, hold_out=(*plan.held_out, name))
        )
        checkpoints = _TurnCheckpoints(adder)
        panel = Panel.of_training_sites(Adder(adder.sites, turn, checkpoints, adder.needs_three))
        # From the same first weights, two turns' updates would differ by one site's own.
        start = panel.blend.first_weights(generator(settings.seed, "weights", name))
        watch(Progress(text, number, len(plan.training_sites)))
        fitted = fit(panel, settings, start, _within(text, watch))
        verdicts = judgements(replace(fitted.panel, names=[name]), fitted.weights)
        state.turns[name] = verdicts.get(name)
        state.turn = None
        state.missed.clear()
        adder.checkpoints.save(state)
    return {name: verdict for name, verdict in state.turns.items() if verdict}


def _within(text: str, watch: Watcher) -> Watcher:
    def show(step: Progress) -> None:
        watch(Progress(f"{text}: {step.text}", is_detail=True))

    return show
