"""Scaled steps, by which a blend's members learn.

Adam, started afresh at each site, moves a weight by the full rate however little the site knows
about it. Here a gradient is divided by one scale for all sites, which stays fixed during a cycle:
the root of its mean square over their rows. The sites add that up beside their weights.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedapp.arrays import Array
from fedapp.learning.learner import Learner

LONGEST_STEP = 5.0  # in units of the scale
INPUT_SCALES_RATE = 6.0  # times the other weights'


def inverse_scales(squares: Array) -> Array:
    """What one network's gradients are multiplied by. A weight whose gradient is seldom large
    does not get huge steps."""
    roots = np.sqrt(squares)
    inverse: Array = 1 / (roots + roots.mean() + np.float32(1e-8))
    return inverse


def smoothed(squares: Array, measured: Array) -> Array:
    mean: Array = (squares + measured) / np.float32(2)
    return mean


class ScaledSteps:
    """A visit's steps for a stack, whose networks may end it one after another.

    Each pass over the weights costs as much as a few rows' gradients, so they are kept few.
    """

    def __init__(
        self, learner: Learner, rate: float, inverses: Sequence[Array], weights: Tensor
    ) -> None:
        """Without `inverses`, it only measures the gradients."""
        assert learner.member
        self.architecture = learner.architecture
        self.member = learner.member
        self.rate = rate
        self.squares = torch.zeros_like(weights)  # the sum over the steps
        is_shared = all(own is inverses[0] for own in inverses)
        self.factors = torch.zeros(len(inverses[:1] if is_shared else inverses), weights.shape[1])
        for factors, own in zip(self.factors.numpy(), inverses, strict=False):
            factors[: len(own)] = own

    def descent(self, weights: Tensor, gradients: Tensor) -> Callable[[], None]:
        """With an L1 step on the inputs' scales, which learn faster than the other weights."""
        factors = self.factors[: len(weights)]
        span = self.architecture.spans["linears.0.scales"]
        scales, scales_steps = weights[:, span], gradients[:, span]
        shrinking = self.rate * INPUT_SCALES_RATE * self.member.input_decay

        def descend() -> None:
            gradients.mul_(factors).clamp_(-LONGEST_STEP, LONGEST_STEP)
            scales_steps.mul_(INPUT_SCALES_RATE)
            weights.sub_(gradients, alpha=self.rate)
            scales.sub_(scales.clamp(-shrinking, shrinking))

        return descend

    def finish(self, network: int, weights: Array, steps: int) -> Array:
        """Decay one network's weights for all of its steps, and return its mean squares."""
        for name, span in self.architecture.spans.items() if len(self.factors) else ():
            if name.endswith("weight"):
                weights[span] *= (1 - self.rate * self.member.weight_decay) ** steps
        squares: Array = self.squares.numpy()[network, : len(weights)] / np.float32(steps)
        return squares


def screened(learner: Learner, start: Array, probed: Array, squares: Array) -> Array:
    """A member's first weights, without the numbers whose gradient in the probe is nearest to
    noise. An input with neither weights nor a scale has no gradient, so it stays out for good."""
    architecture = learner.architecture
    member = learner.member
    start = start.copy()
    if member and architecture.front and member.kept_numbers:
        moved, noise = (
            architecture.named(v)["linears.0.weight"] for v in (probed - start, squares)
        )
        signal = (np.square(moved).sum(0) / (noise.sum(0) + 1e-20))[: architecture.front.numbers]
        dropped = np.argsort(-signal, kind="stable")[member.kept_numbers :]
        for name in ("linears.0.weight", "linears.0.scales"):
            architecture.named(start)[name][:, dropped] = 0
    return start
