from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from studies import SUPPORTS, made_up

from ccn_tasks import InputError
from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.outcome.distributions import Distribution

ARMS = Arms((0, 1), 0)
V = np.array([-1.0, 0.3, 1.0, 2.0, 2.5])
COLUMNS = Columns(pd.DataFrame({"v": V, "share": [0.05, 0.1, 0.5, 0.9, 0.3]}))
PAYOFFS = {
    "y - 4": lambda y: y - 4,
    "v * y - 0.5 * y": lambda y: (V - 0.5) * y,
    "-exp(-y / 3)": lambda y: -np.exp(-y / 3),
    "min(y, v)": lambda y: np.minimum(y, V),
    "-abs(y - v)": lambda y: -np.abs(y - V),
    "-(min(y, 9) - v) ** 2": lambda y: -((np.minimum(y, 9) - V) ** 2),
    "y < 1": lambda y: 1.0 * (y < 1),
}
every_support = pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)


def value(text, outcome):
    return Goal.of(ARMS, text).expectations([outcome, outcome], COLUMNS)[0]


def on_a_grid(outcome):
    """Values and masses, from the CDF alone."""
    support = outcome.support
    if not support.body:
        edges = points = np.array(support.atoms)
    elif support.step:
        edges = points = support.on_lattice(np.arange(-100, 3000))
    else:
        edges = np.union1d(support.outcome(NUMPY, np.linspace(-9, 10, 20_000)), support.atoms)
        points = np.where(np.isin(edges, support.atoms), edges, (edges + np.r_[edges[0], edges[:-1]]) / 2)
    return points[:, None], np.diff(outcome.cdf(edges[:, None]), axis=0, prepend=0)


@every_support
def test_each_statistic_of_each_payoff_matches_a_fine_grid(support):
    outcome = made_up(support)
    y, masses = on_a_grid(outcome)
    level = COLUMNS["share"]
    for text, payoff in PAYOFFS.items():
        order = np.argsort(payoff(y) + 0 * masses, 0)
        values, mass = (np.take_along_axis(part, order, 0) for part in (payoff(y) + 0 * masses, masses))
        below = mass.cumsum(0)
        mean = (mass * values).sum(0)
        std = np.sqrt((mass * (values - mean) ** 2).sum(0))
        cut = values[(below < level).sum(0), range(5)]
        tail = (np.diff(np.minimum(below, level), axis=0, prepend=0) * values).sum(0) / level
        np.testing.assert_allclose(value(f"std({text})", outcome), std, 2e-3, 3e-4, err_msg=text)
        np.testing.assert_allclose(value(f"quantile({text}, share)", outcome), cut, 2e-3, 3e-3, err_msg=text)
        np.testing.assert_allclose(value(f"cvar({text}, share)", outcome), tail, 1e-3, 2e-3, err_msg=text)
    np.testing.assert_allclose(value("cvar(y, 1)", outcome), outcome.mean(), 1e-6)
    np.testing.assert_allclose(value("prob(y <= v)", outcome), outcome.cdf(V), atol=1e-9)


def test_a_normal_has_its_closed_forms():
    outcome = made_up(SUPPORTS["real"], members=1, components=1)
    mean = outcome.mean()
    std = 2 * outcome.law.scale[0, 0]
    z = stats.norm.ppf(0.1)
    np.testing.assert_allclose(value("mean(y) - 0.5 * std(y)", outcome), mean - 0.5 * std, atol=1e-8)
    np.testing.assert_allclose(value("quantile(-y, 0.1)", outcome), -mean + z * std, atol=1e-8)
    np.testing.assert_allclose(value("cvar(y - 4, 0.1)", outcome), mean - 4 - std * stats.norm.pdf(z) / 0.1, atol=1e-8)


@given(st.integers(0, 1000), st.floats(1e-4, 1 - 1e-4))
def test_quantiles_are_found_between_far_and_narrow_modes(seed, level):
    outcome = made_up(SUPPORTS["real"], 50, seed)
    rng = np.random.default_rng(seed)
    law = outcome.members
    wild = replace(law, location=law.location * 20, scale=10 ** rng.uniform(-3, 1, law.scale.shape))
    outcome = Distribution(wild, outcome.share)
    np.testing.assert_allclose(outcome.cdf(outcome.quantile(level)), level, atol=1e-9)


@pytest.mark.parametrize("support", ["real", "mostly zero"])
@pytest.mark.parametrize(
    "text", ["cvar(y - v, 0.3)", "mean(y) - 0.5 * std(y)", "quantile(y, 0.7)", "mean(y) * prob(y > 2) + cvar(-y, 0.2)"]
)
def test_the_observed_utility_corrects_a_wrong_model_to_first_order(text, support):
    model = made_up(SUPPORTS[support])
    goal = Goal.of(ARMS, text)
    truth = Distribution(replace(model.members, location=model.members.location + 0.015), model.share)
    y, mass = on_a_grid(truth)
    corrected = (goal.utilities[0].observed(model.law, y, COLUMNS) * mass).sum(0)
    error = np.abs(value(text, model) - value(text, truth)).sum()
    assert np.abs(corrected - value(text, truth)).sum() < 0.12 * error


def test_observed_utilities_and_costs_are_those_of_the_arm_that_was_had():
    outcomes = [made_up(SUPPORTS["real"])] * 2
    arm = np.array([0, 1, 1, 0, 1])
    y = np.arange(5.0)
    found = Goal.of(ARMS, {1: "mean(y) - v"}, "0.1 * y").observed(outcomes, arm, y, COLUMNS)
    np.testing.assert_allclose(found, [y - arm * V, 0.1 * y * arm], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y - std(y)", "inside and outside"),
        ("std(y - mean(y))", "inside another"),
        ("cvar(y, 5)", "level 5"),
        ("quantile(y, y)", "in the level"),
        ("cvar(y, v)", "row 0.*between 0 and 1"),
        ("cvar(log(y), 0.1)", "must be finite"),
    ],
)
def test_a_statistic_that_has_no_meaning_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        value(text, made_up(SUPPORTS["real"]))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.mean() - y.std(),
        lambda y: y - y.mean(),
        lambda y: y > np.quantile(y, 0.3),
        lambda y: np.sort(y, 1),
        lambda y: max(y, 0),
        lambda y, row: y - row["v"].mean(),
    ],
)
def test_a_function_that_is_not_elementwise_is_refused(function):
    with pytest.raises(InputError, match="must be elementwise"):
        value(function, made_up(SUPPORTS["real"]))
