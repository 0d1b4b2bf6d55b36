"""What the stacks of the outcome and the effects start from, and what they hand on, whatever the treatment."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ccn_tasks.model.extrapolation import Damping
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.units import Panel
from ccn_tasks.model.learners.base import Regression
from ccn_tasks.model.link import Link
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.outcome import Outcome
from ccn_tasks.model.stacks.propensity import Propensity
from ccn_tasks.model.stacks.stacking import Learners


class Lesson(NamedTuple):
    """With `adjusted` false, as in CCN, no learner reads the propensities."""

    rows: Rows
    propensity: Propensity
    panel: Panel | None
    link: Link
    outcome_learners: Learners
    run: Run
    adjusted: bool


class Answers(NamedTuple):
    """What the stacks say of some rows, which are the last axis."""

    means: np.ndarray  # (arms, rows), or for a dose at its knots
    noise: np.ndarray  # in the link's `noise_unit`
    e: np.ndarray  # (arms, rows)


class Stacked(Protocol):
    """The stacks together, as the student learns from them."""

    @property
    def propensity(self) -> Propensity: ...

    @property
    def outcome(self) -> Outcome: ...

    @property
    def shares(self) -> np.ndarray:
        """The weight of each of the `Answers.means` in the student's prognostic score."""

    @property
    def effect_relevance(self) -> Sequence[np.ndarray]:
        """Of the features and the prognostic score, for each effect and fold."""

    @property
    def effect_weights(self) -> Mapping[int, Mapping[str, float]]:
        """The learners' weights, for each arm whose effect has a stack."""

    @property
    def has_simple_effects(self) -> bool:
        """Whether a smaller network will do for the effects than for the means."""

    def predict(self, fold: int, x: np.ndarray) -> Answers:
        """From the member that lacks this fold, for features of shape (rows, features)."""

    def regressions(self) -> Iterator[Regression]:
        """Every fitted learner that has a part in the means or in e."""


class Taught(NamedTuple):
    """The stacks, and what they said of the training rows while those were held out."""

    teacher: Stacked
    held_out: Answers
    rows: Rows  # as g reads them
    mean: np.ndarray  # under the treatment that each row had
    damping: Damping | None
    groups: np.ndarray  # (count, rows): masks of the rows whose treatments are alike enough to share a shape
