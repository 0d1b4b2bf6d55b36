"""Small studies with a trap in each, which a simple regression would get right."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN, InputError
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Left out")]


def quick(steps=100):
    return FCCN(steps=steps, members=3)


def trial(rows, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"]).assign(t=rng.integers(2, size=rows)), rng


def test_e_follows_curved_assignment():
    table, rng = trial(1500)
    chance = expit(3 * ((table.a.abs() > 0.5) & (table.b.abs() < 1.2)) - 1.5)
    table["t"] = rng.binomial(1, chance)
    model = quick(10).fit(table, "t", rng.normal(size=1500)).model_
    assert np.abs(model.propensities(table)[:, 1] - chance).mean() < 0.1  # a logit on a and b is out by 0.3


def test_e_is_all_but_constant_in_a_trial():
    table, rng = trial(400)
    assert np.ptp(quick(5).fit(table, "t", rng.normal(size=400)).model_.propensities(table)[:, 1]) < 0.05


@pytest.mark.parametrize("arms", [2, 3])
def test_recorded_propensities_remove_what_the_covariates_cannot(arms):
    table, rng = trial(2000)
    hidden = rng.integers(2, size=2000)
    chances = np.where(hidden[:, None], np.linspace(1, 4, arms), np.linspace(4, 1, arms))
    chances /= chances.sum(1, keepdims=True)
    table["t"] = (rng.random((2000, 1)) > chances.cumsum(1)).sum(1)
    table["p"] = chances[np.arange(2000), table.t]
    table["y"] = table.a + 2 * hidden - 1.0 * (table.t == arms - 1) + 0.5 * rng.normal(size=2000)
    assert quick().fit(table, "t", "y", propensity="p").effect(table, arms - 1).mean() == pytest.approx(-1, abs=0.2)


@pytest.mark.parametrize("spelt", ["site {}".format, lambda number: 7000 + 3 * number], ids=["text", "codes"])
def test_a_confounder_with_many_levels(spelt):
    table, rng = trial(1800)
    site, quality = rng.integers(150, size=1800), rng.normal(size=150)
    table["t"] = rng.binomial(1, np.where(quality[site] > 0, 0.8, 0.2))
    table["y"] = table.a + 1.5 * quality[site] - table.t + rng.normal(size=1800)
    table["site"] = [spelt(number) for number in site]
    assert quick().fit(table, "t", "y").effect(table).mean() == pytest.approx(-1, abs=0.25)  # unadjusted, +0.4


def test_an_amount_in_whole_numbers_gets_no_target_encoding():
    table, rng = trial(1500)
    table["age"] = rng.integers(20, 70, 1500)
    model = quick(5).fit(table, "t", np.sin(table.age / 6) + rng.normal(size=1500))
    assert model.model_.representation.encodings == ()


def test_a_rating_with_uneven_points():
    table, rng = trial(1500)
    table["y"] = np.searchsorted([-1.6, -1.3, 0.2, 0.4, 1.5], 0.7 * table.a + 0.5 * table.t + rng.normal(size=1500))
    model = quick().fit(table, "t", "y")
    assert model.outcome_type_.startswith("discrete")
    assert model.effect(table).mean() == pytest.approx(table.groupby("t").y.mean().diff()[1], abs=0.12)


@pytest.mark.parametrize("by_arm", [0, 1])
def test_rows_with_an_outcome_stand_for_those_without(by_arm):
    table, rng = trial(3000)
    slope = np.where(table.t & by_arm, -1.2, 1.2)
    table["y"] = table.b.where(rng.random(3000) < expit(0.5 + slope * table.a)) + rng.normal(size=3000)
    sample = make_sample(table, Roles("t", "y"))
    for arm in (0, 1):
        own = sample.arm == arm
        assert abs(sample.covariates.a[own].mean()) > 0.25
        assert np.average(sample.covariates.a[own], weights=sample.weight[own]) == pytest.approx(0, abs=0.1)
        assert sample.weight[own].sum() / sample.weight.sum() == pytest.approx(np.mean(table.t == arm))


def test_weights_that_undo_a_sampling_of_common_outcomes():
    table, rng = trial(100_000)
    risk = expit(-5.5 + 0.8 * table.a.to_numpy() + np.array([[0], [0.7]]))
    table["y"] = rng.binomial(1, risk[table.t, table.index])
    kept = table[(table.y == 1) | (rng.random(len(table)) < 0.01)]
    found = quick(200).fit(kept, "t", "y", np.where(kept.y, 1, 100)).predict(table[:2000])[1].mean()
    assert np.abs(found / risk[1, :2000] - 1).mean() < 0.2


@pytest.mark.parametrize("without", [0, np.nan, "none"])
def test_a_column_that_only_the_treated_can_have_is_refused(without):
    table, rng = trial(400)
    given = rng.choice(["read", "unread"], 400) if without == "none" else rng.integers(2, size=400)
    table = table.assign(opened=pd.Series(given).where(table.t == 1, without), y=rng.normal(size=400))
    with pytest.raises(InputError, match='"opened"'):
        make_sample(table, Roles("t", "y"))
    assert "opened" in make_sample(table, Roles("t", "y", allow=["opened"])).covariates


def test_a_condition_for_treatment_and_a_rare_trait_are_not_refused():
    table, rng = trial(400)
    table = table.assign(
        minor=(table.t == 0) & (table.a > 1), twin=(table.t == 1) & (table.b > 2), y=table.a + rng.normal(size=400)
    )
    assert {"minor", "twin"} < set(make_sample(table, Roles("t", "y")).covariates)


def test_a_fact_about_a_cluster_does_not_give_away_its_arm():
    schools, rng = trial(30)
    table = schools.rename_axis("school").reset_index().sample(900, replace=True, random_state=0)
    table["y"] = table.a + table.t + rng.normal(size=900)
    model = quick().fit(table, "t", "y", cluster="school")
    assert model.effect(table).mean() == pytest.approx(1, abs=0.3)


def test_an_arm_that_is_the_same_for_everyone_borrows_no_slope():
    table, rng = trial(1500)
    table["t"] = rng.binomial(1, expit(-3 - 2 * table.a))
    table["y"] = np.where(table.t, 0, 3 * table.a + table.b) + rng.normal(size=1500)
    assert np.abs(quick(150).fit(table, "t", "y").predict(table)[1].mean()).max() < 0.3


def test_the_order_of_the_rows_changes_nothing():
    table, rng = trial(300)
    table = table.round(0).assign(y=np.where(rng.random(300) < 0.8, table.a + rng.normal(size=300), np.nan))
    first, second = (quick(20).fit(rows, "t", "y").effect(table) for rows in (table, table.sort_values(["t", "y"])))
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_a_bundle_names_no_category_that_one_person_holds(tmp_path):
    table, rng = trial(300)
    person = np.arange(300) // 5
    table = table.assign(id=person, mail=[f"p{each}@x.org" if each < 20 else "none given" for each in person])
    table = table.assign(town=["Hamlet", *rng.choice(["Leeds", "York"], 299)], y=rng.normal(size=300))
    quick(5).fit(table, "t", "y", id="id").export(tmp_path)
    assert [c["levels"] for c in json.loads((tmp_path / "manifest.json").read_text())["columns"][2:]] == [
        ["none given"],
        table.town.value_counts().index[:2].tolist(),
    ]
    assert not any(word in path.read_bytes() for path in tmp_path.iterdir() for word in (b"@x.org", b"Hamlet"))


def test_a_level_with_no_name_is_supported_only_where_training_had_many():
    table, rng = trial(300)
    table = table.assign(job=[f"job {each}" for each in rng.zipf(1.5, 300)], town=rng.choice(["Leeds", "York"], 300))
    model = quick(5).fit(table, "t", rng.normal(size=300))
    new = table[:2].assign(a=0, b=0, job=["unheard of", "job 1"], town=["York", "Hull"])
    assert model.decide(new)["supported"].tolist() == [True, False]
