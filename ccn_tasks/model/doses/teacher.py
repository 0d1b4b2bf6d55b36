"""The stacks for a dose: e over the groups of doses, and the outcome at each knot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import rankdata

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.doses import Doses
from ccn_tasks.model.doses.as_feature import DoseAsFeature
from ccn_tasks.model.doses.process import DoseProcess
from ccn_tasks.model.doses.rows import DoseRows
from ccn_tasks.model.features.units import Panel
from ccn_tasks.model.learners.base import Regression
from ccn_tasks.model.link import Link
from ccn_tasks.model.stacks.effect import limited_translation
from ccn_tasks.model.stacks.lesson import Answers, Lesson, Taught
from ccn_tasks.model.stacks.outcome import Outcome
from ccn_tasks.model.stacks.propensity import THIN, Propensity
from ccn_tasks.model.stacks.within import within_regression


def teach_doses(lesson: Lesson, doses: Doses, dose: np.ndarray) -> Taught:
    """Stack the outcome at each knot. There is no damping, since a dose that is out of reach is never chosen."""
    at_knots = DoseRows.of(lesson.rows, doses, dose)
    teacher, held_out = DoseTeacher.fit(at_knots, lesson)
    rows = replace(lesson.rows, blend=doses.blend(NUMPY, dose).T)
    is_high = rankdata(dose) > len(dose) / 2
    return Taught(teacher, held_out, rows, at_knots.factual(held_out.means), None, np.stack([~is_high, is_high]))


@dataclass(frozen=True)
class DoseTeacher:
    """The learners also read a person's expected dose, as the Bayesian causal forest reads the propensity.

    So what goes with the dose can be put down to the person, and need not pass for the dose's effect. In a panel, a
    training row's expected dose also has its unit's mean surprise, as in Mundlak's form of the within estimator.
    """

    propensity: Propensity
    outcome: Outcome
    shares: np.ndarray  # of the knots
    ranks: np.ndarray  # of the groups of doses, from -1 to 1. All zero if e is not to be read
    moves: np.ndarray  # (knots, 1), on the link scale

    has_simple_effects = False  # a curve is as hard as a mean

    @classmethod
    def fit(cls, rows: DoseRows, lesson: Lesson) -> tuple["DoseTeacher", Answers]:
        """Also the teacher's answers for these rows, held out."""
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
            fitted = rows.factual(outcome.means.on(reading(panel.x, steady)).held_out)
            outcome = replace(outcome, means=outcome.means.on(reading(rows.x, e)))
            moves = _moves_within(rows, link.within(NUMPY, fitted), np.array(rows.doses.groups) @ steady, panel, link)
        else:
            outcome = Outcome.fit(reading(rows.x, e), rows.shares[:, None], link, learners)
            moves = _moves(rows, link.within(NUMPY, rows.factual(outcome.means.held_out)), propensity, link)
        teacher = cls(propensity, outcome, rows.shares, ranks, moves)
        means = link.shifted(link.within(NUMPY, outcome.means.held_out), moves)
        return teacher, Answers(means, outcome.noise.held_out[0], e)

    def predict(self, fold: int, x: np.ndarray) -> Answers:
        """From the member that lacks this fold. The means are at the knots, and e is of the groups."""
        e = self.propensity.predict(fold, x)
        x = _with_expected_dose(x, self.ranks, e)
        means = self.outcome.means.predict(fold, x)
        noise = self.outcome.noise.predict(fold, self.outcome.scaling.appended(x, self.shares @ means))
        return Answers(self.link.shifted(means, self.moves), noise[0], e)

    def regressions(self) -> Iterator[Regression]:
        """Every fitted learner that has a part in the means or in e."""
        for stack in (self.outcome.means, *self.propensity.stacks):
            yield from stack.regressions()

    @property
    def link(self) -> Link:
        return self.outcome.link

    @property
    def effect_weights(self) -> dict[int, dict[str, float]]:
        """The curves are the outcome's stack's own."""
        return {}

    @property
    def effect_relevance(self) -> Sequence[np.ndarray]:
        """The expected dose's place is taken by the prognostic score."""
        return [np.append(each[:-1], each.max()) for each in self.outcome.means.relevance]


def _moves(rows: DoseRows, fitted: np.ndarray, propensity: Propensity, link: Link) -> np.ndarray:
    """The learners shrink a weak curve, so each group's level is brought near the doubly robust one."""
    e = np.maximum(propensity.held_out, THIN * propensity.shares[:, None])
    inverse = (rows.doses.group(rows.dose) == np.arange(len(e))[:, None]) / e
    moves = [limited_translation(rows.y - fitted, each, link.slope(fitted), rows.weight) for each in inverse]
    return np.interp(rows.doses.knots, rows.doses.groups, moves)[:, None]


def _moves_within(rows: DoseRows, fitted: np.ndarray, expected: np.ndarray, panel: Panel, link: Link) -> np.ndarray:
    """As `_moves`, towards the within estimator, which controls for the `expected` dose.

    A unit may have seen only a short stretch of doses. So the move is a straight line, and a curve as far as it shows.
    """
    knots = np.array(rows.doses.knots, float)
    line = (knots - knots @ rows.shares) / knots.std()
    found = within_regression(rows, fitted, panel, link, (rows.basis @ line)[None], rows.basis.T, expected[None])
    return (found.free * line + found.shrunk + found.level)[:, None]


def _with_expected_dose(x: np.ndarray, ranks: np.ndarray, e: np.ndarray) -> np.ndarray:
    return np.column_stack([x, (3 * ranks @ e).astype(np.float32)])
