"""Steps for a stack of flat weight vectors: SGD and Adam, as `torch.optim` defines them, or
scaled steps for a blend's member."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from fedapp.arrays import Array
from fedapp.learning.learner import Learner
from fedapp.learning.scaling import ScaledSteps


@dataclass(frozen=True)
class Moments:
    """What Adam knew at the end of the last visit."""

    means_and_squares: Array
    steps: int


@dataclass(frozen=True)
class Stepping:
    """How one network turns gradients into steps during a visit.

    A strategy may add a constant `correction` to each gradient, and FedProx's term
    `proximal_mu / 2 * |w - start|^2` to the loss.
    """

    rate: float = 0.0
    weight_decay: float = 0.0
    proximal_mu: float = 0.0
    correction: Array | None = None
    moments: Moments | None = None
    inverse_scales: Array | None = None  # a member takes plain steps until it has them

    @property
    def steps_before(self) -> int:
        return self.moments.steps if self.moments else 0


class Optimizer:
    """Except under plain SGD, the networks must have one rate and as many steps behind them."""

    def __init__(
        self, learner: Learner, kind: str, weights: Tensor, steppings: Sequence[Stepping]
    ) -> None:
        def column(values: Sequence[float]) -> Tensor:
            return torch.from_numpy(np.array(values, np.float32)[:, None])

        self.weights = weights
        first = steppings[0]
        inverses = [own.inverse_scales for own in steppings if own.inverse_scales is not None]
        self.scaled = (
            ScaledSteps(learner, first.rate, inverses, weights) if learner.member else None
        )
        self.rate = first.rate
        self.rates = column([own.rate for own in steppings])
        self.decay = self.pull = None
        if any(own.weight_decay or own.proximal_mu for own in steppings):
            self.decay = column([own.weight_decay + own.proximal_mu for own in steppings])
        if any(own.proximal_mu or own.correction is not None for own in steppings):
            self.pull = weights * column([-own.proximal_mu for own in steppings])
            for pull, own in zip(self.pull.numpy(), steppings, strict=True):
                if own.correction is not None:
                    pull[: len(own.correction)] += own.correction
        self.moments = np.zeros((2, *weights.shape), np.float32) if kind == "adam" else None
        for network, own in enumerate(steppings):
            if own.moments and self.moments is not None:
                self.moments[:, network] = own.moments.means_and_squares
        self.steps = torch.tensor(float(first.steps_before))

    def stepper(self, gradients: Tensor) -> Callable[[], None]:
        """What takes a step for as many networks as `gradients` has rows, by its content then."""
        count = len(gradients)
        weights, rates = self.weights[:count], self.rates[:count]
        decay, pull = (None if part is None else part[:count] for part in (self.decay, self.pull))
        descend: Callable[[], object] = partial(weights.addcmul_, gradients, rates, value=-1)
        if self.moments is not None:
            means, squares = map(torch.from_numpy, self.moments[:, :count])
            descend = partial(
                adam, [weights], [gradients], [means], [squares], [], [self.steps],
                lr=self.rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0,
                fused=True, amsgrad=False, maximize=False,
            )  # fmt: skip
        elif self.scaled and len(self.scaled.factors):
            descend = self.scaled.descent(weights, gradients)
        summed = self.scaled.squares[:count] if self.scaled else None

        def step() -> None:
            if summed is not None:
                summed.addcmul_(gradients, gradients)
            if decay is not None:
                gradients.addcmul_(weights, decay)
            if pull is not None:
                gradients.add_(pull)
            descend()

        return step
