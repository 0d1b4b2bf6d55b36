"""Rows that belong together: a unit's several rows, and copies of one row."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN, InputError
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.from_table import make_sample

pytestmark = pytest.mark.filterwarnings("ignore:.*is taken as the cluster")


def panel(units, rows_each, seed=0, label="shop {}".format):
    """Units that would do badly anyway are treated more. The effect is 2, and the plain difference is below zero."""
    rng = np.random.default_rng(seed)
    unit = np.repeat(np.arange(units), rows_each)
    quality = rng.normal(size=units)[unit]
    table = pd.DataFrame({"shop": [label(each) for each in unit], "a": rng.normal(size=len(unit))})
    table["t"] = rng.binomial(1, expit(-1.5 * quality))
    return table.assign(y=3 * quality + table.a + 2 * table.t + rng.normal(size=len(unit)))


ROLES = {"cluster": {"cluster": "shop"}, "both": {"cluster": "shop", "covariates": ["a", "shop"]}, "unnamed": {}}


@pytest.mark.slow
@pytest.mark.parametrize(("roles", "rows_each"), [("cluster", 2), ("both", 10), ("unnamed", 3)])
def test_the_fit_compares_within_units_and_answers_for_a_new_one(roles, rows_each):
    table = panel(1500 // rows_each, rows_each)
    model = FCCN(steps=40, members=3).fit(table, "t", "y", **ROLES[roles])
    assert model.effect(table).mean() == pytest.approx(2, abs=0.25)
    assert model.effect(table.assign(shop="a new one")).mean() == pytest.approx(2, abs=0.25)


@pytest.mark.slow
def test_so_does_the_evaluation():
    table = panel(300, 4)
    metrics = FCCN(steps=10, members=2).evaluate(table, "t", "y").metrics
    untreated = (table.y - 2 * table.t).mean()
    for estimate, truth in (
        (metrics["average_effect"]["1"], 2),
        (metrics["effect_on_treated"]["1"], 2),
        (metrics["treat_all"]["0"], untreated),
    ):
        assert estimate["low"] < truth < estimate["high"] < estimate["low"] + 1
    assert metrics["overlap"]["no_overlap"] == 0


@pytest.mark.parametrize(("name", "label"), [("patient_id", int), ("who", "p{}".format)])
def test_a_person_who_repeats_is_the_cluster_and_no_covariate(name, label):
    table = panel(200, 3, label=label).rename(columns={"shop": name})
    table["t"] = table.groupby(name).t.transform("first")
    sample = make_sample(table, Roles("t", "y"))
    assert (sample.roles.cluster, list(sample.covariates), len(set(sample.key))) == (name, ["a"], 200)
    assert f'"{name}" is taken as the cluster' in sample.notes["doubts"][0]
    assert make_sample(table, Roles("t", "y", allow=[name])).roles.cluster is None


def test_an_amount_or_a_category_that_the_arm_ignores_is_no_cluster():
    table = panel(200, 3).assign(t=np.random.default_rng(1).integers(2, size=600), age=np.arange(600) % 70)
    assert make_sample(table, Roles("t", "y")).roles.cluster is None


def test_two_columns_that_name_a_class_are_the_cluster():
    rng = np.random.default_rng(0)
    room = np.repeat(np.arange(80), 15)
    table = pd.DataFrame({"school": room // 4, "teacher_age": 25 + rng.permutation(80)[room] % 35})
    table = table.assign(t=room % 2, a=rng.normal(size=len(room)), y=rng.normal(size=len(room)))
    sample = make_sample(table, Roles("t", "y"))
    assert len(set(sample.key)) == len(table.groupby(["school", "teacher_age"]))
    assert 'share both "school" and "teacher_age"' in sample.notes["doubts"][0]
    assert make_sample(table, Roles("t", "y", allow=["school"])).roles.cluster is None
    assert make_sample(table.assign(t=rng.integers(2, size=len(room))), Roles("t", "y")).roles.cluster is None


def corrections(sample, fitted, residual):
    """The last two are for every row of the table, of which the sample may have only some."""
    rows = sample.covariates.index
    identification = Design.of(sample).identification
    propensities = identification.propensities(sample, fitted[:, rows])
    weighting = identification.weighting(sample, propensities, fitted[:, rows], 0 * propensities, np.zeros(len(sample)))
    return weighting.corrections(residual[rows])


def test_three_arms_are_compared_within_units_that_had_different_ones():
    rng = np.random.default_rng(0)
    unit = np.repeat(np.arange(200), 6)
    arm = unit % 2 + rng.integers(2, size=len(unit))
    table = pd.DataFrame({"shop": unit, "t": arm, "a": rng.normal(size=len(unit)), "y": rng.normal(size=len(unit))})
    sample = make_sample(table, Roles("t", "y", cluster="shop"))
    residual = rng.normal(0, 5, 200)[unit] + np.array([0, 1, 3])[arm]
    means = corrections(sample, np.full((3, len(unit)), 1 / 3), residual).mean(1)
    assert means - means[0] == pytest.approx([0, 1, 3])


def test_right_propensities_still_put_a_wrong_model_right_within_small_units():
    rng = np.random.default_rng(0)
    a = rng.normal(size=30_000)
    e = expit(a)
    table = pd.DataFrame({"shop": np.arange(len(a)) // 3, "a": a, "t": 1 * (rng.random(len(a)) < e)})
    sample = make_sample(table.assign(y=rng.normal(size=len(a))), Roles("t", "y", cluster="shop"))
    untreated, treated = corrections(sample, np.stack([1 - e, e]), a).mean(1)
    assert abs(treated - untreated) < 0.06 < 0.8 < a[table.t == 1].mean() - a[table.t == 0].mean()


def trial(rows):
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.normal(size=(rows, 5)), columns=[*"abcd", "y"]).assign(t=rng.integers(2, size=rows))


@pytest.mark.slow
def test_a_table_with_every_row_twice_gives_the_same_effects():
    table = trial(200)
    once, twice = (FCCN(steps=10, members=2).fit(rows, "t", "y") for rows in (table, pd.concat([table, table])))
    np.testing.assert_allclose(once.effect(table), twice.effect(table), atol=1e-4)


def test_copies_share_a_key_and_people_who_only_look_alike_do_not():
    table = trial(200)
    assert len(set(make_sample(table.sample(2000, replace=True, random_state=0), Roles("t", "y")).key)) == 200
    assert len(set(make_sample(1 * (trial(2000) > 0), Roles("t", "y")).key)) == 2000


@pytest.mark.parametrize("later", [lambda rows: rows.a + rows.y, lambda rows: 3 * rows.y - 0.2 * rows.a + rows.b])
def test_columns_that_give_the_outcome_exactly_are_a_leak_but_a_close_fit_is_not(later):
    table = trial(300).assign(a=lambda rows: 20 * rows.a)
    with pytest.raises(InputError, match='"later"'):
        make_sample(table.assign(later=later(table)), Roles("t", "y"))
    assert len(make_sample(table.assign(y=table.b + table.c + table.d + 0.03 * table.y), Roles("t", "y"))) == 300


def test_a_code_that_repeats_is_the_cluster_but_an_amount_that_sets_the_arm_is_not():
    table = panel(80, 10, label=int).rename(columns={"shop": "nr"})
    assert make_sample(table, Roles("t", "y")).roles.cluster == "nr"
    by_amount = np.random.default_rng(1).binomial(1, expit((table.nr - 40) / 10))
    assert make_sample(table.assign(t=by_amount), Roles("t", "y")).roles.cluster is None


@pytest.mark.slow
def test_the_fit_warns_where_the_covariates_fix_the_arm():
    table = trial(400)
    with pytest.warns(UserWarning, match="all but fix the arm of"):
        FCCN(steps=5, members=2).fit(table.assign(t=1 * (table.a + table.b > 0)), "t", "y")
