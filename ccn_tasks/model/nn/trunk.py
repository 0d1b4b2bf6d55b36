"""A residual network on embedded features, trained by least squares."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ccn_tasks.arrays import A, Ops
from ccn_tasks.model.learners.base import most_relevant
from ccn_tasks.model.learners.ranks import takes_many_values
from ccn_tasks.model.nn.layers import Dense, Layer, Piecewise, Weight
from ccn_tasks.model.nn.optimiser import Optimiser
from ccn_tasks.model.nn.tensors import TORCH, tensor
from ccn_tasks.model.run import Run

CURVES = 3  # of each number's embedding
MOST_FEATURES = 150
SOFT_LIMIT = 4.0  # standard deviations: a number levels off beyond this


@dataclass(frozen=True)
class Size:
    """The architecture and the training settings of a residual network (a `Trunk`)."""

    width: int
    depth: int
    curved: int  # how many numbers are embedded
    pieces: int  # of each number's embedding
    steps: int
    batch: int
    decay: float = 0.0  # the share of each weight that a step takes off


@dataclass(frozen=True)
class Trunk(Layer):
    """A residual network. Calling it on (features, rows) gives its last hidden layer, which `head` maps to outputs."""

    plain: np.ndarray  # the features of few values, which go in as they are
    numbers: np.ndarray  # the other features, which level off far from their means
    curved: np.ndarray  # the numbers that go in through `embedding` too
    embedding: Piecewise | None
    gain: Weight  # (1, inputs): lets a whole input fade
    layers: tuple[Dense, ...]
    head: Dense

    def __call__(self, xp: Ops[A], x: A) -> A:
        inputs = [xp.take(x, self.plain)] if len(self.plain) else []
        inputs += [xp.tanh(xp.take(x, self.numbers) * (1 / SOFT_LIMIT)) * SOFT_LIMIT] if len(self.numbers) else []
        inputs += [self.embedding(xp, xp.take(x, self.curved))] if self.embedding else []
        first, *deeper = self.layers
        hidden = xp.silu(xp.affine(first.weight * self.gain, xp.concatenate(inputs), first.bias))
        for layer in deeper:
            hidden = hidden + xp.silu(layer(xp, hidden))
        return hidden


def train_trunk(
    x: np.ndarray, relevance: np.ndarray, outputs: int, loss: Callable[[Tensor, Tensor], Tensor], size: Size, run: Run
) -> Trunk:
    """Train a residual network on (rows, features). `loss` takes a batch's (outputs, rows) and its rows' positions."""
    rng = np.random.default_rng(run.seed)
    start = _untrained(x, relevance, outputs, size, rng)
    features = tensor(x, run.device)

    def batch_loss(trunk: Trunk) -> Tensor:
        batch = tensor(rng.integers(len(x), size=size.batch), run.device)
        return loss(trunk.head(TORCH, trunk(TORCH, features.index_select(0, batch).T.contiguous())), batch)

    at = start.positions()
    speed = np.full(len(start.vector()), 0.005)
    shrink = np.zeros_like(speed)
    speed[at.gain] = 0.02
    if at.embedding:
        speed[at.embedding.steps] = 0.03
        shrink[at.embedding.steps] = 2 * size.decay
    for layer in at.layers:
        speed[layer.weight] = 0.04
        shrink[layer.weight] = size.decay
    matrices = [layer.weight for layer in at.layers]
    optimiser = Optimiser(start, speed, run.device, memory=0.95, shrink=shrink, matrices=matrices)
    return optimiser.minimise(batch_loss, run.steps or size.steps, run)


def _untrained(x: np.ndarray, relevance: np.ndarray, outputs: int, size: Size, rng: np.random.Generator) -> Trunk:
    read = most_relevant(relevance, MOST_FEATURES)
    is_number = takes_many_values(x)[read]
    plain, numbers = read[~is_number], read[is_number]
    curved = numbers[most_relevant(relevance[numbers], size.curved)]
    embedding = Piecewise.flat(x[:50_000, curved].T, CURVES, size.pieces) if len(curved) else None
    inputs = len(read) + CURVES * len(curved)
    layers = [Dense.random(rng, size.width, inputs, len(read) ** -0.5)]
    layers += [Dense.random(rng, size.width, size.width, size.width**-0.5) for _ in range(size.depth - 1)]
    gain = np.ones((1, inputs))
    share = relevance[np.append(plain, numbers)] + 1e-9  # of the variance that the first layer starts with
    gain[0, : len(read)] = np.sqrt(share / share.mean())
    return Trunk(plain, numbers, curved, embedding, gain, tuple(layers), Dense.zeros(outputs, size.width))
