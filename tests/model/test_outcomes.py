"""Automatic choices, on each kind of outcome. Each model also goes through ONNX."""

import numpy as np
import pytest
from scipy.special import expit

from ccn_tasks import FCCN, load
from ccn_tasks.outcome.scores import pit

pytestmark = pytest.mark.slow

ROWS = 1500
# From an index and a generator: the outcome, and its mean.
KINDS = {
    "skewed": lambda m, rng: (np.exp(3 + m + 1.2 * rng.normal(size=len(m))), np.exp(3 + m + 0.72)),
    "heavy": lambda m, rng: (m + rng.standard_t(2.5, len(m)), m),
    "two modes": lambda m, rng: (m + rng.choice([-3, 3], len(m)) + 0.4 * rng.normal(size=len(m)), m),
    "share": lambda m, rng: (rng.beta(3 * expit(m), 3 * expit(-m)), expit(m)),
    "mostly zero": lambda m, rng: (
        (rng.random(len(m)) < expit(m - 1.5)) * rng.gamma(2, 25, len(m)),
        50 * expit(m - 1.5),
    ),
    "count": lambda m, rng: (rng.poisson(np.exp(m)), np.exp(m)),
    "binary": lambda m, rng: (rng.random(len(m)) < expit(m), expit(m)),
}


def study(kind, seed=0):
    rng = np.random.default_rng(seed)
    x, arm = rng.uniform(-1.5, 1.5, (ROWS, 3)), rng.integers(0, 2, ROWS)
    return x, arm, *KINDS[kind](0.7 * x[:, 0] + 0.5 * arm, rng)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_outcome_is_got_right_unasked(kind, tmp_path):
    model = FCCN(steps=150, members=3).fit(*study(kind)[:3])
    x, arm, y, mean = study(kind, seed=1)
    x, y, mean = x[arm == 1], y[arm == 1].astype(float), mean[arm == 1]
    outcome = model.predict(x)[1]
    assert np.mean(np.abs(pit(outcome, y, np.random.default_rng(0)) - 0.5) < 0.45) == pytest.approx(0.9, abs=0.04)
    assert abs(np.mean(outcome.mean() - mean)) < 3.5 * y.std() / np.sqrt(len(y))
    assert np.corrcoef(outcome.mean(), mean)[0, 1] > 0.9
    from_parts = model.decide(x, "max(y, 0.5) + min(y, 0.5) - 0.5")["utility_1"]  # so integrated over the law
    np.testing.assert_allclose(from_parts, outcome.mean(), atol=1e-4 * y.std())

    draws, zero = (
        outcome.sample(50, seed=0),
        model.decide(x, "y >= 0")["utility_1"] - model.decide(x, "y > 0")["utility_1"],
    )
    assert zero.mean() == pytest.approx(np.mean(y == 0), abs=0.05)
    words = {
        "skewed": "log scale",
        "share": "between 0 and 1",
        "mostly zero": "mass at zero",
        "count": "count",
        "binary": "binary",
    }
    assert words.get(kind, "continuous") in model.outcome_type_
    if kind in words:
        assert draws.min() >= 0
        assert outcome.cdf(-1e-9).max() == 0
    if kind in ("share", "binary"):
        assert draws.max() <= 1
        assert np.abs(model.effect(100 * x)).max() <= 1
    if kind in ("count", "binary"):
        assert (draws == draws.round()).all()
    if kind == "two modes":
        assert np.mean(outcome.cdf(mean + 1) - outcome.cdf(mean - 1)) < 0.04  # a normal would put 0.26 there

    model.export(tmp_path)
    cohort = np.tile(x, (4, 1))  # enough rows for the utility to be compiled
    for utility in ("y", "y > 0", "max(y - 1, 0) + (y >= 2)", "-exp(-abs(y) / 10)"):
        ours, theirs = model.decide(x, utility), load(tmp_path).decide(cohort, utility)[: len(x)]
        for name in ("utility_0", "utility_1", "mean_1"):
            np.testing.assert_allclose(theirs[name], ours[name], atol=1e-4 * min(y.std(), 1e3 * ours[name].std() + 1))


@pytest.mark.parametrize("kind", ["heavy", "skewed", "mostly zero", "count"])
@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_units_change_only_the_units(kind, unit):
    x, arm, y, _ = (part[:400] for part in study(kind))
    plain, scaled = (FCCN(steps=25, members=2).fit(x, arm, y * factor).predict(x)[1] for factor in (1, unit))
    np.testing.assert_allclose(scaled.mean() / unit, plain.mean(), atol=1e-3 * y.std())
    np.testing.assert_allclose(scaled.quantile(0.9) / unit, plain.quantile(0.9), atol=1e-3 * y.std())


def test_a_rare_far_tail_is_in_the_mean_and_leaves_the_rest_calibrated():
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(1900, 2)), rng.integers(0, 2, 1900)
    y = x[:, 0] + rng.normal(size=1900) + 50 * (rng.random(1900) < 0.04)
    outcome = FCCN(steps=150, members=3).fit(x, arm, y).predict(x[arm == 1])[1]
    assert outcome.mean().mean() == pytest.approx(y[arm == 1].mean(), abs=0.5)
    assert np.mean(np.abs(outcome.cdf(y[arm == 1]) - 0.5) < 0.25) == pytest.approx(0.5, abs=0.06)


def test_an_outcome_far_from_zero_keeps_its_precision_in_onnx(tmp_path):
    x, arm, y, _ = (part[:300] for part in study("heavy"))
    (model := FCCN(steps=40).fit(x, arm, y + 1e9)).export(tmp_path)
    theirs = load(tmp_path).decide(np.tile(x, (7, 1)), "max(y, 1e9)")[:300]
    np.testing.assert_allclose(theirs["utility_1"], model.decide(x, "max(y, 1e9)")["utility_1"], rtol=0, atol=1e-4)


def test_spread_and_shape_follow_the_covariates():
    rng = np.random.default_rng(0)
    x, arm = rng.integers(0, 2, (3000, 2)).astype(float), rng.integers(0, 2, 3000)
    y = (1 + x[:, 0]) * (2 * x[:, 1] - 1) * (rng.exponential(size=3000) - 1)
    outcome = FCCN().fit(x, arm, y).predict(np.array([[0, 1], [1, 1], [0, 0]]))[0]
    low, middle, high = outcome.quantile(np.array([[0.05], [0.5], [0.95]]))
    assert (high - low)[1] / (high - low)[0] == pytest.approx(2, rel=0.15)
    skew = (high + low - 2 * middle) / (high - low)  # 0.56 for an exponential
    assert skew[0] > 0.3
    assert skew[2] < -0.3
