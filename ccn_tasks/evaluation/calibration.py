"""Scores of predicted distributions against the outcomes that were seen."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ccn_tasks.evaluation.estimates import Averager
from ccn_tasks.outcome.distributions import Distribution

if TYPE_CHECKING:  # scoring uses this module, and must not import what fits
    from ccn_tasks.data.sample import Sample

SLACK = 0.02
FLOOR = 1e-8  # on a probability inside a log, so that one outlier cannot decide a mean


def crps(outcome: Distribution, y: np.ndarray) -> np.ndarray:
    """E|Y - y| - E|Y - Y'| / 2 for each row."""
    found = np.empty(len(y))
    for rows in outcome.blocks(128):
        values, masses = (part.T for part in outcome[rows].nodes())
        order = np.argsort(values, 1)
        values, masses = np.take_along_axis(values, order, 1) - y[rows, None], np.take_along_axis(masses, order, 1)
        found[rows] = 2 * (masses * values * ((values > 0) - masses.cumsum(1) + masses / 2)).sum(1)
    return found


def pit(outcome: Distribution, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The probability integral transform, randomised across point masses so that it is uniform if all is well."""
    below = outcome.cdf_below(y)
    return below + rng.random(len(y)) * (outcome.cdf(y) - below)


def log_score(outcome: Distribution, y: np.ndarray, eps: float) -> np.ndarray:
    """The paper's LL: log(F(y + eps) - F(y - eps))."""
    return np.log(np.maximum(outcome.cdf(y + eps) - outcome.cdf(y - eps), FLOOR))


class Empirical:
    """The baseline that ignores covariates: the weighted outcomes of one arm's training rows."""

    def __init__(self, y: np.ndarray, weight: np.ndarray) -> None:
        order = np.argsort(y)
        self.centre = y.mean()
        self.y, mass = y[order], weight[order] / weight.sum()
        self.below = np.append(0, mass.cumsum())
        self.moment = np.append(0, (mass * (self.y - self.centre)).cumsum())
        self.half_spread = float((mass * (self.y - self.centre) * (2 * self.below[1:] - mass - 1)).sum())

    def crps(self, y: np.ndarray) -> np.ndarray:
        at = np.searchsorted(self.y, y)
        return (y - self.centre) * (2 * self.below[at] - 1) + self.moment[-1] - 2 * self.moment[at] - self.half_spread

    def log_score(self, y: np.ndarray, eps: float) -> np.ndarray:
        low, high = (self.below[np.searchsorted(self.y, y + shift, "right")] for shift in (-eps, eps))
        return np.log(np.maximum(high - low, 0.5 / len(self.y)))


def baseline(train: "Sample", test: "Sample", eps: float) -> tuple[np.ndarray, np.ndarray]:
    """The CRPS and log score of each test row under its arm's plain empirical distribution."""
    scores = np.empty((2, len(test)))
    for arm in range(len(train.arms)):
        plain, rows = Empirical(train.y[train.arm == arm], train.weight[train.arm == arm]), test.arm == arm
        scores[:, rows] = plain.crps(test.y[rows]), plain.log_score(test.y[rows], eps)
    return scores[0], scores[1]


def coverage(transformed: np.ndarray, average: Averager) -> dict[str, Any]:
    """How often the central intervals hold the outcome, and whether that is as it should be.

    A share passes if it is within three standard errors of its level, plus `SLACK`.
    """
    events = {"coverage_50": 0.5, "coverage_90": 0.9, "below_median": 0.5}
    found: dict[str, Any] = {"calibrated": True}
    for name, level in events.items():
        hit = transformed < 0.5 if name == "below_median" else np.abs(transformed - 0.5) <= level / 2
        found[name] = average.interval(hit)
        error = np.fmax(found[name]["se"], np.sqrt(level * (1 - level) * (average.weight**2).sum()))
        found["calibrated"] &= bool(abs(found[name]["estimate"] - level) <= 3 * error + SLACK)
    return found | {"pit_histogram": np.histogram(transformed, 10, (0, 1), weights=average.weight)[0]}


def by_arm(sample: "Sample", transformed: np.ndarray, scores: dict[str, np.ndarray]) -> dict[str, Any]:
    """Coverage and mean scores, over all rows and in each arm."""
    average = Averager.of(sample.weight, sample.key)

    def summary(rows: np.ndarray) -> dict[str, Any]:
        means = {name: average[rows].interval(values[rows]) for name, values in scores.items()}
        return {"rows": int(rows.sum())} | coverage(transformed[rows], average[rows]) | means

    arms = {name: summary(sample.arm == at) for at, name in enumerate(sample.arms.names) if (sample.arm == at).any()}
    found = summary(np.ones(len(sample), bool))
    return found | {"calibrated": found["calibrated"] and all(arm["calibrated"] for arm in arms.values()), "arms": arms}
