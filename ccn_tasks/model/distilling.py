"""Distilling an ensemble into one sparse network, which scores several times faster.

Errors are measured against the members' own disagreement, which shows how far the training rows leave the answer open.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ccn_tasks.model import losses
from ccn_tasks.model.batches import pooled
from ccn_tasks.model.monotone import Monotone
from ccn_tasks.model.network import G, Given
from ccn_tasks.model.optimiser import Weights
from ccn_tasks.model.student import Student
from ccn_tasks.model.tensors import TORCH, each_part, joined, tensor
from ccn_tasks.model.training import noise_level
from ccn_tasks.outcome.law import Law

# Squared errors, as parts of the members' disagreement:
AIM = 0.01  # of the choice of inputs
ALLOWED, WORST = 0.125, 2.0  # on average, and in any one row
PAIRS, STEPS = 6000, 30  # pairs of a row and an arm, and evaluations, for refitting the mixture
STRESS = (1.0, 0.2, 0.2)  # on each of a lesson's errors: the means start close, and need only stay so
NEGLIGIBLE = 5e-4  # of the noise's variance: added to the disagreement on a baseline, whose own the members all share
MOST_INPUTS = 1200

Mean = Callable[[Law], Tensor]


class Lesson:
    """An ensemble's answers on some rows, and how far other laws are from them.

    Every row is taken under every arm, and the last axis runs through the rows once for each.
    """

    def __init__(
        self, ensemble: Monotone, share: np.ndarray, x: Tensor, arms: list[Given], mean: Mean, horizon: float | None
    ) -> None:
        self.x, self.arms, self._mean_of = x, arms, mean
        members = joined(ensemble.laws_from(TORCH, x, arms), 2)
        rng, pairs = np.random.default_rng(0), np.arange(len(arms) * x.shape[1])
        drawn = rng.choice(len(share), len(pairs), p=share / share.sum())
        source = each_part(members, lambda part: part[drawn, :, pairs].T[None])
        self.noise = noise_level(members, tensor(share[:, None]).expand(-1, len(pairs)))
        self._probes = losses.draw_probes([source], 1.2 * losses.probe_noise(rng, 1, len(pairs)), horizon)
        self._g = losses.g(pooled([members], share), self._probes).clamp(0, 1)
        self._least = losses.cross_entropy(self._g, self._probes, self._g)
        self._mean = torch.tensor(share / share.sum()) @ mean(members)
        floor = (
            NEGLIGIBLE
            * torch.tensor([[1.0], [min(self.noise, 1) ** 2], [min(self.noise, 1) ** 2]])
            * (arms[0].base is not None)
            + 1e-10
        )
        self.disagreement = torch.tensordot(torch.tensor(share), self.errors(members), 1) + floor

    def errors(self, law: Law) -> Tensor:
        """(members, 3, rows): the excess g-loss in nats, then the squared errors of the means and of the effects."""
        excess = (losses.g_loss(law, self._probes, self._g) - self._least).unflatten(1, (len(self.arms), -1))
        away = (self._mean_of(law) - self._mean).unflatten(1, (len(self.arms), -1))
        effects = away - away.mean(1, keepdim=True)
        return torch.stack([excess.mean(1), away.square().mean(1), effects.square().mean(1)], 1)


def distil(
    ensemble: Monotone, weights: np.ndarray, x: Tensor, arms: list[Given], mean: Mean, horizon: float | None = None
) -> Monotone | None:
    """None if the ensemble is too large, or not followed closely enough.

    `x` and `arms` are made-up rows, as `Monotone.inputs` gives them, and `mean` is in units of the outcome's sd.
    Nothing past a `horizon` counts: the members differ freely there, which would excuse errors before it.
    """
    student = Student(ensemble, weights)
    if student.size > MOST_INPUTS:
        return None
    folds, few = len(ensemble.networks[0].g.level), max(1000, PAIRS // len(arms))
    lesson, exam = (
        Lesson(ensemble, np.repeat(weights, folds) / folds, *_some(x, arms, part), mean, horizon)
        for part in (slice(few), slice(-few, None))
    )
    allowed = AIM * 2 * len(arms) * float(lesson.disagreement[0].mean())
    g, basis = student.choose(*_some(x, arms, slice(-few)), lesson.noise, allowed)
    if g.table is not None:
        g = _polished(g, basis[:, :few].float(), ensemble, lesson, student.units(lesson.noise, g))
    found = replace(ensemble, networks=(student.network(g),))

    errors = exam.errors(joined(found.laws_from(TORCH, exam.x, exam.arms), 2))[0]
    typical = exam.disagreement.mean(1, keepdim=True)
    close = (errors.mean(1, keepdim=True) <= ALLOWED * typical) & (errors <= WORST * (exam.disagreement + typical))
    return found if close.all() else None


def _some(x: Tensor, arms: list[Given], rows: slice) -> tuple[Tensor, list[Given]]:
    return x[:, rows], [each if each.base is None else Given(each.design[:, rows], each.base[:, rows]) for each in arms]


def _polished(g: G, basis: Tensor, ensemble: Monotone, lesson: Lesson, units: np.ndarray) -> G:
    """Refit a g that reads `basis`. `units` scales each of its weights, so that all matter about alike."""
    weights, start, typical = Weights(g), g.vector(), lesson.disagreement.mean(1)

    def cost(moves: np.ndarray) -> tuple[float, np.ndarray]:
        weights.place(start + units * moves)
        heads = weights.layer.heads(TORCH, basis, None)
        laws = ensemble.calibration([weights.layer.law(TORCH, ensemble.family, heads, arm) for arm in lesson.arms])
        total = (lesson.errors(joined(laws, 2))[0].mean(1) / typical) @ typical.new_tensor(STRESS)
        return total.item(), weights.differentiate(total).numpy() * units

    found = minimize(cost, np.zeros(len(start)), jac=True, method="L-BFGS-B", options={"maxfun": STEPS})
    return g.holding((start + units * found.x).astype(np.float32))
