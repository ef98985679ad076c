"""The baselines: whole runs on one site's rows, whose optimiser never has to start afresh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from fedapp.arrays import Array
from fedapp.learning import scaling
from fedapp.learning.blend import Blend
from fedapp.learning.cores import spread
from fedapp.learning.defaults import for_a_blend, for_one_site
from fedapp.learning.linear import OWN_RIDGE, Terms, fit_linear
from fedapp.learning.mixing import fit_shares, mixing_sums
from fedapp.learning.optimizer import Stepping
from fedapp.learning.recipe import Recipe
from fedapp.learning.rows import Rows
from fedapp.learning.selection import Place, Selection, best_of_each_cycle, run_cycles
from fedapp.learning.tasks.base import Tally
from fedapp.learning.training import Job, Trained, train
from fedapp.learning.validating import tallies
from fedapp.learning.visits import PROBE, visit
from fedapp.randomness import generator
from fedapp.settings import Training


@dataclass(frozen=True)
class OwnRows:
    name: str
    training: Rows
    validation: Rows
    ridge: float = OWN_RIDGE  # of a linear model


def train_alone(
    blend: Blend, request: Training, seed: int, sites: Sequence[OwnRows]
) -> Iterator[tuple[Array, list[Tally]]]:
    """Each site's model and its validation history."""
    if blend.task.schema.is_linear:
        terms = Terms(blend.learners[0])
        yield from ((_fit_exactly(terms, site), []) for site in sites)
        return
    for span in blend.at_a_time(len(sites)):
        yield from _Runs(blend, request, seed, sites[span]).finish()


def _fit_exactly(terms: Terms, site: OwnRows) -> Array:
    return fit_linear(terms, lambda _, at: terms.sums(at, site.training), site.ridge).weights


def _recipe(blend: Blend, request: Training, site: OwnRows) -> Recipe:
    if not blend.members:
        return for_one_site(request, len(site.training))
    return for_a_blend(request, blend.task, [len(site.training)], len(site.validation), None)


class _Runs:
    def __init__(self, blend: Blend, request: Training, seed: int, sites: Sequence[OwnRows]):
        self.blend, self.sites = blend, sites
        self.recipes = [_recipe(blend, request, site) for site in sites]
        self.selections = [[Selection() for _ in blend.learners] for _ in sites]
        self.places = list(np.ndindex(len(sites), len(blend.learners)))
        self.rngs = {
            (site, network): generator(seed, "alone", sites[site].name, *blend.names(network))
            for site, network in self.places
        }
        start = blend.first_weights(generator(seed, "weights"))
        self.states = {place: Trained(start[blend.spans[place[1]]]) for place in self.places}

    def finish(self) -> Iterator[tuple[Array, list[Tally]]]:
        if self.blend.members:
            for place, probed in self._train(self.places, is_probe=True):
                learner = self.blend.learners[place[1]]
                start = self.states[place].weights
                assert probed.squares is not None
                start = scaling.screened(learner, start, probed.weights, probed.squares)
                self.states[place] = Trained(start, squares=probed.squares)
        run_cycles(self._advance, self.selections, self.recipes)
        for site, networks in zip(self.sites, self.selections, strict=True):
            weights = np.concatenate([own.weights for own in networks])
            yield self._with_shares(weights, site.validation), best_of_each_cycle(networks)

    def _advance(self, places: list[Place]) -> Iterator[tuple[Place, Array, Tally]]:
        for place, trained in self._train(places):
            before = self.states[place].squares
            squares = trained.squares
            if before is not None and squares is not None:
                squares = scaling.smoothed(before, squares)
            self.states[place] = Trained(trained.weights, trained.moments, squares)

        def scored(network: int) -> Iterator[tuple[Place, Array, Tally]]:
            alike = [place for place in places if place[1] == network]
            weights = [self.states[place].weights for place in alike]
            rows = [self.sites[site].validation for site, _ in alike]
            scores = tallies(self.blend.learners[network], weights, rows)
            return zip(alike, weights, scores, strict=True)

        return chain(*spread(scored, sorted({network for _, network in places})))

    def _train(
        self, places: Sequence[Place], is_probe: bool = False
    ) -> Iterator[tuple[Place, Trained]]:
        def job(place: Place) -> Job:
            site, network = place
            state = self.states[place]
            cycle = PROBE if is_probe else len(self.selections[site][network].history) + 1
            inverse = None if state.squares is None else scaling.inverse_scales(state.squares)
            return visit(
                self.blend.learners[network], self.recipes[site], cycle, state.weights,
                self.sites[site].training, self.rngs[place],
                Stepping(moments=state.moments, inverse_scales=inverse),
            )  # fmt: skip

        for position, trained in train(self.recipes[0], list(map(job, places))):
            yield places[position], trained

    def _with_shares(self, weights: Array, rows: Rows) -> Array:
        if not self.blend.members:
            return weights
        task = self.blend.task
        each = self.blend.each_output(weights, rows.inputs)
        shares = fit_shares(
            task, self.blend.first_shares(), lambda _, at: mixing_sums(task, each, rows.targets, at)
        )
        return self.blend.with_shares(weights, shares)
