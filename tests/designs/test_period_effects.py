"""Panels in which a year moves the treatment and the outcome of all clusters at once."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.designs.identifications.covariates import even_propensities

WITHIN = {"cluster": "state", "design": "within"}
STATES = 30
YEARS = 40


def states(*, dose, shocks=1.0):
    """Return a placebo study. Each year has a shock that follows no trend."""
    rng = np.random.default_rng(0)
    state, year = np.divmod(np.arange(STATES * YEARS), YEARS)
    level = rng.normal(size=STATES)[state]
    shock = rng.normal(size=YEARS)[year]
    need, noise = rng.normal(size=(2, len(state)))
    pull = shocks * shock + 0.5 * level + 0.4 * need
    arm = pull + rng.normal(size=len(state)) if dose else 1 * (rng.random(len(state)) < expit(pull))
    y = level + shock + 0.5 * need + 0.5 * noise
    return pd.DataFrame({"state": state, "year": 1980 + year, "need": need, "arm": arm, "y": y})


def periods_of(table, **roles):
    sample = make_sample(table, Roles("arm", "y", **WITHIN | roles))
    return sample, Design.of(sample).identification.periods(sample)


@pytest.mark.parametrize("dose", [False, True])
def test_the_year_gets_effects_only_if_the_treatment_follows_it(dose):
    sample, (period,) = periods_of(states(dose=dose), dose=dose)
    np.testing.assert_array_equal(period, pd.factorize(sample.covariates["year"])[0])
    assert not periods_of(states(dose=dose, shocks=0), dose=dose)[1]


def test_a_covariate_with_few_rows_to_a_value_gets_no_effects():
    table = states(dose=True, shocks=0)
    table = table.assign(arm=table["arm"] + 3 * table["need"], need=table["need"].rank() // 4)
    assert not periods_of(table, dose=True)[1]


def test_a_covariate_that_determines_the_treatment_gets_no_effects():
    sample, _ = periods_of(states(dose=False))
    sample.covariates["year"] = 2 * (sample.covariates["year"] % 3) + sample.arm
    assert not Design.of(sample).identification.periods(sample)


def test_classes_that_got_one_arm_are_not_taken_for_periods():
    rng = np.random.default_rng(0)
    group = np.arange(3200) // 20
    table = pd.DataFrame(rng.integers(0, 20, (160, 5))[group]).add_prefix("teacher")
    assert not periods_of(table.assign(state=group // 4, arm=group % 2, y=rng.normal(size=3200)))[1]


@pytest.mark.parametrize("kept", [1.0, 0.6])
@pytest.mark.parametrize("dose", [False, True])
def test_the_weights_cancel_each_state_each_year_and_a_linear_covariate(dose, kept):
    sample, (period,) = periods_of(states(dose=dose).sample(frac=kept, random_state=0), dose=dose)
    identification = Design.of(sample).identification
    even = even_propensities(sample)
    propensities = identification.propensities(sample, even)
    weights = identification.weighting(sample, propensities, even, 0 * even, 0 * even[0]).for_means
    contrast = pd.Series(weights[-1] - weights[0])
    np.testing.assert_allclose(contrast.groupby(sample.key).sum(), 0, atol=1e-4)
    np.testing.assert_allclose(contrast.groupby(period).sum(), 0, atol=1e-4)
    assert contrast.to_numpy() @ sample.covariates["need"] == pytest.approx(0, abs=1e-3)


def test_a_dose_that_follows_a_random_walk_keeps_under_a_tenth_of_its_confounding():
    rng = np.random.default_rng(0)
    table = states(dose=True, shocks=0)
    walk = rng.normal(size=YEARS).cumsum()[table["year"] - 1980]
    table["arm"] = table["arm"] / 3 + walk / 2
    table["y"] = rng.normal(size=STATES)[table["state"]] + walk + 0.3 * rng.normal(size=len(table))
    doses = table["arm"].quantile([0.25, 0.75]).tolist()
    low, high = FCCN(members=2).fit(table, "arm", "y", dose=True, **WITHIN).predict(table, doses=doses).values()
    slope = (high.mean() - low.mean()).mean() / np.ptp(doses)
    assert abs(slope) < np.polyfit(table["arm"], table["y"], 1)[0] / 10


def test_an_offer_that_starts_and_stays_on_gives_compliers_the_effect_of_two_stage_least_squares():
    rng = np.random.default_rng(0)
    table = states(dose=False)
    start = rng.choice([1988, 1996, 2004, 2012, 9999], STATES)[table["state"]]
    table["arm"] = 1 * (table["year"] >= start)
    table["took"] = table["arm"] * (rng.random(len(table)) < 0.7)
    table["y"] += table["year"] // 8 - start / 2000
    regressors = pd.get_dummies(table.drop(columns=["took", "y"]), columns=["state", "year"]).astype(float)
    on_y, on_took = np.linalg.lstsq(regressors, table[["y", "took"]])[0][regressors.columns.get_loc("arm")]
    model = FCCN(members=2).fit(table, "arm", "y", received="took", **WITHIN)
    assert np.mean(model.complier_effect(table)) == pytest.approx(on_y / on_took, abs=0.15)


@pytest.mark.parametrize("effect", [0.0, 0.6])
def test_the_weights_give_the_effect_on_a_chance_though_high_states_start_first_on_a_rising_trend(effect):
    rng = np.random.default_rng(0)
    state, year = np.divmod(np.arange(16_000), 8)
    level, late = rng.normal(size=(2, 2000))[:, state]
    arm = 1 * (year + 1.5 * level + 1.5 * late > 4)
    untreated = 1.3 * level + year / 5 + 0.5 * rng.normal(size=len(state))
    sample, _ = periods_of(pd.DataFrame({"state": state, "year": year, "arm": arm, "y": untreated + effect * arm}))
    even = even_propensities(sample)
    means = sample.covariates["year"].to_numpy() / 5 + np.array([[0], [effect]])
    residual = sample.y - means[sample.arm, np.arange(len(sample))]
    weights = Design.of(sample).identification.weighting(sample, even, even, means, residual).for_means
    for threshold in (-0.5, 1, 2.5):
        truth = np.mean(untreated + effect > threshold) - np.mean(untreated > threshold)
        assert np.mean((weights[1] - weights[0]) * (sample.y > threshold)) == pytest.approx(truth, abs=0.03)
