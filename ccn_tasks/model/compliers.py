"""Each person's effect of taking the treatment, if the offer is what makes them take it.

That is the offer's effect on the outcome over its effect on take-up, but a ratio of two fits is noisy. So it is learned
in two steps. The first compares those who took the treatment with those who did not, which is precise, and biased by
whatever made them choose. The second learns that bias from the offer alone, by the R-loss of an instrument (as in the
DRIV of Syrgkanis and others, 2019):

    loss = sum of weight * (residual - (offered - e) * compliance(x) * correction(x)) ** 2
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import A, Ops
from ccn_tasks.model.distillation import EFFECT_TOLERANCE, effect_size
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.units import Panel
from ccn_tasks.model.learners.base import Regression, extended_relevance
from ccn_tasks.model.link import Link
from ccn_tasks.model.nn.surface import Surface, distil
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.effect import Effect, limited_translation
from ccn_tasks.model.stacks.outcome import OUTCOME_LEARNERS, Outcome
from ccn_tasks.model.stacks.propensity import Propensity, pairwise
from ccn_tasks.model.stacks.stacking import winsorised
from ccn_tasks.model.stacks.teacher import LEAST_SURPRISE, Teacher


@dataclass(frozen=True)
class Compliers:
    """The fitted model of complier effects. Calling it on (features, rows) gives the effects as (arms, rows)."""

    surface: Surface
    low: np.ndarray  # (arms, 1): effects are clipped to the range of those that were distilled
    high: np.ndarray
    unit: np.ndarray  # (arms, 1): the factor to the outcome's units, and NaN for an arm that has no compliers

    def __call__(self, xp: Ops[A], x: A) -> A:
        return xp.double(xp.clip(self.surface(xp, x), self.low, self.high)) * self.unit


@dataclass(frozen=True)
class Offers:
    """What is known of the offer and its take-up, for each training row."""

    taken: np.ndarray  # on the scale of take-up's link
    e: np.ndarray  # (arms, rows), held out
    take_up: np.ndarray  # (arms, rows): the expected take-up, held out
    reference: int
    moved: Sequence[int]  # the arms that have compliers
    panel: Panel | None


class _Naive(NamedTuple):
    """The as-treated fit, which estimates the effect of taking the treatment as if take-up were unconfounded."""

    residual: np.ndarray  # each training row's held-out residual
    sd: np.ndarray  # of that residual
    effect: np.ndarray  # held out
    members: Sequence[np.ndarray]  # each fold's effects at the made-up features
    relevance: Sequence[np.ndarray]
    regressions: list[Regression]


def _naive(rows: Rows, taken: np.ndarray, link: Link, x: np.ndarray, run: Run) -> _Naive:
    """Fit the as-treated comparison of takers with the rest. If take-up is not binary, its effect is set to zero."""
    learners = {name: learner.within(run) for name, learner in OUTCOME_LEARNERS.items()}
    if not np.isin(taken, (0, 1)).all():
        outcome = Outcome.fit(rows.with_target(rows.y), np.ones((1, len(rows))), link, learners)
        (mean,) = outcome.means.held_out
        nothing = np.zeros((rows.folds, len(x)))
        return _Naive(rows.y - mean, outcome.held_out_sd(mean), 0 * mean, list(nothing), outcome.means.relevance, [])
    as_treated = replace(rows, arm=taken.astype(int), arms=2)
    propensity = Propensity.fit(as_treated)
    outcome = Outcome.fit(as_treated, propensity.held_out, link, learners)
    teacher, held_out = Teacher.fit(as_treated, propensity, outcome, None, True).levelled(as_treated)
    return _Naive(
        residual=rows.y - as_treated.factual(held_out.means),
        sd=outcome.held_out_sd((held_out.e * held_out.means).sum(0)),
        effect=np.diff(held_out.means, axis=0)[0],
        members=[np.diff(teacher.predict(fold, x).means, axis=0)[0] for fold in range(rows.folds)],
        relevance=[
            each[:-1] for each in teacher.effects[1 - teacher.anchor].stack.relevance
        ],  # the last is the prognosis
        regressions=list(teacher.regressions()),
    )


def fit_compliers(rows: Rows, offers: Offers, link: Link, unit: float, x: np.ndarray, run: Run) -> Compliers:
    """Fit each arm's complier effects, and distil them into a `Compliers` model on the synthetic features `x`.

    `rows.y` is the outcome as `Link.target` scales it, and `unit` turns an effect on that into the user's units.
    """
    residual, sd, naive, naive_members, relevance, regressions = _naive(rows, offers.taken, link, x, run)
    residuals = replace(rows, y=residual)
    members = np.zeros((rows.folds, rows.arms, len(x)))
    for arm in offers.moved:
        corrected = _correction(residuals, naive, sd, offers, arm, relevance)
        members[:, arm] = [corrected(fold, x, each) for fold, each in enumerate(naive_members)]
    members = members.clip(-np.ptp(rows.y), np.ptp(rows.y))
    effects = members.mean(0)
    tolerance = EFFECT_TOLERANCE * np.sqrt(members.var(0).mean(1)) + 1e-4
    surface = distil(x, effects, tolerance, regressions, np.mean(relevance, 0), effect_size(len(rows)), run)
    units = np.where(np.isin(range(rows.arms), offers.moved), unit, np.nan)[:, None]
    return Compliers(surface, effects.min(1, keepdims=True), effects.max(1, keepdims=True), units)


def _correction(
    rows: Rows, naive: np.ndarray, sd: np.ndarray, offers: Offers, arm: int, relevance: Sequence[np.ndarray]
) -> Callable[[int, np.ndarray, np.ndarray], np.ndarray]:
    """Learn the bias of the as-treated effect from the offer, and return a function that corrects it.

    The function takes a fold, features and the as-treated effect, and gives the complier effect. `rows.y` is the
    as-treated fit's residual. In a panel, rows are compared within units.
    """
    e = pairwise(offers.e, rows.shares, arm, offers.reference)
    among = np.isin(rows.arm, [offers.reference, arm])
    compliance = offers.take_up[arm] - offers.take_up[offers.reference]
    offered = (rows.arm == arm) - e
    surprise = offers.taken - offers.take_up[offers.reference] - e * compliance
    if (panel := offers.panel) and panel.compares(rows.arm, among):
        weight = among * rows.weight / sd**2
        offered, surprise, y = (panel.demeaned(each, weight) for each in (offered, surprise, rows.y))
        rows = replace(rows, y=y, fold=panel.fold)
    exposure = offered * compliance
    among &= np.abs(exposure) > LEAST_SURPRISE
    rows = rows[among]
    naive, sd, exposure, surprise = (each[among] for each in (naive, sd, exposure, surprise))

    # Remove the average bias first, since an error in the compliance would scale whatever the loss has to fit.
    weight = rows.weight / sd**2
    average = (weight * exposure) @ rows.y / ((weight * exposure) @ surprise)
    residual = rows.y - average * surprise
    centre = naive.mean()
    spread = naive.std() + 1e-6

    def informed(x: np.ndarray, naive: np.ndarray) -> np.ndarray:
        return np.column_stack([x, ((naive - centre) / spread).astype(np.float32)])

    task = replace(rows, x=informed(rows.x, naive), y=sd * winsorised(residual / sd), weight=weight)
    # One candidate cancels all the variation in the naive effect, since that variation may be nothing but bias.
    effect = Effect.fit(task, exposure, {"undone": -naive}, extended_relevance(relevance))
    fitted = effect.held_out({"undone": -naive})
    average += limited_translation(residual - fitted * surprise, exposure, surprise, rows.weight)
    return lambda fold, x, naive: naive + average + effect.predict(fold, informed(x, naive), {"undone": -naive})
