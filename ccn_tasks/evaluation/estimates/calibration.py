"""Scores of predicted distributions against the outcomes that were seen."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ccn_tasks.evaluation.estimates.means import Averager
from ccn_tasks.evaluation.estimates.times.censoring import Censoring, kaplan_meier
from ccn_tasks.outcome.distributions import Distribution

if TYPE_CHECKING:  # scoring uses this module, and must not import what fits
    from ccn_tasks.data.study.sample import Sample

SLACK = 0.02
LEVELS = np.array([0.05, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9, 0.95])  # of the PIT
FLOOR = 1e-8  # on a probability inside a log, so that one outlier cannot decide a mean


def crps(outcome: Distribution, y: np.ndarray, censoring: Censoring | None = None) -> np.ndarray:
    """The continuous ranked probability score of each row: E|Y - y| - E|Y - Y'| / 2."""
    if censoring:
        return censoring.crps(outcome.cdf(censoring.brier_times))
    scores = np.empty(len(y))
    for rows in outcome.blocks(128):
        values, masses = (part.T for part in outcome[rows].nodes())
        order = np.argsort(values, 1)
        values = np.take_along_axis(values, order, 1) - y[rows, None]
        masses = np.take_along_axis(masses, order, 1)
        scores[rows] = 2 * (masses * values * ((values > 0) - masses.cumsum(1) + masses / 2)).sum(1)
    return scores


def pit(outcome: Distribution, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The probability integral transform, randomised across point masses so that it is uniform if all is well."""
    below = outcome.cdf_below(y)
    return below + rng.random(len(y)) * (outcome.cdf(y) - below)


def ranks_below(
    outcome: Distribution, y: np.ndarray, rng: np.random.Generator, censoring: Censoring | None = None
) -> np.ndarray:
    """Whether the PIT is below each of the `LEVELS`, as (levels, rows). Censored times add the surplus of events."""
    return censoring.ranks_below(outcome, LEVELS) if censoring else pit(outcome, y, rng) < LEVELS[:, None]


def between(below: np.ndarray, low: float, high: float) -> np.ndarray:
    """From `ranks_below`, whether the PIT lies between two of the levels."""
    start, stop = below[np.searchsorted(LEVELS, [low, high])].astype(np.float64)
    return stop - start if low else stop


def log_score(outcome: Distribution, y: np.ndarray, eps: float, censoring: Censoring | None = None) -> np.ndarray:
    """The paper's LL: log(F(y + eps) - F(y - eps)). That of a censored time is log(1 - F(y))."""
    chance = censoring.chance_seen(outcome.cdf, eps) if censoring else outcome.cdf(y + eps) - outcome.cdf(y - eps)
    return np.log(np.maximum(chance, FLOOR))


class Empirical:
    """The marginal forecast, which ignores covariates: the weighted outcomes of one arm's training rows."""

    def __init__(self, y: np.ndarray, weight: np.ndarray) -> None:
        order = np.argsort(y)
        self.centre = y.mean()
        self.y = y[order]
        mass = weight[order] / weight.sum()
        self.below = np.append(0, mass.cumsum())
        self.moment = np.append(0, (mass * (self.y - self.centre)).cumsum())
        self.half_spread = float((mass * (self.y - self.centre) * (2 * self.below[1:] - mass - 1)).sum())

    def crps(self, y: np.ndarray) -> np.ndarray:
        """The exact CRPS at each outcome."""
        at = np.searchsorted(self.y, y)
        return (y - self.centre) * (2 * self.below[at] - 1) + self.moment[-1] - 2 * self.moment[at] - self.half_spread

    def log_score(self, y: np.ndarray, eps: float) -> np.ndarray:
        """The log of the mass within `eps` of each outcome, which counts as at least half a row's."""
        low, high = (self.below[np.searchsorted(self.y, y + shift, "right")] for shift in (-eps, eps))
        return np.log(np.maximum(high - low, 0.5 / len(self.y)))


def marginal_scores(
    train: "Sample", test: "Sample", eps: float, censoring: Censoring | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The CRPS and log score of each test row under its arm's `Empirical` or Kaplan-Meier distribution."""
    scores = np.empty((2, len(test)))
    for arm in range(len(train.arms)):
        own = train[train.arm == arm]
        rows = test.arm == arm
        if censoring:
            followed = censoring[rows]
            scores[0, rows] = followed.crps(kaplan_meier(own, followed.brier_times))
            scores[1, rows] = np.log(np.maximum(followed.chance_seen(partial(kaplan_meier, own), eps), 0.5 / len(own)))
        else:
            plain = Empirical(own.y, own.weight)
            scores[:, rows] = plain.crps(test.y[rows]), plain.log_score(test.y[rows], eps)
    return scores[0], scores[1]


def coverage(below: np.ndarray, average: Averager) -> dict[str, Any]:
    """How often the central intervals hold the outcome, and whether that is as it should be.

    A share passes if it is within three standard errors of its level, plus `SLACK`. `failed` names those that do not.
    """
    events = {"coverage_50": (0.25, 0.75), "coverage_90": (0.05, 0.95), "below_median": (0.0, 0.5)}
    shares: dict[str, Any] = {}
    failed = []
    for name, (low, high) in events.items():
        level = high - low
        shares[name] = average.interval(between(below, low, high))
        error = np.fmax(shares[name]["se"], np.sqrt(level * (1 - level) * (average.weight**2).sum()))
        if not abs(shares[name]["estimate"] - level) <= 3 * error + SLACK:
            failed.append(name)
    if len(below) > len(LEVELS):  # where events are rare, those shares would hardly show twice as many
        shares["surplus_events"] = surplus = average.interval(below[-1].astype(np.float64))
        if abs(surplus["estimate"]) > 3 * surplus["se"] + SLACK:
            failed.append("surplus_events")
    tenths = [average.mean(between(below, 0, tenth / 10)) for tenth in range(1, 10)]
    return shares | {"calibrated": not failed, "failed": failed, "pit_histogram": np.diff([0, *tenths, 1])}


def by_arm(sample: "Sample", below: np.ndarray, scores: dict[str, np.ndarray]) -> dict[str, Any]:
    """Coverage and mean scores, over all rows and in each arm. `below` is from `ranks_below`."""
    average = Averager.of(sample.weight, sample.key)

    def summary(rows: np.ndarray) -> dict[str, Any]:
        means = {name: average[rows].interval(values[rows]) for name, values in scores.items()}
        return {"rows": int(rows.sum())} | coverage(below[:, rows], average[rows]) | means

    arms = {name: summary(sample.arm == at) for at, name in enumerate(sample.arms.names) if (sample.arm == at).any()}
    overall = summary(np.ones(len(sample), bool))
    return overall | {
        "calibrated": overall["calibrated"] and all(arm["calibrated"] for arm in arms.values()),
        "arms": arms,
    }
