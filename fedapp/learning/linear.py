"""A network without hidden layers, fitted exactly: by Newton's method, on sums over the rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fedapp.arrays import Array
from fedapp.errors import FedappError
from fedapp.learning.learner import Learner
from fedapp.learning.rows import Rows, chunks
from fedapp.learning.tasks.base import Sums, Tally
from fedapp.tables.encoding import inputs_by_column

MOST_TERMS, MOST_ROUNDS = 2000, 40
# An L2 penalty. The slight one only keeps a weight finite where a term predicts perfectly. A site
# alone may well have fewer rows than terms, and gets scikit-learn's default.
SLIGHT_RIDGE, OWN_RIDGE = 1e-3, 1.0


@dataclass(frozen=True)
class LinearFit:
    weights: Array
    covariance: Array  # of all weights; 0 for those that are held at 0
    freedom: int  # rows less terms


class Terms:
    """The weights that are fitted. Those of a reference class or value stay 0."""

    def __init__(self, learner: Learner) -> None:
        self.task, self.architecture = task, architecture = learner.task, learner.architecture
        positions = inputs_by_column(task.schema)
        references = [positions[own.name][0] for own in task.schema.categories if not own.is_list]
        self.inputs = np.setdiff1d(np.arange(architecture.inputs), references)
        is_held = np.min(list(task.equations().values()), axis=0) < 0
        self.units = np.flatnonzero(~is_held)
        self.biases = np.flatnonzero(~np.broadcast_to(is_held, architecture.biases))
        self.count = len(self.biases) + len(self.units) * len(self.inputs)
        if self.count > MOST_TERMS:
            raise FedappError(
                f"A linear model may have {MOST_TERMS:,} terms, and this one has {self.count:,}. "
                "Leave columns out with --drop, or group values with --recode."
            )
        matrix, bias = architecture.named(np.arange(architecture.size)).values()
        # The biases come first, so that it is never they which a duplicate column displaces.
        self.positions = np.r_[bias[self.biases], matrix[np.ix_(self.units, self.inputs)].ravel()]

    def weights(self, point: Array) -> Array:
        weights = np.zeros(self.architecture.size, np.float32)
        weights[self.positions] = point
        return weights

    def sums(self, weights: Array, rows: Rows) -> Sums:
        """The loss, its gradient, and the upper triangle of its Hessian."""
        loss = 0.0
        gradient = np.zeros(self.count)
        hessian = np.zeros((self.count, self.count))
        for span in chunks(len(rows), self.architecture.width):
            loss += self._add(weights, rows.inputs[span], rows.targets[span], gradient, hessian)
        return {
            "rows": np.array([len(rows)]),
            "loss": np.array([loss]),
            "gradient": gradient,
            "hessian": hessian[np.triu_indices(self.count)],
        }

    def _add(
        self, weights: Array, inputs: Array, targets: Array, gradient: Array, hessian: Array
    ) -> float:
        """Autograd gives each row's derivatives by its biases and its units' sums. A weight's
        are those times its input."""
        matrix, bias = self.architecture.named(weights.astype(float)).values()
        slots = torch.tensor(np.r_[np.tile(bias[:, None], len(inputs)), matrix @ inputs.T])
        fitted = np.r_[self.biases, len(bias) + self.units]
        used = inputs[:, self.inputs].astype(float)
        first = len(self.biases)
        blocks = [slice(s, s + used.shape[1]) for s in range(first, self.count, used.shape[1])]
        with torch.enable_grad():
            outputs = slots.requires_grad_()[: len(bias)] + slots[len(bias) :]
            loss = self.task.loss(outputs, self.task.as_tensor(targets, outputs)).sum()
            (slopes,) = torch.autograd.grad(loss, slots, create_graph=True)

            def by_weights(by_slots: torch.Tensor) -> Array:
                values = by_slots.detach().numpy()[fitted]
                return np.append(values[:first].sum(axis=1), values[first:] @ used)

            gradient += by_weights(slopes)
            for place, slot in enumerate(fitted):
                (bends,) = torch.autograd.grad(slopes[slot].sum(), slots, retain_graph=True)
                if place < first:
                    hessian[place] += by_weights(bends)
                    continue
                for other in range(place, len(fitted)):
                    scaled = used * bends[fitted[other], :, None].numpy()
                    hessian[blocks[place - first], blocks[other - first]] += scaled.T @ used
        return float(loss.item())


def fit_linear(
    terms: Terms, sums_at: Callable[[int, Array], Sums], ridge: float = SLIGHT_RIDGE
) -> LinearFit:
    """`sums_at` takes the round and the weights, and gives the total of `Terms.sums`."""
    best = point = np.zeros(terms.count)
    best_loss = np.inf
    best_rows = 0
    kept = np.arange(0)
    for round_ in range(MOST_ROUNDS):
        sums = sums_at(round_, terms.weights(point))
        rows, loss = int(sums["rows"][0]), float(sums["loss"][0])
        # Where a quorum has left out a site, the losses are of other rows and cannot be compared.
        penalised = loss + ridge * float(point @ point) / 2
        if rows == best_rows and penalised > best_loss + 1e-6 * abs(best_loss):
            point = (point + best) / 2
            continue
        best, best_loss, best_rows = point, penalised, rows
        hessian = np.zeros((terms.count, terms.count))
        hessian[np.triu_indices(terms.count)] = sums["hessian"]
        hessian += np.triu(hessian, 1).T
        if not round_:
            kept = _independent(hessian) if ridge < OWN_RIDGE else np.arange(terms.count)
        inverse = np.linalg.inv(hessian[np.ix_(kept, kept)] + ridge * np.eye(len(kept)))
        gradient = (sums["gradient"] + ridge * point)[kept]
        step = inverse @ gradient
        point = point.copy()
        point[kept] -= step
        freedom = rows - len(kept)
        dispersion = terms.task.dispersion(Tally(max(freedom, 1), 0, loss))
        if step @ gradient < 1e-6 * dispersion or np.abs(step).max() < 1e-6:
            covariance = np.zeros((terms.architecture.size,) * 2)
            covariance[np.ix_(*[terms.positions[kept]] * 2)] = dispersion * inverse
            return LinearFit(terms.weights(point), covariance, freedom)
    raise FedappError(
        "The linear model does not settle. Look for extreme values with `fedapp inspect`, and "
        "leave them out with --missing or --drop."
    )


def _independent(hessian: Array) -> Array:
    """The terms that are no combination of earlier ones.

    >>> inputs = np.array([[1.0, 1, 1, 1], [0, 1, 0, 1], [1, 0, 1, 0], [3, 1, 4, 1]])
    >>> _independent(inputs @ inputs.T).tolist()
    [0, 1, 3]
    """
    varied = np.flatnonzero(hessian.diagonal() > 1e-6)
    scales = np.sqrt(hessian.diagonal()[varied])
    correlations = hessian[np.ix_(varied, varied)] / np.outer(scales, scales)
    left = np.linalg.cholesky(correlations + 1e-10 * np.eye(len(varied))).diagonal() ** 2
    independent: Array = varied[left > 1e-7]
    return independent
