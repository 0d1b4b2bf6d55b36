"""An outcome whose value was seen. Other responses override what differs from this.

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
    """Each row's first outcome, as the fields of `Sample` hold it. y is NaN where it is missing."""

    y: np.ndarray
    event: np.ndarray | None = None
    entry: np.ndarray | None = None
    cause: np.ndarray | None = None
    ended: np.ndarray | None = None


class Target(NamedTuple):
    """What a fit learns from, and the values that its outcome can take."""

    y: np.ndarray  # in the outcome's own units, with a guess at any that was not seen
    regressed: np.ndarray  # by the learners
    link: Link
    training_support: Support  # of g while it trains
    network_support: Support  # of g when it predicts
    support: Support  # of the model's answers


class Response:
    """What the reading, the fit and the evaluation need to know of how the first outcome was seen."""

    estimands: tuple[str, ...] = ()  # that an evaluation adds
    is_exact = True  # whether each row's own value is known

    # Reading

    def read(self, table: pd.DataFrame, roles: Roles, spelling: Spelling) -> Seen:
        """From the columns that the roles name."""
        return Seen(values.numbers(table[roles.outcomes[0]], spelling))

    def check_rows(self, sample: Sample, table: pd.DataFrame, spelling: Spelling) -> list[str]:
        """Refuse rows that are not what they seem, and return any warnings. Both hold every row that has an arm."""
        return []

    def covered(self, sample: Sample) -> Sample:
        """The rows of the people whom the study can speak for. Some may lack an outcome."""
        return sample

    def settled(self, sample: Sample) -> Sample:
        """The sample, with what can be known only once all its rows are, such as how far the follow-up reaches."""
        return sample

    def check_columns(self, sample: Sample, suspects: pd.DataFrame, others: pd.DataFrame) -> list[str]:
        """Refuse columns that show the outcome to have been misread, and return any warnings.

        The sample has one outcome. `suspects` are covariates that could leak it. `others` could be an event's flag.
        """
        return event_flags.check(others, sample.y, sample.roles.outcomes[0], sample.roles.ignore)

    def as_model_saw(self, sample: Sample, model: Predictor) -> Sample:
        """New rows, cut to the people and the span of time that the model speaks of."""
        return sample

    # The fit

    def target(self, rows: Rows, settings: Settings, sample: Sample) -> Target:
        """From the sample's encoded rows."""
        check_kind(rows.y, settings.outcome_type, sample.roles.outcomes[0])
        is_rating = sample.roles.outcomes[0] in sample.notes.get("scores", ())
        training_support, support = choose_support(rows, settings.outcome_type, is_rating=is_rating)
        link = Link.of(training_support, rows.y)
        return Target(rows.y, link.target(rows.y), link, training_support, support, support)

    def g_weights(self, rows: Rows, e: np.ndarray) -> np.ndarray:
        """The rows' weights in the g-loss, given their propensities as (arms, rows)."""
        return rows.weight

    def pit_spans(self, outcome: Distribution, sample: Sample) -> np.ndarray:
        """The two ends of the span in which each row's probability integral transform lies, as (2, rows)."""
        return np.stack([outcome.cdf_below(sample.y), outcome.cdf(sample.y)])

    # The evaluation

    def observation(self, sample: Sample) -> Observation:
        """What was seen of each row, with any weights that its scores need."""
        return Exact(sample.y)

    def within_reach(self, sample: Sample, *models: Predictor) -> Sample:
        """The rows, to be judged only as far as both their own follow-up and these models reach."""
        return sample

    def judged(self, outcomes: list[Distribution], sample: Sample) -> Iterator[tuple[slice, list[Distribution]]]:
        """Each arm's distribution as it is to be judged, in parts that are small enough to score at once."""
        yield slice(None), outcomes

    def known_outcomes(self, sample: Sample) -> np.ndarray:
        """The values that were seen."""
        return sample.y

    def cdf_grid(self, sample: Sample) -> np.ndarray:
        """Where CDFs are kept. Levels of the distinct values reach the tail of an outcome that is mostly one value."""
        every = (sample.y, np.unique(sample.y))
        return np.unique([np.quantile(each, GRID_LEVELS, method="inverted_cdf") for each in every])

    def pseudo_outcomes(self, sample: Sample, weight: np.ndarray) -> np.ndarray:
        """A number for each row whose weighted mean, in each arm, is the textbook estimate of that arm's mean."""
        return sample.y

    def at_start(self, propensities: np.ndarray, entered: np.ndarray) -> np.ndarray:
        """From the propensities of those who are in the table, those of everyone who was there at the start.

        `entered` is each row's chance of lasting until its follow-up began. Both are (arms, rows).
        """
        return propensities
