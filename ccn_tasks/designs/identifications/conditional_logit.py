"""A conditional logit: each row's propensities, given its covariates and its stratum's count of rows in each arm.

In a logit with an intercept for each stratum, those counts hold all that the intercepts add (Chamberlain, 1980). So
under these propensities, the arm is independent of the stratum's own level.

Exact propensities need a sum over all permutations of a stratum's arms among its rows, which is done for small strata.
For the others, and to fit the slopes, the intercepts are fitted too, and the covariates' departures from their
stratum's mean are stretched by n / (n - 1), for a stratum of n rows. That undoes the bias of fitted intercepts: exactly
for pairs, and to first order in the slopes for any size and any number of arms.

A stratum's rows may have got their arms in groups, as the classes of a school do. They then hold less evidence about
the slopes than independent rows would, so the likelihood is divided by the design effect (Rao and Scott, 1981).
"""

from itertools import permutations

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

WIDTHS = (0.05, 0.4, 1.2, 4.0)  # the priors that are averaged over: the sd of the log odds that the features share
MOST_CELLS = 1_500_000  # caps the rows that the slopes are fitted to, counted in cells of the features and the arms
MOST_DEALT = 5  # the most rows that a stratum may have for its propensities to be computed exactly
BLOCK = 4096  # strata whose exact propensities are computed at one time
SWEEPS = 200
TOLERANCE = 1e-6


def conditional_chances(
    x: np.ndarray, logits: np.ndarray, arm: np.ndarray, weight: np.ndarray, stratum: np.ndarray
) -> np.ndarray:
    """Return conditional logit propensities as (arms, rows). They are zero for an arm that the row's stratum lacks.

    `x` is (rows, features). `logits` are a flexible model's log propensities, as (arms, rows), which serve as further
    features. Strata are numbered from zero in random order, and the slopes are fitted to the first of them.
    """
    arms = len(logits)
    features = np.column_stack([x, (logits - logits.mean(0)).T])
    enough = np.bincount(stratum).cumsum() * (features.shape[1] + 5 * arms) >= MOST_CELLS
    few = stratum <= (enough.argmax() if enough.any() else stratum.max())
    model = _Strata(arm[few], arms, weight[few], stratum[few])
    stretched = model.stretched(features[few])
    priors = [np.append(np.full(x.shape[1], width / np.sqrt(x.shape[1])), np.ones(arms)) for width in WIDTHS]
    effect = model.design_effect(stretched)
    slopes, evidence = zip(*(model.fit(stretched, prior, effect) for prior in priors), strict=True)
    every = _Strata(arm, arms, weight, stratum)
    scores = features @ np.tensordot(softmax(evidence), np.array(slopes), 1)
    chances = every.chances(every.stretched(scores))
    sizes = np.bincount(stratum)[stratum]
    by_stratum = np.argsort(stratum, kind="stable")
    for size in range(2, MOST_DEALT + 1):
        strata = by_stratum[sizes[by_stratum] == size].reshape(-1, size)
        for rows in np.split(strata, range(BLOCK, len(strata), BLOCK)):
            chances[rows] = dealt_chances(scores[rows], arm[rows])
    return chances.T


def dealt_chances(scores: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Return exact conditional logit propensities for strata of one size, by summing over permutations of the arms.

    `arm` is (strata, rows). The logits `scores` and the result are (strata, rows, arms).
    """
    deals = arm[:, list(permutations(range(arm.shape[1])))].transpose(0, 2, 1)  # (strata, rows, deals)
    likelihood = softmax(np.take_along_axis(scores, deals, 2).sum(1), 1)
    return np.stack([np.einsum("srd,sd->sr", deals == each, likelihood) for each in range(scores.shape[2])], 2)


def stratum_shares(arm: np.ndarray, arms: int, weight: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """Return each arm's weighted share of each row's stratum, as (arms, rows): the propensities with no covariates."""
    return _Strata(arm, arms, weight, stratum).shares[stratum].T


class _Strata:
    """A multinomial logit with an intercept for each stratum. Arrays have rows or strata first, and arms last."""

    def __init__(self, arm: np.ndarray, arms: int, weight: np.ndarray, stratum: np.ndarray) -> None:
        self.stratum = stratum
        self.given = np.eye(arms)[arm]
        self.totals = sparse.csr_array((weight, (stratum, np.arange(len(arm)))))
        self.sizes = self.totals.sum(1)[:, None]
        self.shares = self.totals @ self.given / self.sizes
        self.start = np.log(self.shares + 1e-300)
        rows = np.bincount(stratum)[stratum, None]
        self.stretch = rows / np.maximum(rows - 1, 1)
        # A stratum of n rows has n - 1 degrees of freedom.
        self.evidence = weight[:, None] / weight.mean() / self.stretch
        self.variance = (self.shares * (1 - self.shares))[stratum].mean(1, keepdims=True)
        self.by_stratum = (self.totals > 0).astype(float)

    def stretched(self, values: np.ndarray) -> np.ndarray:
        return self.stretch * (values - (self.totals @ values / self.sizes)[self.stratum])

    def chances(self, scores: np.ndarray) -> np.ndarray:
        """Return propensities from `scores`, with intercepts scaled iteratively to match each stratum's arm counts."""
        intercepts = self.start
        for _ in range(SWEEPS):
            chances = softmax(scores + intercepts[self.stratum], 1)
            expected = self.totals @ chances / self.sizes
            if np.abs(expected - self.shares).max() < TOLERANCE:
                break
            intercepts = intercepts + (self.shares > 0) * (self.start - np.log(expected + 1e-300))
        return chances * (self.shares > 0)[self.stratum]

    def design_effect(self, x: np.ndarray) -> float:
        """Return how many times more the slopes' scores vary between strata than they would for independent rows.

        A slope that all strata share is taken out first. The result is pooled over the features, and is at least 1.
        """
        information = self.by_stratum @ (self.evidence * self.variance * x**2)  # (strata, features)
        share = information / np.maximum(information.sum(0), 1e-300)
        misses = self.evidence * (self.given - self.shares[self.stratum])
        scores = np.stack([self.by_stratum @ (miss[:, None] * x) for miss in misses.T])
        seen = ((scores - share * scores.sum(1, keepdims=True)) ** 2).mean(0).sum()
        expected = (information * (1 - share)).sum()
        return max(float(seen / (expected + 1e-9)), 1.0)

    def fit(self, x: np.ndarray, prior_sd: np.ndarray, design_effect: float) -> tuple[np.ndarray, float]:
        """Return the posterior mode of the slopes as (features, arms), and the Laplace log marginal likelihood."""
        arms = self.given.shape[1]
        evidence = self.evidence / design_effect
        information = evidence * self.variance
        # Each weight is measured in about its standard error, which lets the search converge in few steps.
        slope_unit = ((information * x**2).sum(0) + prior_sd**-2)[:, None] ** -0.5
        intercept_unit = (self.by_stratum @ information).clip(0.01) ** -0.5

        def parts(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            slopes, intercepts = np.split(weights.reshape(-1, arms), [x.shape[1]])
            slopes = slopes * slope_unit
            return slopes, log_softmax(x @ slopes + (self.start + intercepts * intercept_unit)[self.stratum], 1)

        def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
            slopes, logs = parts(weights)
            pull = slopes / prior_sd[:, None] ** 2
            misses = evidence * (np.exp(logs) - self.given)
            gradient = np.vstack([(x.T @ misses + pull) * slope_unit, self.by_stratum @ misses * intercept_unit])
            return np.sum(pull * slopes) / 2 - np.sum(evidence * self.given * logs), gradient.ravel()

        start = np.zeros((x.shape[1] + len(self.shares)) * arms)
        found = minimize(cost, start, jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-8})
        slopes, logs = parts(found.x)
        curvature = evidence * (1 - np.exp(2 * logs).sum(1, keepdims=True)) / (arms - 1)
        scaled = x * prior_sd
        occam = np.linalg.slogdet(np.eye(x.shape[1]) + scaled.T @ (curvature * scaled))[1]
        return slopes, float(-found.fun - (arms - 1) / 2 * occam)
