"""The Gaussian copula that joins a person's outcomes within an arm, written once for NumPy and ONNX."""

import math
from functools import reduce

import numpy as np

from ccn_tasks.arrays import A, InferenceOps

DRAWS = 1024
FARTHEST = 1e-12  # no probability is taken to be nearer to 0 or 1
# A rational approximation of the normal quantile, good to 2e-8, highest power first (Odeh and Evans, 1974, AS 70).
_NUMERATOR = (-0.453642210148e-4, -0.0204231210245, -0.342242088547, -1.0, -0.322232431088)
_DENOMINATOR = (0.38560700634e-2, 0.10353775285, 0.531103462366, 0.588581570495, 0.099348462606)


def normal_score(xp: InferenceOps[A], level: A) -> A:
    """Return the standard normal quantile of each level, by an approximation, since ONNX has no such operator.

    >>> from ccn_tasks.arrays import NUMPY
    >>> normal_score(NUMPY, np.array([0.025, 0.9])).round(5)
    array([-1.95996,  1.28155])
    """
    t = xp.sqrt(-2.0 * xp.log(xp.maximum(xp.minimum(level, 1.0 - level), FARTHEST)))
    above, below = (reduce(lambda total, c: total * t + c, rest, 0.0 * t) for rest in (_NUMERATOR, _DENOMINATOR))
    return (t + above / below) * (1.0 - 2.0 * xp.double(level < 0.5))


def pair_cdf(xp: InferenceOps[A], u: A, v: A, correlation: float) -> A:
    """Return Pr(U <= u and V <= v) under a Gaussian copula with this correlation. The arguments broadcast.

    Sheppard's formula gives what the dependence adds to u * v, as an integral over an angle up to asin(correlation).
    """
    h, k = (xp.single(normal_score(xp, level)) for level in (u, v))
    product = h * k
    points, weights = np.polynomial.legendre.leggauss(2 + int(1.5 / math.sqrt(1 - correlation**2)))
    top = math.asin(correlation)
    squares = 0.5 * (h * h + k * k)
    added = 0.0 * product
    for angle, weight in zip((top * (points + 1) / 2).tolist(), weights.tolist(), strict=True):
        exponent = (product * math.sin(angle) - squares) * (1 / math.cos(angle) ** 2)
        # A lower exponent would give subnormal numbers, which processors handle very slowly.
        added = added + xp.exp(xp.clip(exponent, -40.0, 0.0)) * (weight * top / (4 * math.pi))
    return u * v + xp.double(added)


def draws(correlation: np.ndarray) -> np.ndarray:
    """Return fixed quasi-random draws of the copula, as (outcomes, `DRAWS`). Each margin is an even grid on (0, 1)."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    points = qmc.Sobol(len(correlation), scramble=False).random(DRAWS).T + 0.5 / DRAWS
    scores = np.linalg.cholesky(correlation) @ ndtri(points)
    return (scores.argsort(1, kind="stable").argsort(1) + 0.5) / DRAWS
