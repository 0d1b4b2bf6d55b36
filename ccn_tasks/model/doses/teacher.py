"""The stacks for a dose: e over the groups of doses, and the outcome at each knot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.doses.as_feature import DoseAsFeature
from ccn_tasks.model.doses.process import DoseProcess
from ccn_tasks.model.doses.rows import DoseRows
from ccn_tasks.model.learners.base import Regression
from ccn_tasks.model.link import Link
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.effect import limited_translation
from ccn_tasks.model.stacks.outcome import Outcome
from ccn_tasks.model.stacks.propensity import THIN, Propensity
from ccn_tasks.model.stacks.stacking import Learners
from ccn_tasks.model.stacks.teacher import Answers


@dataclass(frozen=True)
class DoseTeacher:
    """The learners also read a person's expected dose, as the Bayesian causal forest reads the propensity.

    So what goes with the dose can be put down to the person, and need not pass for the dose's effect.
    """

    propensity: Propensity
    outcome: Outcome
    shares: np.ndarray  # of the knots
    ranks: np.ndarray  # of the groups of doses, from -1 to 1. All zero if e is not to be read
    moves: np.ndarray  # (knots, 1), on the link scale

    @classmethod
    def fit(
        cls, rows: DoseRows, propensity: Propensity, link: Link, learners: Learners, run: Run, adjusted: bool
    ) -> tuple["DoseTeacher", Answers]:
        """Also the teacher's answers for these rows, held out."""
        ranks = adjusted * (2 * propensity.shares.cumsum() - propensity.shares - 1)
        e = propensity.held_out
        rows = replace(rows, x=_with_expected_dose(rows.x, ranks, e))
        learners = {name: DoseAsFeature(learner) for name, learner in learners.items()}
        outcome = Outcome.fit(rows, rows.shares[:, None], link, {**learners, "process": DoseProcess().within(run)})
        means = link.within(NUMPY, outcome.means.held_out)
        teacher = cls(propensity, outcome, rows.shares, ranks, _moves(rows, means, propensity, link))
        return teacher, Answers(link.moved(means, teacher.moves), outcome.noise.held_out[0], e)

    def predict(self, fold: int, x: np.ndarray) -> Answers:
        """From the member that lacks this fold. The means are at the knots, and e is of the groups."""
        e = self.propensity.predict(fold, x)
        x = _with_expected_dose(x, self.ranks, e)
        means = self.outcome.means.predict(fold, x)
        noise = self.outcome.noise.predict(fold, self.outcome.scaling.appended(x, self.shares @ means))
        return Answers(self.link.moved(means, self.moves), noise[0], e)

    def regressions(self) -> Iterator[Regression]:
        """Every fitted learner that has a part in the means or in e."""
        for stack in (self.outcome.means, *self.propensity.stacks):
            yield from stack.regressions()

    @property
    def link(self) -> Link:
        return self.outcome.link

    @property
    def effect_relevance(self) -> Sequence[np.ndarray]:
        """The expected dose's place is taken by the prognostic score."""
        return [np.append(each[:-1], each.max()) for each in self.outcome.means.relevance]


def _moves(rows: DoseRows, means: np.ndarray, propensity: Propensity, link: Link) -> np.ndarray:
    """The learners shrink a weak curve, so each group's level is brought near the doubly robust one."""
    fitted = link.within(NUMPY, rows.factual(means))
    e = np.maximum(propensity.held_out, THIN * propensity.shares[:, None])
    inverse = (rows.doses.group(rows.dose) == np.arange(len(e))[:, None]) / e
    moves = [limited_translation(rows.y - fitted, each, link.slope(fitted), rows.weight) for each in inverse]
    return np.interp(rows.doses.knots, rows.doses.groups, moves)[:, None]


def _with_expected_dose(x: np.ndarray, ranks: np.ndarray, e: np.ndarray) -> np.ndarray:
    return np.column_stack([x, (3 * ranks @ e).astype(np.float32)])
