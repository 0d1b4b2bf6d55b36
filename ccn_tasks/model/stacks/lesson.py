"""The inputs and the results of fitting the stacks for the outcome and the effects, for arms and doses alike."""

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
    """The inputs for fitting the outcome and effect stacks. With `adjusted` false (CCN), they ignore propensities."""

    rows: Rows
    propensity: Propensity
    panel: Panel | None
    link: Link
    outcome_learners: Learners
    run: Run
    adjusted: bool


class StackOutput(NamedTuple):
    """The stacks' predicted means, noise and propensities for some rows, which are on the last axis."""

    means: np.ndarray  # (arms, rows), or for a dose at its knots
    noise: np.ndarray  # in the link's `noise_unit`
    e: np.ndarray  # (arms, rows)


class Stacked(Protocol):
    """The interface of a teacher: the fitted stacks together, from which the student network is distilled."""

    @property
    def propensity(self) -> Propensity: ...

    @property
    def outcome(self) -> Outcome: ...

    @property
    def shares(self) -> np.ndarray:
        """The weight of each arm's or knot's mean in the student's prognostic score."""

    @property
    def effect_relevance(self) -> Sequence[np.ndarray]:
        """The importances of the features and the prognostic score, as one array for each effect and fold."""

    @property
    def effect_weights(self) -> Mapping[int, Mapping[str, float]]:
        """The learners' weights, for each arm whose effect has a stack."""

    @property
    def has_simple_effects(self) -> bool:
        """Whether a smaller network will do for the effects than for the means."""

    def predict(self, fold: int, x: np.ndarray) -> StackOutput:
        """Predict means, noise and propensities for (rows, features), by the member fitted without this fold."""

    def regressions(self) -> Iterator[Regression]:
        """Yield every fitted regression that contributes to the means or the propensities."""


class Taught(NamedTuple):
    """The fitted stacks (the teacher), and their held-out predictions for the training rows."""

    teacher: Stacked
    held_out: StackOutput
    rows: Rows  # as g reads them
    mean: np.ndarray  # under the treatment that each row had
    damping: Damping | None
    groups: np.ndarray  # (count, rows): masks of the rows whose treatments are alike enough to share a shape
