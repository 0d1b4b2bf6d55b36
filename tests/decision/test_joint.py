"""Criteria of several outcomes, against draws from the same copula."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from studies import SUPPORTS, made_up

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.goal import Goal
from ccn_tasks.errors import InputError
from ccn_tasks.model.copula import fit_copula
from ccn_tasks.outcome.copula import pair_cdf
from ccn_tasks.outcome.distributions import Distribution

KINDS = {"a": "real", "b": "mostly zero", "c": "binary", "d": "binary", "n": "count", "t": "tenths", "z": "mostly zero"}
KNOWN = Vocabulary(Arms((0, 1), 0), {"outcome": list(KINDS)})
SIGNS = np.array([1, 1, 1, -1, 1, 1, 1])
CORRELATION = 0.7 * np.outer(SIGNS, SIGNS) + 0.3 * np.eye(len(KINDS))
MARGINS = [made_up(SUPPORTS[kind], rows=3, seed=at) for at, kind in enumerate(KINDS.values())]
LAW = replace(MARGINS[0].members, further=tuple(each.members for each in MARGINS[1:]), correlation=CORRELATION)
JOINT = Distribution(LAW, MARGINS[0].share)
COLUMNS = Columns(pd.DataFrame({"v": [0.0, 1.0, 2.5]}))


@cache
def drawn():
    scores = np.random.default_rng(0).multivariate_normal(np.zeros(len(KINDS)), CORRELATION, 200_000).T
    ranks = scores.argsort(1).argsort(1)
    ordered = [np.sort(each.sample(scores.shape[1], seed=1), 0) for each in MARGINS]
    return {name: each[rank] for name, each, rank in zip(KINDS, ordered, ranks, strict=True)} | {"v": COLUMNS["v"]}


def value(text):
    return Goal.of(KNOWN, text).expectations([JOINT, JOINT], COLUMNS)[0]


@pytest.mark.parametrize(
    "test",
    [
        "(c == 1) * (d == 0)",
        "(a > v) * (b == 0)",
        "(n >= 2) * (t == 2.1)",
        "a > b + v",
        "b == z",
        "b > z",
        "a - 3 * c > v",
        "(log(b + 1) > 1) * (n < v + 1)",
        "(a > 3) * (c == 1) * (n > 1)",
    ],
)
def test_the_chance_of_a_joint_event(test):
    assert value(f"prob({test})") == pytest.approx(eval(test, {"log": np.log}, drawn()).mean(0), abs=0.01)


@pytest.mark.parametrize("payoff", ["a - b", "a * (1 - c)", "b - z + v", "a - 4 * c", "a - b + n", "2 * b"])
def test_the_statistics_of_a_payoff(payoff):
    draws = np.sort(eval(payoff, {}, drawn()), 0)
    tenth = len(draws) // 10
    truth = {"mean({})": draws.mean(0), "std({})": draws.std(0), "cvar({}, 0.1)": draws[:tenth].mean(0)}
    for statistic, expected in (truth | {"quantile({}, 0.1)": draws[tenth]}).items():
        assert (np.abs(value(statistic.format(payoff)) - expected) < 0.06 * draws.std(0)).all(), statistic


def test_a_sum_needs_only_the_margins():
    apart = Distribution(replace(LAW, correlation=None), JOINT.share)
    found = Goal.of(KNOWN, "where(v > 0, y, max(b, 2)) - 200 * c").expectations([apart, apart], COLUMNS)[0]
    assert found == pytest.approx(np.where(COLUMNS["v"] > 0, value("a"), value("max(b, 2)")) - 200 * MARGINS[2].mean())


def test_a_joint_payoff_that_may_be_undefined_is_refused():
    with pytest.raises(InputError, match="undefined at outcomes that may occur"):
        value("log(a - b)")


@pytest.mark.parametrize("correlation", [-0.9, 0.0, 0.3, 0.7, 0.99])
def test_the_copulas_cdf(correlation):
    levels = np.random.default_rng(0).beta(0.5, 0.5, (2, 50))
    exact = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]]).cdf(special.ndtri(levels).T)
    assert pair_cdf(NUMPY, *levels, correlation) == pytest.approx(exact, abs=1e-4)


def test_each_arms_correlation_is_found_from_spans():
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=6000)
    truth = np.array([0.7, -0.4])
    first, other = rng.normal(size=(2, len(arm)))
    second = truth[arm] * first + np.sqrt(1 - truth[arm] ** 2) * other
    binary = [np.where(special.ndtr(each) < 0.8, [[0.0], [0.8]], [[0.8], [1.0]]) for each in (first, second)]
    for spans in (binary, [special.ndtr([first, first]), binary[1]], special.ndtr([[first] * 2, [second] * 2])):
        assert fit_copula(np.array(spans), arm, np.ones(len(arm)))[:, 0, 1] == pytest.approx(truth, abs=0.07)


def test_a_time_is_known_only_up_to_its_horizon_among_other_outcomes():
    timed = Goal.of(KNOWN, ["0: a - 9 * c + b * d", "1: prob(a > 5 and c == 0) + cvar(min(a, 6) - b, 0.1)"])
    assert timed.within(6.0).utilities == timed.utilities
    for text in ("prob(a > 7 and c == 0)", "a * c", "cvar(a - b, 0.1)"):
        with pytest.raises(InputError, match="beyond the follow-up"):
            Goal.of(KNOWN, text).within(6.0)
