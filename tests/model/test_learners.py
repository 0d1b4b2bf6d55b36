"""Each learner on the kind of surface that it is there for, and the stack that weights them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners import deep_network
from ccn_tasks.model.learners.bayesian_network import BayesianNetwork
from ccn_tasks.model.learners.log_scale import OnLogScale
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.effect import EFFECT_LEARNERS, Effect, limited_translation
from ccn_tasks.model.stacks.outcome import OUTCOME_LEARNERS
from ccn_tasks.model.stacks.stacking import CONSTANT, Stack, convex_weights

LEARNERS = {**EFFECT_LEARNERS, **OUTCOME_LEARNERS}


def curve(x):
    return np.sin(2 * x[:, 0]) + np.tanh(x[:, 0] + x[:, 1])


# The surface, and the share of its spread that a learner may miss.
SURFACES = {
    "ridge": (lambda x: x @ np.linspace(-0.5, 0.5, 6), 0.1),
    "additive": (lambda x: np.sin(2 * x[:, 0]) + np.abs(x[:, 1]), 0.2),
    "single index": (lambda x: np.exp(0.5 * x[:, 0] - 0.3 * x[:, 1]), 0.1),
    "mars": (lambda x: 2.0 * (x[:, 0] > 0.3) * (x[:, 1] < 0) + x[:, 2] * x[:, 3], 0.15),
    "kernel": (lambda x: np.tanh(x[:, 0] + x[:, 1] - x[:, 2]), 0.35),
    "boosting": (lambda x: 2.0 * (x[:, 0] > 0.3) * (x[:, 1] < 0), 0.35),
    "forest": (lambda x: 2.0 * (x[:, 0] > 0.3) * (x[:, 1] < 0), 0.65),
    "bayesian network": (curve, 0.2),
    "deep network": (curve, 0.4),
}


def draw(surface, rows=1000, columns=6, noise=lambda rng, rows: rng.normal(0, 0.3, rows)):
    """The second arm adds one."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns), np.float32)
    arm = np.arange(rows) // 2 % 2
    return Rows(x, arm, surface(x) + arm + noise(rng, rows), np.ones(rows), np.arange(rows) % 2, arms=2, folds=2)


def cross_fitted(learner, rows):
    return Stack.fit({"only": learner.within(Run(steps=60))}, rows).held_out


@pytest.mark.parametrize("name", SURFACES)
def test_a_learner_follows_its_surface_and_the_arms_difference(name, monkeypatch):
    monkeypatch.setattr(deep_network, "LEAST_ROWS", 0)
    surface, allowed = SURFACES[name]
    rows = draw(surface)
    means = cross_fitted(LEARNERS[name], rows)
    assert np.std(means[0] - surface(rows.x)) < allowed * surface(rows.x).std()
    assert np.mean(means[1] - means[0]) == pytest.approx(1, abs=0.15)


def test_the_constant_gives_each_arms_weighted_mean():
    rows = replace(draw(curve), weight=np.random.default_rng(1).exponential(size=1000))
    means = OUTCOME_LEARNERS[CONSTANT].fit(rows, np.ones(6))(rows.x[:1])[:, 0]
    np.testing.assert_allclose(means, [np.average(rows.y, weights=rows.weight * own) for own in rows.indicators])


def test_the_logistic_learner_finds_the_chances():
    rows = draw(curve)
    chance = expit(rows.x[:, 0] - rows.arm)
    rows = replace(rows, y=1.0 * (np.random.default_rng(1).random(1000) < chance))
    assert np.abs(rows.factual(cross_fitted(OUTCOME_LEARNERS["logistic"], rows)) - chance).mean() < 0.05


def test_a_fit_on_the_log_scale_gives_the_mean_and_not_the_median():
    rows = draw(lambda x: 0.5 * x[:, 0], rows=4000, noise=lambda rng, rows: rng.normal(size=rows))
    means = cross_fitted(OnLogScale(OUTCOME_LEARNERS["ridge"]), replace(rows, y=np.exp(rows.y)))
    np.testing.assert_allclose(np.median(means[0] / np.exp(0.5 * rows.x[:, 0] + 0.5)), 1, atol=0.1)


@pytest.mark.parametrize("name", sorted(LEARNERS.keys() - {"logistic", "deep network", "boosting"}))
def test_a_rows_own_outcome_never_reaches_its_held_out_mean(name):
    rows = draw(curve, rows=200)
    changed = replace(rows, y=np.where(rows.fold == 0, -rows.y, rows.y))
    before, after = (cross_fitted(LEARNERS[name], each)[:, rows.fold == 0] for each in (rows, changed))
    np.testing.assert_array_equal(before, after)


def network_errors(noise, relevance=None, rows=800, columns=8):
    """Of a fit to `curve` plus a constant effect, in each arm, on new rows."""
    rng = np.random.default_rng(0)
    x, new = rng.standard_normal((2, rows, columns), np.float32)
    arm = np.arange(rows) % 2
    table = Rows(x, arm, curve(x) + arm + noise(rng, rows), np.ones(rows), np.zeros(rows, int), 2, 4)
    relevance = np.ones(columns) if relevance is None else relevance
    return BayesianNetwork().fit(table, relevance)(new) - curve(new) - np.array([[0], [1]])


def normal(rng, rows):
    return rng.normal(0, 0.5, rows)


def test_in_the_bayesian_network_a_constant_effect_stays_constant():
    errors = network_errors(normal)
    assert errors.std() < 0.15
    assert (errors[1] - errors[0]).std() < 0.06


@pytest.mark.parametrize(
    "noise",
    [lambda rng, rows: rng.exponential(0.5, rows) - 0.5, lambda rng, rows: 0.2 * rng.standard_t(2.2, rows)],
    ids=["skewed", "heavy"],
)
def test_the_shape_of_the_noise_helps_and_does_not_move_the_level(noise):
    errors = network_errors(noise)
    assert errors.std() < network_errors(normal).std()
    assert np.abs(errors.mean(1)).max() < 0.1


def test_a_wide_table_is_cut_to_its_most_relevant_columns():
    assert network_errors(normal, np.r_[1.0, 1.0, np.full(298, 1e-4)], rows=400, columns=300).std() < 0.3


@given(st.integers(0, 1000))
def test_weights_are_convex_and_move_little_with_one_row(seed):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=300)
    target = signal + rng.normal(size=300)
    predictions = {name: signal + rng.normal(0, rng.uniform(0, 0.5), 300) for name in "abcd"}
    weights = convex_weights(predictions, target, np.ones(300))
    without = convex_weights(predictions, target, np.append(0, np.ones(299)))
    assert sum(weights.values()) == pytest.approx(1)
    assert max(abs(weights.get(name, 0) - without.get(name, 0)) for name in predictions) < 0.08


def test_learners_that_are_as_good_share_the_weight_and_a_bad_one_gets_none():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=2000)
    predictions = {"one": signal, "its twin": signal, "bad": -signal}
    weights = convex_weights(predictions, signal + 0.1 * rng.normal(size=2000), np.ones(2000))
    assert weights == pytest.approx({"one": 0.5, "its twin": 0.5})


@pytest.mark.parametrize("slope", [0.0, 1.0])
def test_the_r_loss_finds_the_effect_however_wrong_the_outcomes_model_is(slope):
    rows = draw(curve, rows=2000)
    surprise = rows.arm - 0.5
    effect = 1 + slope * rows.x[:, 2]
    residual = rows.y - rows.arm + surprise * effect  # the whole of the surface is left in it
    fitted = Effect.fit(replace(rows, y=residual), surprise, {}, [np.ones(6)] * 2)
    assert np.sqrt(np.mean((fitted.predict(0, rows.x, {}) - effect) ** 2)) < 0.25


def test_limited_translation_moves_a_mean_only_by_what_chance_cannot_explain():
    noise = np.tile([-1.0, 1.0], 50)
    ones = np.ones(100)
    assert limited_translation(noise + 0.05, ones, ones, ones) == 0
    assert limited_translation(noise + 0.5, ones, ones, ones) == pytest.approx(0.5 - 0.6 * 1.25**0.5 / 10)
