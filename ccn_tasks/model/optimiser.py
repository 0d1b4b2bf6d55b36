"""The optimiser, which is all that ever writes a weight. It works on one flat vector, whatever the layers."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from ccn_tasks.model.layers import Layer
from ccn_tasks.model.tensors import tensor

L = TypeVar("L", bound=Layer)
STEEPEST = 100.0  # one wild row must not fill Adam's memory
NEWTON_SCHULZ, ORTHOGONAL_STEPS = (3.4445, -4.775, 2.0315), 4  # Keller Jordan's coefficients, for Muon


class Weights(Generic[L]):
    """`layer` is a copy in torch, whose weights and their gradients are views of `values` and `gradient`."""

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

    def place(self, values: np.ndarray) -> None:
        self.values.copy_(torch.from_numpy(values))

    def at_rest(self, values: Tensor | None = None) -> L:
        return self.start.holding((self.values if values is None else values).cpu().numpy().copy())


class Optimiser(Weights[L]):
    """Adam with a speed for each weight, which climbs where that is negative.

    `shrink` is decoupled weight decay. The weights at the positions in `matrices`, each (members, outputs, inputs),
    take Muon's orthogonal steps in place of Adam's.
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

    @torch.no_grad()
    def step(self, rate: float) -> None:
        gradient, move = self.gradient.clamp_(-STEEPEST, STEEPEST), self._move.zero_()
        state: tuple = [move], [gradient], [self._mean], [self._square], [], [self._count]
        fixed: dict = {"amsgrad": False, "maximize": False, "fused": True}
        adam(*state, lr=1.0, beta1=0.9, beta2=self.memory, eps=1e-8, weight_decay=0.0, **fixed)
        for span, shape in self.matrices:
            move[span] = -_orthogonal(gradient[span].lerp(self._mean[span], 0.9).view(shape)).flatten()
        if self.shrink is not None:
            self.values.addcmul_(self.values, self.shrink, value=-rate)
        self.values.addcmul_(move, self.speed, value=rate)


def _orthogonal(x: Tensor) -> Tensor:
    """Nearly the nearest orthogonal matrix, for each member. torch's own Muon takes only one matrix at a time."""
    if x.shape[1] > x.shape[2]:
        return _orthogonal(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(ORTHOGONAL_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
