"""Distilling an ensemble into one network, which scores several times faster.

Errors are measured against the members' own disagreement, which shows how far the training rows leave the answer
open. The constants were chosen on the development seeds of the benchmarks.
"""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ccn_tasks.model.batches import inputs
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.lesson import Lesson
from ccn_tasks.model.network import CHANNELS, Network
from ccn_tasks.model.student import Student, choose

# Squared errors, as parts of the members' disagreement:
AIM = 0.01  # of the choice of inputs
ALLOWED, WORST = 0.125, 2.0  # on average, and in any one row
ROWS, PAIRS, STEPS = 12_000, 6000, 50  # rows for least squares, and pairs of a row and an arm for the rest
STRESS = (1.0, 0.2, 0.2)  # on each of a lesson's errors: the means start close, and need only stay so
MOST_INPUTS = 1200
JITTER = 0.02  # standard deviations: members' steps differ mostly between the training values


@torch.no_grad()
def distil(ensemble: Fitted, x: np.ndarray) -> Fitted:
    """The distilled model, or the ensemble itself if that is too large, or not followed closely enough."""
    if x.shape[1] + sum(n.layout.members * (n.layout.hidden + n.layout.terms) for n in ensemble.networks) > MOST_INPUTS:
        return ensemble
    rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    rows, few = _made_up(ensemble, x, rng), max(1000, PAIRS // len(ensemble.arms))
    lesson, exam = (Lesson(ensemble, part, generator) for part in (rows[:few], rows[-few:]))
    student, taught = Student(ensemble.networks, ensemble.members.weights), inputs(rows[:-few])

    # In these units, a small error in a channel costs about half its square in nats.
    unit = torch.tensor([lesson.noise, 0.7, 2.0, 2.5], dtype=torch.float64)[:, None]
    wanted, values = _average_channels(ensemble, taught) / unit, student.inputs(taught)
    allowed = AIM * 2 * len(wanted) * float(lesson.disagreement[0].mean())
    chosen, whiten = choose(values, wanted.flatten(0, 1), len(taught), allowed)
    basis = whiten @ values[chosen]
    head = _polish(student.network, lesson, wanted @ basis.T / basis.shape[1], basis[:, :few].float(), unit)
    student.read(chosen, head * unit @ whiten)

    errors, typical = exam.errors(exam.answers(student.network))[0], exam.disagreement.mean(1, keepdim=True)
    close = (errors.mean(1, keepdim=True) <= ALLOWED * typical) & (errors <= WORST * (exam.disagreement + typical))
    return ensemble.distilled_to(student.network) if close.all() else ensemble


def _made_up(model: Fitted, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows like new ones: training rows, each column's extremes among them, with some columns taken from others."""
    extremes = np.tile(np.append(x.argmin(0), x.argmax(0)), 4)
    own = np.append(extremes, np.arange(ROWS) % len(x))
    column = np.unique([name for name, _ in model.encoder.sources], return_inverse=True)[1]
    swapped = rng.random((len(own), column.max() + 1)) < rng.uniform(0, 0.4, (len(own), 1))
    swapped[np.arange(len(extremes)), np.resize(column, len(extremes))] = False  # or a rare category might be lost
    rows = rng.permutation(np.where(swapped[:, column], x[rng.integers(0, len(x), len(own))], x[own]))
    graded = ((rows > rows.min(0)) & (rows < rows.max(0))).any(0)
    return rows + rng.standard_normal(rows.shape, np.float32) * graded * JITTER


def _average_channels(ensemble: Fitted, x: Tensor) -> Tensor:
    """(arms, channels, rows)."""
    total = torch.zeros(len(ensemble.arms), CHANNELS, x.shape[1], dtype=torch.float64)
    for network, weight in zip(ensemble.networks, ensemble.members.weights, strict=True):
        features = network.represent(x)
        for arm, design in enumerate(network.arm_designs(x.shape[1])):
            total[arm] += weight * network.channels(features, design).mean(0)
    return total


def _polish(network: Network, lesson: Lesson, head: Tensor, basis: Tensor, unit: Tensor) -> Tensor:
    """Refit the network's table, and the head that turns `basis` into channels. Zeros stay, for export to leave out."""
    table, typical = network.table, lesson.disagreement.mean(1)
    start = torch.cat([head.flatten(), table.flatten()])

    def place(flat: np.ndarray) -> Tensor:
        weights, entries = torch.tensor(flat).split([head.numel(), table.numel()])
        table.copy_(entries.view_as(table))
        return weights.view_as(head)

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = place(flat).requires_grad_()
        with torch.enable_grad():
            channels = ((weights * unit).float() @ basis).transpose(0, 1).flatten(1)
            errors = lesson.errors(network.mixture(channels[None], lesson.design))[0].mean(1)
            total = (errors / typical) @ errors.new_tensor(STRESS)
            slopes = torch.cat([part.flatten() for part in torch.autograd.grad(total, [weights, table])])
        return total.item(), (slopes.nan_to_num(0, 0, 0) * (start != 0)).numpy()

    return place(minimize(cost, start.numpy(), jac=True, method="L-BFGS-B", options={"maxfun": STEPS}).x)
