import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccn_tasks import FCCN, load
from ccn_tasks.regression.balancing import chance_differences

pytestmark = pytest.mark.slow


def test_a_smooth_effect_is_followed_where_an_arm_is_rare(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 5))
    arm, effect = (2.5 * x[:, 0] + rng.logistic(size=1200) > 0).astype(int), np.tanh(x[:, 0] + x[:, 1])
    model = FCCN(steps=240).fit(x, arm, np.sin(1.5 * x[:, 0]) + arm * effect + 0.5 * rng.normal(size=1200))
    assert np.sqrt(np.mean((model.effect(x) - effect) ** 2)) < 0.25

    model.export(tmp_path)
    bundle = load(tmp_path)
    assert "smooth" in bundle.ensemble.members.recipes
    np.testing.assert_allclose(bundle.effect(x), model.effect(x), atol=1e-4)


@pytest.mark.parametrize(("noise", "components"), [("standard_normal", 1), ("standard_exponential", 4)])
def test_the_mixture_is_kept_only_where_the_noise_is_not_normal(noise, components):
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(1500, 2)), np.arange(1500) % 2
    spread = np.where(x[:, 1] > 0, 1.0, 0.5)
    y = x[:, 0] + arm + spread * (getattr(rng, noise)(1500) - (components > 1))
    x[:, 1] = spread
    outcome = FCCN(steps=200).fit(x, arm, y).predict(x)[1]
    assert outcome.members.location.shape[1] == components
    for level in (0.5, 1.0):
        assert outcome.std()[spread == level].mean() == pytest.approx(level, rel=0.12)


def test_a_difference_within_luck_is_shrunk_and_a_clear_one_is_kept():
    rng = np.random.default_rng(0)
    x, arm, y = rng.normal(size=(1000, 2)), np.arange(1000) % 2, rng.normal(size=1000)
    y -= np.array([y[arm == 0].mean(), y[arm == 1].mean()])[arm]
    lucky, clear = (FCCN(steps=100).fit(x, arm, y + gap * arm).effect(x).mean() for gap in (0.063, 0.4))
    assert 0 < lucky < 0.035  # the gap is one standard error
    assert clear == pytest.approx(0.4, abs=0.02)


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(0.01, 3)), min_size=2, max_size=20))
def test_shrinking_keeps_each_side_and_takes_less_than_a_standard_error(arms):
    means, errors = np.array(arms).T
    away, taken = means - np.average(means, weights=errors**-2), chance_differences(means, errors)
    assert np.all((away - taken) * away >= -1e-12)
    assert np.all(np.abs(taken) < errors)
