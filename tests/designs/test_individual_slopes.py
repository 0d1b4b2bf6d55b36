"""Clusters in which a covariate sways both the treatment and the outcome more than it does elsewhere."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.designs.identifications.covariates import even_propensities
from ccn_tasks.designs.identifications.individual_slopes import standardised_features
from ccn_tasks.designs.identifications.plain import mean_scores, plain_scores

WITHIN = {"cluster": "school", "design": "within"}


def schools(size, *, spread=1.0, dose=False):
    """Return a placebo study. Where `need` gets a pupil the treatment, it also raises the outcome."""
    rng = np.random.default_rng(0)
    school = np.arange(3000) // size
    level, slope = rng.normal(size=(2, 3000))[:, school]
    need, other = rng.normal(size=(2, 3000))
    pull = (1 + 2 * spread * slope) * need + 0.7 * level
    arm = pull + 2 * rng.normal(size=3000) if dose else 1 * (rng.random(3000) < expit(pull))
    y = (0.4 + 0.5 * slope) * need + 0.5 * level + 0.5 * rng.normal(size=3000)
    return pd.DataFrame({"school": school, "need": need, "other": other, "arm": arm, "y": y})


def slopes_of(table, outcome="y", **roles):
    sample = make_sample(table, Roles("arm", outcome, **WITHIN | roles))
    return sample, Design.of(sample).identification.slopes(sample)


@pytest.mark.parametrize(("size", "dose"), [(6, False), (40, False), (300, False), (40, True)])
def test_the_covariate_that_confounds_gets_slopes_and_no_other(size, dose):
    sample, slopes = slopes_of(schools(size, dose=dose), dose=dose)
    assert len(slopes) == 1
    assert np.corrcoef(slopes[0], sample.covariates["need"])[0, 1] > 0.99


def test_a_further_outcome_with_gaps_can_call_for_slopes():
    table = schools(40).assign(later=lambda each: each["y"], y=np.random.default_rng(1).normal(size=3000))
    table.loc[::3, "later"] = np.nan
    assert len(slopes_of(table, ["y", "later"])[1]) == 1
    assert not slopes_of(table, ignore=["later"])[1]


@pytest.mark.parametrize("size", [2, 6, 40])
def test_one_rule_for_all_clusters_needs_no_slopes(size):
    assert not slopes_of(schools(size, spread=0))[1]


@pytest.mark.parametrize("classes", [2, 4])
def test_classes_that_got_one_arm_are_not_taken_for_slopes(classes):
    rng = np.random.default_rng(0)
    group = np.arange(3200) // 20
    table = pd.DataFrame(rng.integers(0, 20, (160, 5))[group]).add_prefix("teacher")
    y = rng.normal(size=160)[group] + rng.normal(size=3200)
    assert not slopes_of(table.assign(school=group // classes, arm=group % 2, y=y))[1]


@pytest.mark.parametrize(("dose", "as_text"), [(False, False), (False, True), (True, False)])
def test_slopes_do_not_absorb_the_growing_effect_of_a_roll_out(dose, as_text):
    rng = np.random.default_rng(0)
    school, year = np.divmod(np.arange(2000), 10)
    since = year + 1 - rng.choice([3, 5, 7, 99], 200)[school]
    table = pd.DataFrame({"school": school, "year": year, "arm": (since > 0) * (1 + dose * (school % 9))})
    table = table.assign(income=year + rng.normal(size=2000), y=0.3 * since.clip(0) + rng.normal(size=2000))
    assert not slopes_of(table.assign(year=table["year"].map("FY{}".format)) if as_text else table, dose=dose)[1]


def test_a_dose_that_rises_every_year_is_no_roll_out():
    rng = np.random.default_rng(0)
    school, year = np.divmod(np.arange(2000), 10)
    trend = year * rng.uniform(-1, 8, 200)[school]
    table = pd.DataFrame({"school": school, "year": year, "arm": 3 * year + trend + rng.normal(size=2000)})
    assert len(slopes_of(table.assign(y=0.2 * trend + rng.normal(size=2000)), dose=True)[1]) == 1


def test_a_dose_that_follows_a_yes_or_no_covariate_is_no_roll_out_in_any_order_of_rows():
    table = schools(40, dose=True).assign(need=lambda each: each["need"] > 0)
    assert len(slopes_of(table, dose=True)[1]) == len(slopes_of(table.sort_values("arm"), dose=True)[1]) == 1


def test_the_weights_cancel_each_clusters_slope_and_the_plain_estimate_does_not():
    sample, (slope,) = slopes_of(schools(40))
    identification = Design.of(sample).identification
    even = even_propensities(sample)
    propensities = identification.propensities(sample, even)
    weights = identification.weighting(sample, propensities, even, 0 * even, 0 * even[0]).for_means
    by_school = pd.Series((weights[1] - weights[0]) * slope).groupby(sample.key).sum()
    np.testing.assert_allclose(by_school, 0, atol=1e-6)
    assert np.diff(mean_scores(sample, weights, sample.y).mean(1))[0] == pytest.approx(0, abs=0.07)
    assert np.diff(plain_scores(sample, identification)[0].mean(1))[0] > 0.5


def test_row_weights_remove_most_of_what_one_rule_for_all_clusters_leaves():
    sample, _ = slopes_of(schools(40))
    by_one_rule = 1 / sample.propensity[np.arange(len(sample)), sample.arm]
    ours = Design.of(sample).identification.comparable_weights(sample)

    def difference(weight):
        control, treated = (np.average(sample.y, weights=weight * each) for each in sample.given)
        return abs(treated - control)

    assert difference(ours) < difference(by_one_rule) / 2


def test_the_fit_finds_no_effect_on_a_mean_a_chance_a_cvar_or_compliers():
    table = schools(40)
    table["took"] = table["arm"] * (np.random.default_rng(1).random(3000) < 0.7)
    model = FCCN(members=2).fit(table, "arm", "y", received="took", **WITHIN)
    for utility, allowed in {"y": 0.1, "y > 0": 0.04, "cvar(y, 0.2)": 0.15}.items():
        scores = model.decide(table, utility)
        assert (scores["utility_1"] - scores["utility_0"]).mean() == pytest.approx(0, abs=allowed)
    assert np.mean(model.complier_effect(table)) == pytest.approx(0, abs=0.15)


def test_for_a_dose_the_weights_cancel_a_wrong_prediction_and_a_trend_that_it_missed():
    sample, _ = slopes_of(schools(40, dose=True), dose=True)
    identification = Design.of(sample).identification
    even = even_propensities(sample)
    prognosis = np.tanh(sample.covariates["need"].to_numpy())
    weights = identification.weighting(sample, even, even, prognosis + 0 * even, sample.y - prognosis).for_means
    for error in (prognosis, *standardised_features(sample)):
        assert np.ptp(weights @ error / len(sample)) < 1e-6
