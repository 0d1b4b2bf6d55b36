"""A time to an event that is right-censored: for some rows it is known only to exceed the time that was recorded."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import leaks
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.responses import event_flags, follow_up, spells
from ccn_tasks.designs.responses.censoring import Censoring
from ccn_tasks.designs.responses.observation import Observation
from ccn_tasks.designs.responses.observed import Response, Seen, Target
from ccn_tasks.designs.responses.time_support import time_support
from ccn_tasks.errors import InputError
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.link import Link
from ccn_tasks.model.supports import check_kind
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.outcome.restricting import restricted, restricted_support
from ccn_tasks.outcome.support import just_past
from ccn_tasks.settings import Settings

GRID_LEVELS = np.linspace(0, 1, 41)
SPREAD_VALUES = 100  # about how many values a censored row's mass is spread over


class Censored(Response):
    """A right-censored time to an event. Results cover times up to a horizon, to which each arm was well followed."""

    estimands: tuple[str, ...] = ("survival",)
    is_exact = False

    def read(self, table: pd.DataFrame, roles: Roles, spelling: Spelling) -> Seen:
        time = table[roles.outcomes[0]]
        if len(roles.outcomes) > 1 and roles.outcomes[0] not in roles.allow:
            event_flags.check_time_is_first(values.numbers(time, spelling), roles.outcomes)
        return Seen(*follow_up.read_times(time, table[roles.event], spelling))

    def check_rows(self, sample: Sample, table: pd.DataFrame, spelling: Spelling) -> list[str]:
        timed = sample.has([0])
        table = table[timed]
        spells.check(table, sample.roles, spelling, sample.arm[timed], sample.y[timed], events(sample)[timed])
        if not sample.roles.entry:
            spells.check_entry(table, sample.roles, spelling, sample.y[timed])
        return []

    def settled(self, sample: Sample) -> Sample:
        timed = sample.has([0])
        event = events(sample)[timed]
        roles = sample.roles
        horizon = follow_up.choose_horizon(sample.y[timed], event, sample.arm[timed], roles.horizon, roles.outcomes[0])
        return _up_to(sample, horizon)

    def check_columns(self, sample: Sample, suspects: pd.DataFrame, others: pd.DataFrame) -> list[str]:
        leaks.check_event(suspects, events(sample), str(sample.roles.event))
        return follow_up.check_coding(sample.y, events(sample), sample.roles.event)

    def as_model_saw(self, sample: Sample, model: Predictor) -> Sample:
        return self.within_reach(sample, model)

    def target(self, rows: Rows, settings: Settings, sample: Sample) -> Target:
        if settings.outcome_type == "real" or settings.architecture == "paper":
            raise InputError('A time to an event cannot have outcome_type="real" or architecture="paper".')
        check_kind(rows.y, settings.outcome_type, sample.roles.outcomes[0])
        support, y = time_support(rows, self._representative)
        link = Link.of_times(support, y)
        return Target(y, link.target(y), link, support, support, restricted_support(support, horizon(sample)))

    def g_weights(self, rows: Rows, e: np.ndarray) -> np.ndarray:
        """Return the rows' training weights times overlap weights (Li and Li, 2019), which balance the covariates.

        The distribution network g learns the effect on a time directly, so it would otherwise credit the arm with any
        covariate effect that it misses.
        """
        inverse = rows.shares[:, None] / e
        weight = rows.weight * rows.factual(inverse) / inverse.mean(0)
        return weight / weight.mean()

    def pit_spans(self, outcome: Distribution, sample: Sample) -> np.ndarray:
        """Return the lower and upper bounds of each row's PIT, as (2, rows). The upper is 1 for a censored time.

        A time past the horizon counts as censored at the horizon.
        """
        seen = np.minimum(sample.y, horizon(sample))
        is_later = (sample.y > seen) | ~events(sample)
        upto = outcome.cdf(seen)
        return np.stack([np.where(is_later, upto, outcome.cdf_below(seen)), np.where(is_later, 1.0, upto)])

    def observation(self, sample: Sample) -> Observation:
        return Censoring.of(sample)

    def within_reach(self, sample: Sample, *models: Predictor) -> Sample:
        reached = [model.support.end for model in models]
        timed = sample.where(sample.has([0]))
        return _up_to(sample, min(follow_up.reach(timed.y, events(timed), timed.arm), *reached))

    def judged(self, outcomes: list[Distribution], sample: Sample) -> Iterator[tuple[slice, list[Distribution]]]:
        outcomes = [Distribution(restricted(each.members, sample.horizon), each.share) for each in outcomes]
        for rows in outcomes[0].blocks(SPREAD_VALUES):
            yield rows, [outcome[rows] for outcome in outcomes]

    def known_outcomes(self, sample: Sample) -> np.ndarray:
        """Return the event times seen up to the horizon, followed by one time just past the horizon."""
        return np.append(sample.y[events(sample) & (sample.y <= horizon(sample))], just_past(horizon(sample)))

    def cdf_grid(self, sample: Sample) -> np.ndarray:
        quantiles = np.quantile(self.known_outcomes(sample), GRID_LEVELS, method="inverted_cdf")
        return np.unique([*quantiles, *round_times(sample), horizon(sample)])

    def pseudo_outcomes(self, sample: Sample, weight: np.ndarray) -> np.ndarray:
        entry = np.zeros(len(sample)) if sample.entry is None else sample.entry
        pseudo = np.zeros(len(sample))
        for own in sample.given:
            columns = sample.y[own], events(sample)[own], weight[own], entry[own]
            pseudo[own] = follow_up.restricted_mean_scores(*columns, horizon(sample))
        return pseudo

    def _representative(self, rows: Rows) -> Rows:
        """Return the rows reweighted to undo any selection other than censoring. This class needs no reweighting."""
        return rows


def _up_to(sample: Sample, horizon: float) -> Sample:
    event = events(sample)[sample.has([0])]
    facts = {"horizon": horizon, "events": int(event.sum()), "censored": int((~event).sum())}
    return replace(sample, horizon=horizon).noting(follow_up=sample.notes.get("follow_up", {}) | facts)


def events(sample: Sample) -> np.ndarray:
    """Return whether each row's event was observed, and not censored."""
    assert sample.event is not None
    return sample.event


def horizon(sample: Sample) -> float:
    """Return the sample's horizon: the time up to which the results hold."""
    assert sample.horizon is not None
    return sample.horizon


def round_times(sample: Sample) -> np.ndarray:
    """Return a few evenly spaced round-number times within the follow-up, at which to report survival."""
    start = 0.0 if sample.entry is None else sample.entry.min()
    end = horizon(sample)
    unit = 10 ** np.floor(np.log10((end - start) / 3))
    step = next(size * unit for size in (5, 2, 1) if end - start >= 3 * size * unit * (1 - 1e-12))
    multiples = np.arange(1 + int(start / step), 1 + int(end / step + 1e-9))
    return np.minimum(step * multiples, end).round(12)
