"""A stream of studies whose treatment changes the shape of the outcome's distribution, more for some than for others.

The covariates, the prognosis and the noise's shape come from a real table, as in `stream`. Each person's true
distribution is known.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri
from scipy.stats import nbinom, qmc, rankdata

from benchmarks import stream
from benchmarks.markdown import Row
from benchmarks.real_tables import Case
from benchmarks.rivals import LEVELS

REPORTED = range(5000, 5048)  # seeds under 1,000 were used in tuning
PEER = "lightgbm"
TRAINING_ROWS = (800, 2500, 8000)
TEST_ROWS = 600
DRAWS = 1024  # from each test row's true distribution
TAIL = 0.2  # of the CVaR
REGRET_FLOOR = 0.003  # added to both sides of a ratio


class People(NamedTuple):
    """All that their outcomes depend on. The last three may have a first axis of draws."""

    prognosis: np.ndarray
    modifier: np.ndarray  # a standardised function of the covariates, which says how much the treatment does
    noise: np.ndarray
    rank: np.ndarray  # of the noise, from 0 to 1
    luck: np.ndarray  # uniform, and independent of the rest


def _spread(arm: int, who: People) -> np.ndarray:
    return who.prognosis + 0.3 * arm + who.noise * np.exp(0.5 * arm * who.modifier)


def _skew(arm: int, who: People) -> np.ndarray:
    side = np.where(who.luck < expit(2.5 * who.modifier), 1, -1)
    return who.prognosis + (side * (-np.log(who.rank) - 1) if arm else who.noise)


def _responders(arm: int, who: People) -> np.ndarray:
    responds = who.luck < expit(1.2 * who.modifier - 1)
    return who.prognosis + who.noise + 4 * arm * responds


def _harm(arm: int, who: People) -> np.ndarray:
    is_harmed = who.luck < 0.3 * expit(1.5 * who.modifier - 0.5)
    return who.prognosis + who.noise + arm * (0.6 - 6 * is_harmed)


def _insurance(arm: int, who: People) -> np.ndarray:
    refund = expit(2 * who.modifier) * np.maximum(-who.noise, 0)
    return who.prognosis + who.noise + arm * (refund - 0.2)


def _multiplied(arm: int, who: People) -> np.ndarray:
    return np.exp(0.4 * (who.prognosis.clip(-3, 3) + who.noise) + 0.25 * arm * (1 + who.modifier))


def _zeros(arm: int, who: People) -> np.ndarray:
    prognosis = who.prognosis.clip(-3, 3)
    buys = who.luck < expit(0.7 * prognosis + 0.9 * arm * who.modifier)
    return buys * np.exp(0.3 * prognosis + 0.6 * who.noise - 0.3 * arm * who.modifier)


def _counts(arm: int, who: People) -> np.ndarray:
    mean = np.exp(1.5 + 0.4 * who.prognosis.clip(-3, 3) - 0.2 * arm)
    size = 4 * np.exp(-arm * (1 + who.modifier).clip(-2, 2.5))
    return nbinom.ppf(who.rank, size, size / (size + mean))


SHAPES: dict[str, Callable[[int, People], np.ndarray]] = {
    shape.__name__[1:]: shape
    for shape in (_spread, _skew, _responders, _harm, _insurance, _multiplied, _zeros, _counts)
}


@dataclass(frozen=True)
class ShapedCase(Case):
    draws: np.ndarray | None = None  # (arms, draws, test rows)


def kind_of(seed: int) -> str:
    return list(SHAPES)[seed % len(SHAPES)]


@cache
def study(seed: int) -> ShapedCase:
    """Half of the studies are confounded by the prognosis, and in half the noise's size follows the covariates."""
    rng = np.random.default_rng(seed)
    size = TRAINING_ROWS[seed % len(TRAINING_ROWS)]
    drawn = None
    while drawn is None or len(drawn[1]) < 0.6 * size + TEST_ROWS:
        drawn = stream.drawn_table(rng, binary=False)
    x, real = drawn
    guides = min(len(x) // 5, stream.MOST_GUIDE_ROWS)
    predicted = stream.predicted(x, real, guides)
    real_noise = stream.standard((real - predicted)[guides:])

    prognosis = rng.choice([0.5, 1.0, 2.0]) * stream.standard(predicted)
    modifier = stream.standard(stream.SURFACES[rng.choice(["linear", "smooth", "tree", "groups"])](x, rng))
    loudness = np.exp(rng.choice([0, 0.3]) * stream.standard(stream.SURFACES["tree"](x, rng)))
    lean = rng.choice([0, 1.2]) * ndtri(rankdata(prognosis) / (len(x) + 1))
    arm = 1 * (rng.random(len(x)) < 0.04 + 0.92 * expit(lean))

    def outcomes(rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        rank, luck = uniforms.clip(1e-4, 1 - 1e-4)
        people = People(prognosis[rows], modifier[rows], loudness[rows] * np.quantile(real_noise, rank), rank, luck)
        return np.stack([SHAPES[kind_of(seed)](each, people) for each in (0, 1)])

    tested = min(TEST_ROWS, (len(x) - guides) // 4)
    rows = np.arange(guides, len(x))[: tested + size]
    y = np.choose(arm[rows], outcomes(rows, rng.random((2, len(rows)))))
    test = np.arange(len(rows)) < tested
    case = ShapedCase(x.iloc[rows].reset_index(drop=True), arm[rows], y, test, np.full(len(rows), np.nan))
    return replace(case, draws=outcomes(rows[test], qmc.Sobol(2, seed=0).random(DRAWS).T[..., None]))


def errors(case: ShapedCase, quantiles: np.ndarray) -> dict[str, float]:
    """Of quantiles that are (arms, levels, test rows), in standard deviations of the true distributions.

    `distance` is the root of the CRPS in excess of the truth's own. `regret` is the CVaR that is lost by treating
    those whose gain in CVaR seems to pass a cost, which is the median of the true gains.
    """
    draws = case.draws
    assert draws is not None
    unit = draws.std(1).mean()
    true = np.quantile(draws, LEVELS, axis=1).swapaxes(0, 1)
    excess = _crps(quantiles, draws) - _crps(true, draws)
    found, gain = ((each[1] - each[0])[LEVELS < TAIL].mean(0) for each in (quantiles, true))
    cost = np.median(gain)
    is_wrong = (found > cost) != (gain > cost)
    return {"distance": np.sqrt(max(excess, 0) / unit), "regret": np.mean(is_wrong * np.abs(gain - cost)) / unit}


def _crps(quantiles: np.ndarray, draws: np.ndarray) -> float:
    misses = (draws - quantiles[:, at, None] for at in range(len(LEVELS)))
    return 2 * np.mean([np.mean(miss * (level - (miss < 0))) for level, miss in zip(LEVELS, misses, strict=True)])


def table(runs: pd.DataFrame, method: str) -> Iterator[Row]:
    """Geometric means of a method's errors over the peer's, by shape."""
    if not {method, PEER} <= set(runs.index.get_level_values("method")):
        return
    own, peers = (runs.loc[each, ["distance", "regret"]] + [0, REGRET_FLOOR] for each in (method, PEER))
    ratios = (own / peers).add_suffix(f" over {PEER}")
    kinds = ratios.index.map(kind_of)
    for kind, part in [("**all**", ratios), *((kind, ratios[kinds == kind]) for kind in SHAPES)]:
        yield {"shape": kind, "studies": len(part)} | np.exp(np.log(part).mean()).map("{:.2f}".format).to_dict()
    yield {"shape": "the worst study"} | ratios.max().map("{:.2f}".format).to_dict()
