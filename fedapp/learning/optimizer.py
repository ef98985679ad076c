"""SGD and Adam, as `torch.optim` defines them, for a stack of flat weight vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim.adam import adam

from fedapp.arrays import Array


@dataclass(frozen=True)
class Stepping:
    """How one network turns gradients into steps during a visit.

    A strategy may add a constant `correction` to each gradient, and FedProx's term
    `proximal_mu / 2 * |w - start|^2` to the loss.
    """

    rate: float
    weight_decay: float
    proximal_mu: float = 0.0
    correction: Array | None = None
    memory: Tensor | None = None  # what Adam knew at the end of the last visit
    steps_before: int = 0


class Optimizer:
    """Adam's networks must have one rate, and equally many steps behind them."""

    def __init__(self, kind: str, weights: Tensor, steppings: Sequence[Stepping]) -> None:
        def column(values: Sequence[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32)[:, None]

        self.weights, self.is_adam, first = weights, kind == "adam", steppings[0]
        self.rate, self.rates = first.rate, column([own.rate for own in steppings])
        self.decay = self.pull = None
        if any(own.weight_decay or own.proximal_mu for own in steppings):
            self.decay = column([own.weight_decay + own.proximal_mu for own in steppings])
        if any(own.proximal_mu or own.correction is not None for own in steppings):
            self.pull = weights * column([-own.proximal_mu for own in steppings])
            for pull, own in zip(self.pull.numpy(), steppings, strict=True):
                if own.correction is not None:
                    pull[: len(own.correction)] += own.correction
        self.memory = torch.zeros(2 * self.is_adam, *weights.shape)
        for network, own in enumerate(steppings):
            if own.memory is not None:
                self.memory[:, network] = own.memory
        self.steps = torch.tensor(float(first.steps_before))

    def stepper(self, gradients: Tensor) -> Callable[[], None]:
        """What takes a step for as many networks as `gradients` has rows, by its content then."""
        count = len(gradients)
        weights, rates = self.weights[:count], self.rates[:count]
        decay, pull = (None if part is None else part[:count] for part in (self.decay, self.pull))
        descend: Callable[[], object] = partial(weights.addcmul_, gradients, rates, value=-1)
        if self.is_adam:
            means, squares = self.memory[:, :count]
            descend = partial(
                adam, [weights], [gradients], [means], [squares], [], [self.steps],
                lr=self.rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0,
                fused=True, amsgrad=False, maximize=False,
            )  # fmt: skip

        def step() -> None:
            if decay is not None:
                gradients.addcmul_(weights, decay)
            if pull is not None:
                gradients.add_(pull)
            descend()

        return step
