"""The operations of `ccn_tasks.arrays` in torch, so that the formulas which score also train."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.arrays import NUMPY, Array, Ops
from ccn_tasks.outcome.law import PARTS, Law


class Torch:
    abs = staticmethod(torch.abs)
    elu = staticmethod(F.elu)
    exp = staticmethod(torch.exp)
    log = staticmethod(torch.log)
    sigmoid = staticmethod(torch.sigmoid)
    silu = staticmethod(F.silu)
    sqrt = staticmethod(torch.sqrt)
    split = staticmethod(torch.split)
    tanh = staticmethod(torch.tanh)
    double = staticmethod(Tensor.double)
    single = staticmethod(Tensor.float)

    def for_values(self, values: Sequence[Array]) -> Ops:
        return self if any(isinstance(value, Tensor) for value in values) else NUMPY

    def constant(self, value: Any, like: Tensor | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return torch.tensor(value, dtype=torch.float64) if like is None else like.new_tensor(value)

    def indices(self, value: Any, like: Tensor) -> Tensor:
        return like.new_tensor(value)

    def concatenate(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)

    def clip(self, x: Tensor, low: Any, high: Any) -> Tensor:
        return x.clamp(*(self.constant(end, x) if isinstance(end, np.ndarray) else end for end in (low, high)))

    def maximum(self, x: Tensor, low: Any) -> Tensor:
        return self.clip(x, low, None)

    def minimum(self, x: Tensor, high: Any) -> Tensor:
        return self.clip(x, None, high)

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return x.sum(axis)

    def softmax(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def ndtr(self, x: Tensor) -> Tensor:
        # Further out the gradient is a subnormal number, which processors handle very slowly.
        return (F.hardtanh(x, -8.0, 8.0) * 0.5**0.5).erf().mul_(0.5).add_(0.5)

    def take(self, x: Tensor, indices: Sequence[int] | np.ndarray) -> Tensor:
        return x.index_select(0, torch.tensor(indices, device=x.device))

    def affine(self, weight: Any, x: Tensor, bias: Any = None) -> Tensor:
        weight = self.constant(weight, x)
        if weight.ndim == 3 and x.ndim == 2:
            product = (weight.flatten(0, 1) @ x).view(*weight.shape[:2], -1)
        elif bias is not None and weight.ndim == x.ndim == 3 and len(weight) == len(x):
            return torch.baddbmm(self.constant(bias, x), weight, x)
        else:
            product = weight @ x
        return product if bias is None else product + self.constant(bias, x)

    def gather(self, table: Any, index: Tensor) -> Tensor:
        table = torch.as_tensor(table, device=index.device)
        flat = index.reshape(len(index), 1, -1).expand(*table.shape[:2], -1)
        return table.gather(2, flat).view(*table.shape[:2], *index.shape[1:])


TORCH: Ops[Tensor] = Torch()


def tensor(array: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """Copy an array to a torch tensor on the device: int64 if its type is an integer one, and else float32."""
    kind = np.int64 if array.dtype.kind in "iu" else np.float32
    return torch.from_numpy(np.array(array, kind, order="C")).to(device)


def each_part(law: Law, change: Any, xp: Any = None) -> Law:
    parts = {name: change(part) for name in PARTS if (part := getattr(law, name)) is not None}
    return replace(law, xp=xp or law.xp, **parts)


def joined(laws: Sequence[Law], axis: int) -> Law:
    """Concatenate laws along the members (axis 0) or the rows (axis 2)."""
    names = [name for name in PARTS if getattr(laws[0], name) is not None]
    return replace(laws[0], **{n: laws[0].xp.concatenate([getattr(law, n) for law in laws], axis) for n in names})
