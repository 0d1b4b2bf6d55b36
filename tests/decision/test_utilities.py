import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from studies import SUPPORTS, made_up

from ccn_tasks import InputError
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.engines.benefit import leads
from ccn_tasks.decision.engines.certainty import benefit_bounds, utility_variances
from ccn_tasks.decision.expressions.language import Expression
from ccn_tasks.decision.goal import Columns, Goal, by_arm

ARMS = Arms((0, 1), 0)
V = np.array([0.0, 0.3, 1.0, 2.0, 2.5])
COLUMNS = Columns(pd.DataFrame({"v": V, "my cost": 2 * V, "gap": [1, 1, np.nan, 1, 1]}))
# Each expression, its meaning, and the error allowed.
CASES = {
    "y - `my cost`": (lambda y, v: y - 2 * v, 1e-9),
    "y > v": (lambda y, v: y > v, 1e-9),
    "y >= v": (lambda y, v: y >= v, 1e-9),
    "y == v or not y < 3": (lambda y, v: (y == v) | (y >= 3), 1e-9),
    "3 * max(y - v, 0) - min(y, 2) / 2": (lambda y, v: 3 * np.maximum(y - v, 0) - np.minimum(y, 2) / 2, 1e-9),
    "where(0.25 < y <= 2, y, -v)": (lambda y, v: np.where((y > 0.25) & (y <= 2), y, -v), 1e-9),
    "abs(y - v) < 0.75": (lambda y, v: np.abs(y - v) < 0.75, 1e-9),
    "(y >= 2) - 3 * (y == 3) + (y < 0.25) / 2": (lambda y, v: (y >= 2) - 3 * (y == 3) + (y < 0.25) / 2, 1e-9),
    "-1e200 < y < 1e200 and y != 0": (lambda y, v: y != 0, 1e-9),
    "exp(y) > 2": (lambda y, v: y > np.log(2), 1e-9),
    "-exp(-y / 10) * (y > v)": (lambda y, v: -np.exp(-y / 10) * (y > v), 1e-6),
    "v - exp(-2 * abs(v) - y / 2) / 3": (lambda y, v: v - np.exp(-2 * v - y / 2) / 3, 1e-6),
    "log(max(y, 0) + 1)": (lambda y, v: np.log1p(np.maximum(y, 0)), 1e-6),
    "1 / (1 + exp(-y))": (lambda y, v: special.expit(y), 1e-4),
    "(y - v) ** 2 / 100": (lambda y, v: (y - v) ** 2 / 100, 1e-6),
    "1 - 2 * y ** 2 < -2 * v": (lambda y, v: y**2 > v + 0.5, 1e-9),
    "y * y > v + 0.5": (lambda y, v: y**2 > v + 0.5, 3e-3),
}


def expect(utility, outcome):
    return Goal.of(ARMS, utility).expectations([outcome, outcome], COLUMNS)[0]


def by_integration(function, outcome, v):
    """A reference that uses only the CDF: a sum over a lattice, or adaptive quadrature of the quantile function."""
    support = outcome.support
    if support.step or not support.body:
        points = support.on_lattice(np.arange(-100, 3000)) if support.step else np.array(support.atoms)
        return np.diff(outcome.cdf(points), prepend=0) @ function(points, v)
    law = outcome.law
    total = sum(
        m * function(np.array(a), v)
        for a, m in zip(support.atoms, outcome.law.mass[0, :, 0] if support.atoms else [], strict=True)
    )
    low, high = (default if z is None else z for z, default in zip(support.limits, (-15, 15), strict=True))
    weight = law.weight[0, :, 0]
    location = law.location[0, :, 0]
    scale = law.scale[0, :, 0]
    weight = weight / (stats.norm.cdf(high, location, scale) - stats.norm.cdf(low, location, scale))
    kinks = np.array([v, 0.25, 2, 3, v - 0.75, v + 0.75, np.log(2), np.sqrt(v + 0.5), -np.sqrt(v + 0.5)])

    def integrand(z):
        y = support.centre + support.scale * z
        density = weight @ (np.exp(-0.5 * ((z - location) / scale) ** 2) / scale) / np.sqrt(2 * np.pi)
        return density * function(np.exp(y) if support.log else np.float64(y), v)

    return (
        total
        + integrate.quad(
            integrand, low, high, points=np.clip(support.latent(np, kinks), low, high), limit=300, epsabs=1e-11
        )[0]
    )


@pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)
@pytest.mark.parametrize("text", CASES)
def test_expected_utilities_are_within_their_stated_error(text, support):
    (function, error) = CASES[text]
    outcome = made_up(support)
    error = max(error, 3e-4) if support.step and error > 1e-9 else error
    expected = [by_integration(function, outcome[row], v) for row, v in enumerate(V)]
    np.testing.assert_allclose(expect(text, outcome), expected, atol=10 * error if error == 1e-9 else error, rtol=0)


@pytest.mark.parametrize(
    ("support", "text", "function"),
    [
        ("bounded", "exp(-40 * y)", lambda y, v: np.exp(-40 * y)),
        ("bounded", "exp(40 * y - 40)", lambda y, v: np.exp(40 * y - 40)),
        ("real", "exp(-1.5 * y)", lambda y, v: np.exp(-1.5 * y)),
        ("skewed", "log(3 * y) ** 2 + v * sqrt(y) - 1 / y", lambda y, v: np.log(3 * y) ** 2 + v * np.sqrt(y) - 1 / y),
        ("mostly zero", "y ** 0.3 / 0.3", lambda y, v: y**0.3 / 0.3),
    ],
)
def test_exponential_and_power_utilities_hold_however_averse_to_risk(support, text, function):
    outcome = made_up(SUPPORTS[support])
    expected = [by_integration(function, outcome[row], v) for row, v in enumerate(V)]
    np.testing.assert_allclose(expect(text, outcome), expected, rtol=1e-6)


@pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)
@pytest.mark.parametrize(
    "texts",
    [
        ("y", "y"),
        ("-y", "v - 1.13 * y"),
        ("y > 1", "(y > 2) + 0.5"),
        ("y > 1", "y / 3"),
        ("log(max(y, 0) + 1)", "log(1 + max(0, y))"),
        ("-exp(-y / 10)", "0.02 - exp(-y / (9 + v))"),
        ("(v - 1) * y", "1 - min(y + y, v)"),
        ("-sqrt(max(y, 0))", "max(y, 0.5) ** -0.5 - 2"),
    ],
)
def test_bounds_from_a_grid_are_those_from_nodes(texts, support):
    goal = Goal.of(ARMS, dict(enumerate(texts)))
    outcomes = [made_up(support, seed=seed) for seed in (0, 1)]
    with np.errstate(all="ignore"):
        found = leads([outcome.law for outcome in outcomes], [each.payoff for each in goal.utilities], COLUMNS)
    for first, second in ((0, 1), (1, 0)):
        expected = benefit_bounds(goal, outcomes, COLUMNS, np.full(5, first), np.full(5, second))
        np.testing.assert_allclose(found.reshape(2, 2, 2, 5)[first, second], expected, atol=0.025)  # each has its error


def test_functions_work_with_or_without_columns():
    outcome = made_up(SUPPORTS["mostly zero"])
    np.testing.assert_allclose(expect(np.sqrt, outcome), expect("sqrt(y)", outcome), atol=1e-6)
    np.testing.assert_allclose(expect(lambda y, row: y > row["v"], outcome), expect("y > v", outcome), atol=3e-3)


def test_a_utility_that_is_not_finite_names_itself_and_the_row():
    with pytest.raises(InputError, match=r'"log\(y\)" must be finite.* row 0'):
        expect("log(y)", made_up(SUPPORTS["mostly zero"]))
    with pytest.raises(InputError, match='row 2 it is not: column "gap" is empty'):
        expect("y > gap", made_up(SUPPORTS["real"]))
    assert np.isfinite(expect("log(y)", made_up(SUPPORTS["skewed"]))).all()
    assert np.isfinite(expect("where(y > 0, log(y), 0)", made_up(SUPPORTS["real"]))).all()


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "y.real",
        "y[0]",
        "lambda: 1",
        "'a'",
        "y if y else 1",
        "y ^ 2",
        "max(y)",
        "y +",
        "",
        "y # x",
        "(" * 300 + "y" + ")" * 300,
        "y+" * 400 + "y",
        "y" * 5000,
        "1" + "0" * 400,
        "-" * 400 + "y",
    ],
)
def test_anything_outside_the_language_is_refused(text):
    with pytest.raises(InputError, match="expression"):
        Expression(text)


@given(st.text("y1 .+-*/()<>=,`minaxor:e", max_size=14))
def test_any_text_parses_or_is_refused_clearly(text):
    try:
        assert expect(Expression(text).text, made_up(SUPPORTS["real"])).shape == (5,)
    except InputError as error:
        assert str(error).endswith((".", "?"))


def test_arms_are_told_from_expressions():
    assert by_arm(["y", "dose: 2: y - `a:b`"]) == {"*": "y", "dose: 2": " y - `a:b`"}
    assert Goal.of(ARMS, ["1:y - 4"]).describe()["utility"] == {"0": "y", "1": "y - 4"}
    with pytest.raises(InputError, match='no arm "2"'):
        Goal.of(ARMS, ["2:y"])


def test_benefit_bounds_are_the_sharp_ones():
    first = np.ones(5, int)
    second = np.zeros(5, int)
    goal = Goal.of(ARMS)
    control, treated = (made_up(SUPPORTS["binary"], seed=seed) for seed in (0, 1))
    low, high = benefit_bounds(goal, [control, treated], COLUMNS, first, second)
    np.testing.assert_allclose(low, np.maximum(treated.mean() - control.mean(), 0), atol=1e-12)
    np.testing.assert_allclose(high, np.minimum(treated.mean(), 1 - control.mean()))
    control, treated = (made_up(SUPPORTS["real"], seed=seed) for seed in (0, 1))
    lead = control.cdf(grid := np.linspace(-20, 25, 3000)[:, None]) - treated.cdf(grid)
    np.testing.assert_allclose(
        benefit_bounds(goal, [control, treated], COLUMNS, first, second), [lead.max(0), 1 + lead.min(0)], atol=0.02
    )


@pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)
@pytest.mark.parametrize("utility", ["y", "y > v", "log(max(y, 0) + 1)", "v", np.tanh])
def test_the_variance_of_a_utility_is_that_of_draws(utility, support):
    goal = Goal.of(ARMS, utility)
    outcome = made_up(support)
    draws = outcome.sample(40_000, seed=0)
    expected = (goal.utilities[0].sure(draws, COLUMNS) + 0 * draws).var(0)
    np.testing.assert_allclose(utility_variances(goal, [outcome] * 2, COLUMNS)[0], expected, rtol=0.12, atol=5e-4)
