"""The stacks for a dose: the propensity of each group of doses, and the mean outcome at each knot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import rankdata

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.doses import Doses
from ccn_tasks.model.doses.as_feature import DoseAsFeature
from ccn_tasks.model.doses.process import DoseProcess
from ccn_tasks.model.doses.rows import DoseRows
from ccn_tasks.model.features.units import Panel, linear_controls
from ccn_tasks.model.learners.base import Regression
from ccn_tasks.model.link import Link
from ccn_tasks.model.stacks.effect import limited_translation
from ccn_tasks.model.stacks.lesson import Lesson, StackOutput, Taught
from ccn_tasks.model.stacks.outcome import Outcome
from ccn_tasks.model.stacks.propensity import THIN, Propensity
from ccn_tasks.model.stacks.within import within_regression


def teach_doses(lesson: Lesson, doses: Doses, dose: np.ndarray) -> Taught:
    """Fit the outcome's stack at each knot. Extrapolation is not damped, since an unsupported dose is never chosen."""
    at_knots = DoseRows.of(lesson.rows, doses, dose)
    teacher, held_out = DoseTeacher.fit(at_knots, lesson)
    rows = replace(lesson.rows, blend=doses.blend(NUMPY, dose).T)
    is_high = rankdata(dose) > len(dose) / 2
    return Taught(teacher, held_out, rows, at_knots.factual(held_out.means), None, np.stack([~is_high, is_high]))


@dataclass(frozen=True)
class DoseTeacher:
    """The fitted stacks for a dose, which predict the mean at each knot, the noise and the propensities.

    The learners also read a person's expected dose, as the Bayesian causal forest reads the propensity (Hahn, Murray
    and Carvalho, 2020), so that confounding is not taken for the dose's effect. In a panel, a training row's expected
    dose includes its unit's mean treatment residual, as in Mundlak's (1978) form of the within estimator.
    """

    propensity: Propensity
    outcome: Outcome
    shares: np.ndarray  # of the knots
    ranks: np.ndarray  # of the groups of doses, from -1 to 1. All zero if the propensity is not used
    moves: np.ndarray  # (knots, 1), on the link scale

    has_simple_effects = False  # a dose-response curve needs as large a network as the means do

    @classmethod
    def fit(cls, rows: DoseRows, lesson: Lesson) -> tuple["DoseTeacher", StackOutput]:
        """Fit the outcome's stack, and return the teacher with its held-out predictions for these rows."""
        _, propensity, panel, link, learners, run, adjusted = lesson
        ranks = adjusted * (2 * propensity.shares.cumsum() - propensity.shares - 1)
        e = propensity.held_out
        learners = {name: DoseAsFeature(learner) for name, learner in learners.items()}
        learners = {**learners, "process": DoseProcess().within(run)}

        def reading(x: np.ndarray, e: np.ndarray) -> DoseRows:
            return replace(rows, x=_with_expected_dose(x, ranks, e))

        if panel:
            steady = propensity.on(replace(rows, x=panel.x)).held_out
            surprises = rows.doses.blend(NUMPY, rows.dose) - steady
            within = np.stack([panel.demeaned(each, rows.weight) for each in surprises])
            outcome = Outcome.fit(reading(rows.x, e + surprises - within), rows.shares[:, None], link, learners)
            means = link.within(NUMPY, outcome.means.on(reading(panel.x, steady)).held_out)
            outcome = replace(outcome, means=outcome.means.on(reading(rows.x, e)))
            moves = _moves_within(rows, means, np.array(rows.doses.groups) @ steady, panel, link)
        else:
            outcome = Outcome.fit(reading(rows.x, e), rows.shares[:, None], link, learners)
            moves = _moves(rows, link.within(NUMPY, rows.factual(outcome.means.held_out)), propensity, link)
        teacher = cls(propensity, outcome, rows.shares, ranks, moves)
        means = link.shifted(link.within(NUMPY, outcome.means.held_out), moves)
        return teacher, StackOutput(means, outcome.noise.held_out[0], e)

    def predict(self, fold: int, x: np.ndarray) -> StackOutput:
        """Predict the means at the knots, the noise and the groups' propensities, without this fold's training rows."""
        e = self.propensity.predict(fold, x)
        x = _with_expected_dose(x, self.ranks, e)
        means = self.outcome.means.predict(fold, x)
        noise = self.outcome.noise.predict(fold, self.outcome.scaling.appended(x, self.shares @ means))
        return StackOutput(self.link.shifted(means, self.moves), noise[0], e)

    def regressions(self) -> Iterator[Regression]:
        """Yield every fitted regression that contributes to the means or the propensities."""
        for stack in (self.outcome.means, *self.propensity.stacks):
            yield from stack.regressions()

    @property
    def link(self) -> Link:
        return self.outcome.link

    @property
    def effect_weights(self) -> dict[int, dict[str, float]]:
        """An empty dict, since a dose's effects come from the outcome's stack and have no stack of their own."""
        return {}

    @property
    def effect_relevance(self) -> Sequence[np.ndarray]:
        """Each fold's feature importances, with the expected dose's replaced by a top one for the prognostic score."""
        return [np.append(each[:-1], each.max()) for each in self.outcome.means.relevance]


def _moves(rows: DoseRows, fitted: np.ndarray, propensity: Propensity, link: Link) -> np.ndarray:
    """Return a shift for each knot that brings its mean near the doubly robust one, as learners shrink a weak curve."""
    e = np.maximum(propensity.held_out, THIN * propensity.shares[:, None])
    inverse = (rows.doses.group(rows.dose) == np.arange(len(e))[:, None]) / e
    moves = [limited_translation(rows.y - fitted, each, link.slope(fitted), rows.weight) for each in inverse]
    return np.interp(rows.doses.knots, rows.doses.groups, moves)[:, None]


def _moves_within(rows: DoseRows, means: np.ndarray, expected: np.ndarray, panel: Panel, link: Link) -> np.ndarray:
    """Return a shift for each knot that brings the curve near the within estimator's, given the `expected` dose.

    `means` are the held-out ones at the knots. A unit may have had only a narrow range of doses. So the shift is a
    straight line, plus a curve that is shrunk as far as the evidence for it is weak.
    """
    knots = np.array(rows.doses.knots, float)
    line = (knots - knots @ rows.shares) / knots.std()
    controls = np.vstack([expected, link(NUMPY, rows.shares @ means), linear_controls(panel.x.T, panel.units[-1])])
    found = within_regression(rows, rows.factual(means), panel, link, (rows.basis @ line)[None], rows.basis.T, controls)
    return (found.free * line + found.shrunk + found.level)[:, None]


def _with_expected_dose(x: np.ndarray, ranks: np.ndarray, e: np.ndarray) -> np.ndarray:
    return np.column_stack([x, (3 * ranks @ e).astype(np.float32)])
