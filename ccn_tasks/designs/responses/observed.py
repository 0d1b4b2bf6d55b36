"""An outcome that was observed exactly. Every other kind of response subclasses this one.

The labels of the g-loss are in `training`, since they need torch and a machine that only scores lacks it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.responses import event_flags
from ccn_tasks.designs.responses.observation import Exact, Observation
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.link import Link
from ccn_tasks.model.supports import check_kind, choose_support
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.outcome.support import Support
from ccn_tasks.settings import Settings

GRID_LEVELS = (0.02, 0.05, 0.1, 0.175, 0.25, 0.375, 0.5, 0.625, 0.75, 0.9, 0.97, 1.0)


class Seen(NamedTuple):
    """Each row's first outcome as read, with any event flag, entry time and cause. `y` is NaN where it is missing."""

    y: np.ndarray
    event: np.ndarray | None = None
    entry: np.ndarray | None = None
    cause: np.ndarray | None = None
    ended: np.ndarray | None = None


class Target(NamedTuple):
    """The outcome as prepared for training: its values, its regression target, its link and its supports."""

    y: np.ndarray  # in the outcome's own units, with a guess at any that was not seen
    regressed: np.ndarray  # the values that the learners regress
    link: Link
    training_support: Support  # of g while it trains
    network_support: Support  # of g when it predicts
    support: Support  # of the model's answers


class Response:
    """An exactly observed first outcome, and the base class whose hooks the censored responses override."""

    estimands: tuple[str, ...] = ()  # the extra estimands that an evaluation computes
    is_exact = True  # whether each row's own value is known

    # Reading

    def read(self, table: pd.DataFrame, roles: Roles, spelling: Spelling) -> Seen:
        """Read the first outcome from the columns that the roles name."""
        advice = " If it holds ordered labels, give their scores, or make it an ordered Categorical."
        return Seen(values.numbers(table[roles.outcomes[0]], spelling, advice=advice))

    def check_rows(self, sample: Sample, table: pd.DataFrame, spelling: Spelling) -> list[str]:
        """Raise InputError for rows that do not suit this response, and return any warnings. This class has none.

        `sample` and `table` both hold every row that has an arm.
        """
        return []

    def covered(self, sample: Sample) -> Sample:
        """Return the rows of the population that the results apply to, with or without an outcome. Here that is all."""
        return sample

    def settled(self, sample: Sample) -> Sample:
        """Return the sample with facts that depend on its final rows, such as the horizon. This class adds none."""
        return sample

    def check_columns(self, sample: Sample, suspects: pd.DataFrame, others: pd.DataFrame) -> list[str]:
        """Raise InputError if other columns show that the outcome was misread, and return any warnings.

        The sample has one outcome. `suspects` are covariates that could leak it. `others` could be its event flag.
        """
        return event_flags.check(others, sample.y, sample.roles.outcomes[0], sample.roles.ignore)

    def as_model_saw(self, sample: Sample, model: Predictor) -> Sample:
        """Return new rows restricted to the model's population and span of time. This class changes nothing."""
        return sample

    # The fit

    def target(self, rows: Rows, settings: Settings, sample: Sample) -> Target:
        """Return the training target, with its link and supports, for the sample's encoded `rows`."""
        check_kind(rows.y, settings.outcome_type, sample.roles.outcomes[0])
        is_rating = sample.roles.outcomes[0] in sample.notes.get("scores", ())
        training_support, support = choose_support(rows, settings.outcome_type, is_rating=is_rating)
        link = Link.of(training_support, rows.y)
        return Target(rows.y, link.target(rows.y), link, training_support, support, support)

    def g_weights(self, rows: Rows, e: np.ndarray) -> np.ndarray:
        """Return the row weights for training the distribution network g. `e` is the (arms, rows) propensities."""
        return rows.weight

    def pit_spans(self, outcome: Distribution, sample: Sample) -> np.ndarray:
        """Return the lower and upper bounds of each row's probability integral transform, as (2, rows)."""
        return np.stack([outcome.cdf_below(sample.y), outcome.cdf(sample.y)])

    # The evaluation

    def observation(self, sample: Sample) -> Observation:
        """Return the rows' observed outcomes, with any censoring weights, for scoring predictions."""
        return Exact(sample.y)

    def within_reach(self, sample: Sample, *models: Predictor) -> Sample:
        """Return the sample with a horizon that its follow-up and all the models reach. This class changes nothing."""
        return sample

    def judged(self, outcomes: list[Distribution], sample: Sample) -> Iterator[tuple[slice, list[Distribution]]]:
        """Yield slices of rows, small enough to score at once, each with every arm's distribution for those rows."""
        yield slice(None), outcomes

    def known_outcomes(self, sample: Sample) -> np.ndarray:
        """Return the outcome values that were observed."""
        return sample.y

    def cdf_grid(self, sample: Sample) -> np.ndarray:
        """Return the outcome values at which CDFs are stored: quantiles of the outcomes and of their distinct values.

        The distinct values' quantiles reach the tail of an outcome that is mostly one value.
        """
        every = (sample.y, np.unique(sample.y))
        return np.unique([np.quantile(each, GRID_LEVELS, method="inverted_cdf") for each in every])

    def pseudo_outcomes(self, sample: Sample, weight: np.ndarray) -> np.ndarray:
        """Return pseudo-outcomes whose weighted mean in each arm is the textbook estimate. Here they are `y` itself."""
        return sample.y

    def at_start(self, propensities: np.ndarray, entered: np.ndarray) -> np.ndarray:
        """Return the propensities of the population at time 0, before late entry selected it. Here they are unchanged.

        `entered` is each row's probability of surviving to entry. Both arrays are (arms, rows).
        """
        return propensities
