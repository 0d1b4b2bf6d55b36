import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from studies import SUPPORTS, made_up

from ccn_tasks import InputError
from ccn_tasks.outcome import scores

DRAWS = 100_000
every_support = pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)


@every_support
def test_formulas_agree_with_draws(support):
    outcome = made_up(support)
    draws = outcome.sample(DRAWS, seed=0)
    assert np.all(np.abs(draws.mean(0) - outcome.mean()) < 4 * outcome.std() / np.sqrt(DRAWS))
    np.testing.assert_allclose(outcome.std(), draws.std(0), rtol=0.06)
    for y in np.quantile(draws, [0.1, 0.5, 0.9], axis=0, method="lower"):
        np.testing.assert_allclose(outcome.cdf(y), (draws <= y).mean(0), atol=0.006)
        np.testing.assert_allclose(outcome.cdf_below(y), (draws < y).mean(0), atol=0.006)
    by_draws = np.abs(draws - y).mean(0) - np.abs(draws - draws[::-1]).mean(0) / 2
    np.testing.assert_allclose(scores.crps(outcome, y), by_draws, rtol=0.03, atol=0.003)


@every_support
@given(seed=st.integers(0, 1000), level=st.floats(0.001, 0.999))
def test_a_quantile_is_the_least_value_that_reaches_its_level(support, seed, level):
    outcome = made_up(support, seed=seed)
    y = outcome.quantile(level)
    assert np.all(outcome.cdf(y) >= level - 1e-7)
    assert np.all(outcome.cdf_below(y) <= level + 1e-7)


@every_support
def test_the_cdf_runs_from_zero_to_one_and_the_pit_is_uniform(support):
    outcome = made_up(support, rows=3000)
    curve = outcome[:5].cdf(np.r_[-np.inf, np.linspace(-5, 30, 400), np.inf][:, None])
    assert np.all(np.diff(curve, axis=0) > -1e-12)
    np.testing.assert_allclose(curve[[0, -1]], [[0] * 5, [1] * 5], atol=1e-9)
    pit = scores.pit(outcome, outcome.sample(seed=1)[0], np.random.default_rng(2))
    np.testing.assert_allclose(np.quantile(pit, [0.05, 0.5, 0.95]), [0.05, 0.5, 0.95], atol=0.03)


def test_arguments_that_do_not_fit_are_explained():
    outcome = made_up(SUPPORTS["real"])
    with pytest.raises(InputError, match="one for each of the 5 rows"):
        outcome.cdf([1, 2])
    with pytest.raises(InputError, match="between 0 and 1"):
        outcome.quantile(90)


def test_the_crps_of_one_normal_is_the_closed_form():
    outcome = made_up(SUPPORTS["real"], rows=50, members=1, components=1)
    y = np.linspace(-3, 9, 50)
    z = (y - outcome.mean()) / outcome.std()
    exact = outcome.std() * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    np.testing.assert_allclose(scores.crps(outcome, y), exact, atol=2e-4)


def test_the_empirical_baseline_has_the_exact_crps():
    y = np.array([0.0, 0, 1, 5])
    weight = np.array([1.0, 2, 1, 4]) / 8
    new = np.array([-1.0, 0, 2, 9])
    expected = np.abs(new[:, None] - y) @ weight - weight @ np.abs(y[:, None] - y) @ weight / 2
    np.testing.assert_allclose(scores.Empirical(y, weight).crps(new), expected)
