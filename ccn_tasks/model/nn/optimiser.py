"""The optimiser, which is all that ever writes a weight. It works on one flat vector, whatever the layers."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from ccn_tasks.model.nn.layers import Layer
from ccn_tasks.model.nn.tensors import tensor
from ccn_tasks.model.run import Run

L = TypeVar("L", bound=Layer)
WARMING = 10  # steps over which the learning rate warms up
AVERAGING = 0.1  # each step's share in the running average of the weights
STEEPEST = 100.0  # gradients are clipped here, so that one outlier cannot dominate Adam's running moments
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Keller Jordan's coefficients, for Muon
ORTHOGONAL_STEPS = 4


class Weights(Generic[L]):
    """A trainable torch copy, `layer`, of a layer. Its weights and gradients are views of `values` and `gradient`."""

    def __init__(self, start: L, device: torch.device | str = "cpu") -> None:
        self.start = start
        self.values = tensor(start.vector(), device)
        self.gradient = torch.zeros_like(self.values)
        gradients: list[Tensor] = []
        start.holding(self.gradient).map(gradients.append)

        def leaf(view: Tensor) -> Tensor:
            view = view.data.requires_grad_()
            view.grad = gradients.pop(0)
            return view

        self.layer = start.holding(self.values).map(leaf)

    def differentiate(self, loss: Tensor) -> Tensor:
        self.gradient.zero_()
        loss.backward()
        return self.gradient

    def at_rest(self, values: Tensor | None = None) -> L:
        return self.start.holding((self.values if values is None else values).cpu().numpy().copy())


class Optimiser(Weights[L]):
    """Adam with a learning rate (`speed`) for each weight. A negative rate makes that weight maximise the loss.

    `shrink` is decoupled weight decay. The weights at the positions in `matrices`, each (outputs, inputs), take
    Muon's orthogonal steps in place of Adam's.
    """

    def __init__(
        self,
        start: L,
        speed: np.ndarray,
        device: torch.device | str = "cpu",
        *,
        memory: float = 0.97,
        shrink: np.ndarray | None = None,
        matrices: Sequence[np.ndarray] = (),
    ) -> None:
        super().__init__(start, device)
        self.speed = tensor(speed, device)
        self.shrink = None if shrink is None else tensor(shrink, device)
        self.memory = memory
        self.matrices = [(slice(int(at.min()), int(at.max()) + 1), at.shape) for at in matrices]
        self._move, self._mean, self._square = torch.zeros(3, len(speed), device=device)
        self._count = torch.zeros((), device=device)

    def minimise(
        self, loss: Callable[[L], Tensor], steps: int, run: Run, pull: Callable[[Tensor], Tensor] | None = None
    ) -> L:
        """Train for this many steps, and return the layer with a running average of its last weights.

        The learning rate warms up and then falls to zero.

        `pull` gives the gradient of a prior from all the weights, which is quicker than differentiating it.
        """
        average = self.values.clone()
        for step in range(1, steps + 1):
            self.differentiate(loss(self.layer))
            if pull:
                self.gradient += pull(self.values)
            self.step(min(1.0, step / WARMING, 1.5 * (1 - (step - 1) / steps)))
            average.lerp_(self.values, max(AVERAGING, 1 / step))
            run.progress(1)
        return self.at_rest(average)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        gradient = self.gradient.clamp_(-STEEPEST, STEEPEST)
        move = self._move.zero_()
        state: tuple = [move], [gradient], [self._mean], [self._square], [], [self._count]
        fixed: dict = {"amsgrad": False, "maximize": False, "fused": True}
        adam(*state, lr=1.0, beta1=0.9, beta2=self.memory, eps=1e-8, weight_decay=0.0, **fixed)
        for span, shape in self.matrices:
            move[span] = -_orthogonal(gradient[span].lerp(self._mean[span], 0.9).view(shape)).flatten()
        if self.shrink is not None:
            self.values.addcmul_(self.values, self.shrink, value=-rate)
        self.values.addcmul_(move, self.speed, value=rate)


def _orthogonal(x: Tensor) -> Tensor:
    """Approximate the nearest orthogonal matrix by Newton-Schulz steps. torch's Muon cannot share a flat vector."""
    if x.shape[0] > x.shape[1]:
        return _orthogonal(x.T).T
    x = x / (x.norm() + 1e-7)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(ORTHOGONAL_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
