"""Inverse probability of censoring weights (IPCW), and their augmented form.

With G(t) the probability of being still uncensored, a function f of the time is scored as

    seen * f(y) / G(y) + sum over periods k at risk of (lost in k - hazard of that) / G(k) * E[f(T) | T > k]

whose mean is right if either G or the model is (the augmented weighting of Robins and Rotnitzky, 1992).

With late entry, G(t) is the probability of having entered by t and being still uncensored, over that of entering at
all. The score starts from the model's E[f(T)], and has the terms above only for the periods that a row was in view.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.responses.entry import EntryModel
from ccn_tasks.designs.responses.follow_up import product_limit
from ccn_tasks.designs.responses.hazards import Spells, at_risk, baseline_hazard, hazard_ratios
from ccn_tasks.designs.responses.observation import Spread
from ccn_tasks.model.features.training_rows import encode_rows
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.scores import FLOOR
from ccn_tasks.outcome.support import just_past

PERIODS = 100
FOLDS = 4
BRIER_TIMES = 100
MOST_WEIGHT = 30.0


@dataclass(frozen=True)
class Censoring:
    """A proportional hazards model of censoring, with each row's IPCW weights. It implements `Observation`.

    The `times` cut the follow-up into periods, counted from zero. People are taken to be censored at the nearest of
    them, and to enter at the next. A row that reaches the horizon is not censored.
    """

    horizon: float
    times: np.ndarray
    baseline_hazard: np.ndarray  # (arms, periods): the cumulative hazard of censoring
    entering: np.ndarray  # (arms, periods), as `EntryModel.shares`
    arm: np.ndarray
    y: np.ndarray  # just past the horizon, for a row that got there
    entry: np.ndarray  # minus infinity, for a row that was followed from the start
    lost: np.ndarray  # whether a row was censored before the horizon
    first: np.ndarray  # the first period in which a row was in view
    periods: np.ndarray  # how many of the times a row lasted to
    ratio: np.ndarray  # each row's censoring hazard as a multiple of the baseline hazard
    entered: np.ndarray  # (rows, arms): each row's probability of having no event before entry

    @classmethod
    def of(cls, sample: Sample) -> "Censoring":
        """Fit the censoring model, and any entry model, to a sample of times up to its horizon."""
        assert sample.event is not None and sample.horizon is not None
        arm = sample.arm
        event = sample.event
        horizon = sample.horizon
        covariates = sample.covariates
        # A model's own encoder gives a cohort's categories as text.
        covariates = covariates.astype(dict.fromkeys(covariates.select_dtypes(["object", "str"]), "category"))
        entry = np.zeros(len(sample)) if sample.entry is None else sample.entry
        is_late = entry > entry.min()
        entry = np.where(is_late, entry, -np.inf)
        lost = ~event & (sample.y < horizon)
        times = np.union1d(_thinned(sample.y[lost], horizon), _thinned(entry[is_late & (entry < horizon)], horizon))
        if is_late.any():  # the chance of lasting until entry needs the hazard of the event in short periods
            times = np.union1d(times, _thinned(sample.y[event & (sample.y < horizon)], horizon))
        y = restricted_times(sample.y, event, horizon)
        first = np.searchsorted(times, entry) + is_late
        periods = np.where(lost, 1 + np.searchsorted((times[1:] + times[:-1]) / 2, y), np.searchsorted(times, y))

        columns = covariates, arm, y, sample.weight, sample.units
        order, _, _, rows = encode_rows(*columns, folds=FOLDS, seed=0, event=event, entry=first)
        leaving = Spells.of(np.minimum(first, len(times)), periods, lost)[order]
        ratio = hazard_ratios(rows, leaving)
        hazard = baseline_hazard(rows, leaving, ratio, 1 + len(times))
        model = EntryModel.at_once(rows.arms, 1 + len(times), len(rows))
        if is_late.any():
            model = EntryModel.fit(
                rows, Spells.of(first, periods + ~lost, ~lost & (y <= horizon))[order], 1 + len(times)
            )
        back = np.argsort(order)
        return cls(
            horizon,
            times,
            hazard,
            model.shares,
            arm,
            y,
            entry,
            lost,
            first,
            periods,
            ratio[back],
            model.chances.T[back],
        )

    def __getitem__(self, rows: np.ndarray | slice) -> "Censoring":
        own = ("arm", "y", "entry", "lost", "first", "periods", "ratio", "entered")
        return replace(self, **{name: getattr(self, name)[rows] for name in own})

    @cached_property
    def weights(self) -> np.ndarray:
        """Return the IPCW weights 1 / G as (periods, rows), capped. They are zero where a row was not observed."""
        kept = np.exp(-np.diff(self.baseline_hazard, prepend=0)[self.arm].T * self.ratio)
        in_view = self.entering[self.arm].T.copy()
        for at in range(1, len(in_view)):
            in_view[at] += kept[at] * in_view[at - 1]
        in_view /= self.entered[np.arange(len(self.y)), self.arm]
        period = np.arange(len(in_view))[:, None]
        return ((self.first <= period) & (period <= self.periods - self.lost)) / np.maximum(in_view, 1 / MOST_WEIGHT)

    @property
    def own(self) -> np.ndarray:
        """Return the IPCW weight of each row's observed outcome, which is zero for a censored row."""
        return self.weights[self.periods, np.arange(len(self.y))]

    @property
    def capped(self) -> int:
        """Return the number of rows whose weight had reached `MOST_WEIGHT` when they were last seen."""
        return int(np.isclose(self.weights[self.periods - self.lost, np.arange(len(self.y))], MOST_WEIGHT).sum())

    @cached_property
    def borrowed(self) -> np.ndarray:
        """Return the augmentation weight of E[f(T) | survival to the start of each period], as (periods, rows)."""
        return -np.diff(self.weights, axis=0, prepend=1) * (np.arange(len(self.weights))[:, None] <= self.periods)

    def drawn_times(self, uniform: np.ndarray) -> np.ndarray:
        """Return a censoring time for each uncensored row, imputed from a `uniform` draw. It may be the horizon."""
        hazard = self.baseline_hazard[self.arm]
        reached = hazard[np.arange(len(self.y)), self.periods] - np.log(uniform) / self.ratio
        return np.append(self.times, self.horizon)[(hazard[:, 1:] < reached[:, None]).sum(1)]

    def marginal_scores(self, of_outcome: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return augmented IPCW scores of `of_outcome`, imputing a censored row from its arm's longer survivors."""
        shape = self.baseline_hazard.shape
        total, count = (at_risk(self.arm, self.periods, weight * self.own * each, shape) for each in (of_outcome, 1))
        expected = total / np.maximum(count, 1e-300)
        return self.own * of_outcome + (self.borrowed * expected[self.arm].T).sum(0)

    def spread(self, outcome: Distribution) -> Spread:
        """Return times and masses that give each row's augmented IPCW score. `outcome` is under the row's own arm."""
        values, masses = outcome.nodes()
        masses = masses + 1e-12 * (values > self.horizon)  # however sure the model is that nobody lasts
        passed = np.searchsorted(self.times, values)
        row = np.broadcast_to(np.arange(len(self.y)), values.shape)
        later = at_risk(row.ravel(), passed.ravel(), masses.ravel(), (len(self.y), 1 + len(self.times))).T
        factors = (self.borrowed / later).cumsum(0)
        return Spread(np.vstack([self.y, values]), np.vstack([self.own, masses * factors[passed, row]]))

    def ranks_below(self, outcome: Distribution, levels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return IPCW scores of whether the PIT is below each level, as (levels + 1, rows).

        The last scores are of the event by the horizon, less its predicted probability. The PIT is taken to be uniform
        across a point mass, and above F(t) for a row that lasted to t.
        """
        upto = outcome.cdf(np.minimum(self.y, self.horizon))
        is_past = self.y > self.horizon
        low = np.where(is_past, upto, outcome.cdf_below(self.y))
        high = np.where(is_past, 1.0, upto)
        before = np.vstack([np.zeros(len(self.y)), outcome.cdf(self.times[:, None])])

        def borrowed(level: np.ndarray) -> np.ndarray:
            return (self.borrowed * _share_below(level, before, 1.0)).sum(0)

        in_time = outcome.cdf(self.horizon)
        ranks = [self.own * _share_below(level, low, high) + borrowed(level) for level in levels]
        return np.stack([*ranks, self.own * ~is_past + borrowed(in_time) - in_time])

    @property
    def brier_times(self) -> np.ndarray:
        """Return the evenly spaced times over which the Brier score is integrated, as (times, 1)."""
        return (np.arange(BRIER_TIMES)[:, None] + 0.5) / BRIER_TIMES * self.horizon

    def crps(self, outcome: Distribution) -> np.ndarray:
        return self.brier_score(outcome.cdf(self.brier_times))

    def log_score(self, outcome: Distribution, eps: float) -> np.ndarray:
        return np.log(np.maximum(self.chance_seen(outcome.cdf, eps), FLOOR))

    def baseline_scores(self, train: Sample, eps: float) -> tuple[np.ndarray, np.ndarray]:
        chance = self.chance_seen(partial(kaplan_meier, train), eps)
        return self.brier_score(kaplan_meier(train, self.brier_times)), np.log(np.maximum(chance, 0.5 / len(train)))

    def brier_score(self, cdf: np.ndarray) -> np.ndarray:
        """Return each row's Brier score integrated up to the horizon, from a CDF evaluated at `brier_times`.

        It uses the plain IPCW weights of Graf et al. (1999), so that the model being scored cannot influence them.
        """
        passed = np.searchsorted(self.times, self.brier_times[:, 0])
        lasted = self.lost | (self.y > self.brier_times)
        return self.horizon * np.where(lasted, self.weights[passed] * cdf**2, self.own * (1 - cdf) ** 2).mean(0)

    def chance_seen(self, cdf: Callable[[np.ndarray], np.ndarray], eps: float) -> np.ndarray:
        """Return each row's likelihood given entry: the mass within `eps` of its event, or all after its censoring."""
        open_ended = self.lost | (self.y > self.horizon)
        start = np.where(open_ended, np.minimum(self.y, self.horizon), np.maximum(self.y - eps, self.entry))
        stop = np.where(open_ended, np.inf, np.minimum(self.y + eps, self.horizon))
        return (cdf(stop) - cdf(start)) / np.maximum(1 - cdf(np.minimum(self.entry, self.horizon)), 1e-12)


def restricted_times(y: np.ndarray, event: np.ndarray, horizon: float) -> np.ndarray:
    """Return the times, with each one that is known to exceed the horizon replaced by a value just past it."""
    return np.where((y > horizon) | ((y == horizon) & ~event), just_past(horizon), y)


def kaplan_meier(sample: Sample, times: np.ndarray) -> np.ndarray:
    """Return the weighted Kaplan-Meier estimate of the CDF (1 less the survival) at these times."""
    assert sample.event is not None
    steps, survival = product_limit(sample.y, sample.event, sample.weight, sample.entry)
    return np.where(np.isposinf(times), 1.0, 1 - np.append(1.0, survival)[np.searchsorted(steps, times, "right")])


def _share_below(level: np.ndarray, low: np.ndarray, high: np.ndarray | float) -> np.ndarray:
    return np.clip((level - low) / np.maximum(high - low, 1e-12), 0, 1)


def _thinned(times: np.ndarray, horizon: float) -> np.ndarray:
    """Return the distinct times, or at most `PERIODS` of them, spread evenly both by quantile and over time."""
    distinct = np.unique(times)
    if len(distinct) <= PERIODS:
        return distinct
    levels = np.linspace(0, 1, PERIODS // 2)
    evenly = distinct[np.minimum(np.searchsorted(distinct, levels * horizon), len(distinct) - 1)]
    return np.union1d(np.quantile(times, levels, method="nearest"), evenly)
