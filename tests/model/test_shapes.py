import numpy as np
import pytest

from ccn_tasks import FCCN, load

pytestmark = pytest.mark.slow


def test_a_smooth_effect_is_followed_where_an_arm_is_rare(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 5))
    arm, effect = (2.5 * x[:, 0] + rng.logistic(size=1200) > 0).astype(int), np.tanh(x[:, 0] + x[:, 1])
    model = FCCN(steps=240).fit(x, arm, np.sin(1.5 * x[:, 0]) + arm * effect + 0.5 * rng.normal(size=1200))
    assert np.sqrt(np.mean((model.effect(x) - effect) ** 2)) < 0.25

    model.export(tmp_path)
    np.testing.assert_allclose(load(tmp_path).effect(x), model.effect(x), atol=1e-4)


@pytest.mark.parametrize(("noise", "median"), [("standard_normal", 0.0), ("standard_exponential", np.log(2) - 1)])
def test_the_noise_keeps_its_shape_and_its_spread(noise, median):
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(1500, 2)), np.arange(1500) % 2
    spread = np.where(x[:, 1] > 0, 1.0, 0.5)
    y = x[:, 0] + arm + spread * (getattr(rng, noise)(1500) - (median < 0))
    x[:, 1] = spread
    outcome = FCCN(steps=200).fit(x, arm, y).predict(x)[1]
    assert np.mean((outcome.quantile(0.5) - outcome.mean()) / spread) == pytest.approx(median, abs=0.08)
    for level in (0.5, 1.0):
        assert outcome.std()[spread == level].mean() == pytest.approx(level, rel=0.12)


def test_in_a_trial_the_average_effect_is_the_difference_in_means():
    rng = np.random.default_rng(0)
    x, arm, y = rng.normal(size=(1000, 2)), np.arange(1000) % 2, rng.normal(size=1000)
    y -= np.array([y[arm == 0].mean(), y[arm == 1].mean()])[arm]
    lucky, clear = (FCCN(steps=100).fit(x, arm, y + gap * arm).effect(x).mean() for gap in (0.063, 0.4))
    assert lucky == pytest.approx(0.063, abs=0.02)  # the gap is one standard error
    assert clear == pytest.approx(0.4, abs=0.02)


def test_one_arm_may_have_two_modes_while_the_other_is_normal():
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(800, 2)), np.arange(800) % 2
    y = x[:, 0] + arm * rng.choice([-2.5, 2.5], 800) + rng.normal(size=800)
    for at, outcome in FCCN(steps=40).fit(x, arm, y).predict(x).items():
        assert np.mean(np.abs(outcome.cdf(y)[arm == at] - 0.5) < 0.25) == pytest.approx(0.5, abs=0.07)
