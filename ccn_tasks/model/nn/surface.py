"""A network fitted to a teacher's predictions: basis functions, perhaps a trunk, and a least-squares readout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.arrays import A, Ops
from ccn_tasks.model.learners.base import Regression, most_relevant
from ccn_tasks.model.learners.ranks import takes_many_values
from ccn_tasks.model.learners.terms import Factor, Product, Products, Units
from ccn_tasks.model.nn.tensors import TORCH, tensor
from ccn_tasks.model.nn.trunk import Size, Trunk, train_trunk
from ccn_tasks.model.run import Run

RIDGE = 1e-6  # the inputs may be collinear, and must not get huge weights that cancel
KNOTS = np.array([0.04, 0.12, 0.25, 0.37, 0.5, 0.63, 0.75, 0.88, 0.96])
MOST_HINGED = 24
MOST_PRODUCTS = 600
MOST_CHOSEN = 64
LEAST_GAIN = 0.004  # the share of what is left that a basis function must explain
FULL_EXCESS = 5.0  # the error, in tolerances, from which a trunk takes all its steps
SELECTION_ROWS = 16_000
BLOCK = 8192


@dataclass(frozen=True)
class Surface:
    """A distilled regression: a linear readout of features, basis functions and perhaps a network (the `trunk`).

    Calling it on (features, rows) gives (outputs, rows).
    """

    products: Products
    units: Units
    trunk: Trunk | None
    readout: np.ndarray  # (outputs, inputs)
    bias: np.ndarray

    def inputs(self, xp: Ops[A], x: A) -> A:
        """Return the readout's inputs: the features, the basis functions, and the trunk's last layer, concatenated."""
        hidden = [self.trunk(xp, x)] if self.trunk else []
        return xp.concatenate([x, *self.products(xp, x), *self.units(xp, x), *hidden])

    def __call__(self, xp: Ops[A], x: A) -> A:
        return xp.affine(self.readout, self.inputs(xp, x), self.bias)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the predictions as (outputs, rows), for NumPy features of shape (rows, features)."""
        return np.hstack([self(TORCH, block).numpy() for block in _blocks(x)])

    def refitted(self, x: np.ndarray, targets: np.ndarray) -> "Surface":
        """Return a copy whose linear readout is refitted by least squares to `targets`, which are (outputs, rows)."""
        gram, reach, mean = _moments(self, x, targets)
        size = np.sqrt(gram.diagonal().clip(1))[:, None]  # an input that is next to nothing stays so
        readout = (
            linalg.solve(gram / size / size.T + RIDGE * np.eye(len(gram)), reach / size, assume_a="pos") / size
        ).T
        return replace(self, readout=readout, bias=targets.mean(1, keepdims=True) - readout @ mean)


def distil(
    x: np.ndarray,
    targets: np.ndarray,
    tolerance: np.ndarray,
    regressions: Sequence[Regression],
    relevance: np.ndarray,
    size: Size,
    run: Run,
) -> Surface:
    """Fit the cheapest adequate `Surface` to targets of shape (outputs, rows), on features of shape (rows, features).

    Basis functions are added until each output's error is about its `tolerance`. They are hinges, and those that the
    teacher's `regressions` found. If they are not enough, a trunk takes their place, since what they leave is harder
    to learn than the whole. The nearer they came, the fewer steps it takes.
    """
    scaled = (targets - targets.mean(1, keepdims=True)) / tolerance[:, None]
    offered = _offered(x, regressions, relevance)
    chosen = forward_selection(offered, x[:SELECTION_ROWS], scaled[:, :SELECTION_ROWS])
    products, units = np.split(chosen, [len(offered.products)])
    surface = replace(offered, products=offered.products[products], units=offered.units[units]).refitted(x, scaled)
    excess = np.sqrt(np.mean((scaled - surface.predict(x)) ** 2))
    if excess > 1:
        size = replace(size, steps=int(size.steps * min(excess / FULL_EXCESS, 1)))
        plain = replace(offered, products=offered.products[products[:0]], units=offered.units[units[:0]])
        left = scaled - plain.refitted(x, scaled).predict(x)
        surface = replace(plain, trunk=_trunk(x, left, relevance, size, run))
    return surface.refitted(x, targets)


def forward_selection(offered: Surface, x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Greedily select offered basis functions until the targets' mean squared error is small, and return their mask.

    The features themselves are always included, and the targets are in units of their tolerance.
    """
    gram, reach, _ = _moments(offered, x, targets)
    free = x.shape[1]
    floor = RIDGE * gram.diagonal().clip(1)
    gram += np.diag(floor)
    solved = linalg.solve(gram[:free, :free], np.hstack([gram[:free, free:], reach[:free]]), assume_a="pos")
    on_basis, on_targets = np.split(solved, [len(gram) - free], 1)
    left = targets.var(1).sum() - np.sum(reach[:free] * on_targets)
    reach = reach[free:] - on_basis.T @ reach[:free]
    gram = gram[free:, free:] - gram[free:, :free] @ on_basis

    chosen = np.zeros(len(gram), bool)
    while left > 0.5 * len(targets) and chosen.sum() < min(MOST_CHOSEN, len(chosen)):
        gains = ~chosen * (reach**2).sum(1) / np.maximum(gram.diagonal(), floor[free:])
        best = gains.argmax()
        if gains[best] < LEAST_GAIN * left:
            break
        chosen[best] = True
        left -= gains[best]
        along = gram[best] / gram[best, best]
        reach -= np.outer(along, reach[best])
        gram -= np.outer(along, gram[best])
    return chosen


def _offered(x: np.ndarray, regressions: Sequence[Regression], relevance: np.ndarray) -> Surface:
    """Return a `Surface` that holds every candidate basis function for selection, and has no readout yet."""
    features = x.shape[1]
    numbers = np.flatnonzero(takes_many_values(x))
    products: list[Product] = []
    for column in numbers[most_relevant(relevance[numbers], MOST_HINGED)]:
        knots = np.unique(np.quantile(x[:SELECTION_ROWS, column], KNOTS, method="lower"))
        products += [(Factor.hinge(int(column), float(knot), 1),) for knot in knots]
    for regression in regressions:
        products += [each for each in regression.products if all(factor.column < features for factor in each)]
    products = sorted(list(dict.fromkeys(products))[:MOST_PRODUCTS], key=len)
    units = Units.joined([each.units for each in regressions if each.units], features)
    return Surface(Products.of(products), units, None, np.empty((0, 0)), np.empty((0, 1)))


def _trunk(x: np.ndarray, left: np.ndarray, relevance: np.ndarray, size: Size, run: Run) -> Trunk:
    spread = left.std(1, keepdims=True) + 1e-6
    target = tensor(left / spread, run.device)
    stress = tensor(spread / spread.sum(), run.device)

    def loss(outputs: Tensor, batch: Tensor) -> Tensor:
        return (F.huber_loss(outputs, target.index_select(1, batch), reduction="none") * stress).sum(0).mean()

    return train_trunk(x, relevance, len(left), loss, size, run)


def _moments(surface: Surface, x: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The covariance of the surface's inputs, their covariance with the targets, and their mean."""
    centred = targets - targets.mean(1, keepdims=True)
    gram = reach = total = np.zeros(())
    for start, block in zip(range(0, len(x), BLOCK), _blocks(x), strict=True):
        inputs = surface.inputs(TORCH, block).double().numpy()
        gram = gram + inputs @ inputs.T
        reach = reach + inputs @ centred[:, start : start + BLOCK].T
        total = total + inputs.sum(1, keepdims=True)
    mean = total / len(x)
    return gram / len(x) - mean @ mean.T, reach / len(x), mean


def _blocks(x: np.ndarray) -> Sequence[Tensor]:
    return tensor(x.T).split(BLOCK, 1)
