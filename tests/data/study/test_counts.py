import itertools

import numpy as np
import pandas as pd
import pytest

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.request import Request
from ccn_tasks.designs.from_table import make_sample


def cells(people=400):
    """An offer adds 20 points in the north, and nothing elsewhere."""
    combinations = itertools.product(["north", "south", "east"], [20, 40, 60], [0, 1], [0, 1])
    table = pd.DataFrame(combinations, columns=["region", "age", "offer", "bought"])
    chance = 0.3 + 0.2 * table.offer * (table.region == "north")
    return table.assign(size=(people * np.where(table.bought, chance, 1 - chance)).round().astype(int))


ROLES = Roles("offer", "bought", count="size")


def test_counts_give_the_sample_of_a_row_for_each_person():
    table = cells(20)
    counted = make_sample(table.assign(row_id=np.arange(36)), ROLES)
    listed = make_sample(table.loc[table.index.repeat(table["size"])].drop(columns="size"), Roles("offer", "bought"))
    pd.testing.assert_frame_equal(counted.covariates, listed.covariates)
    np.testing.assert_array_equal(counted.key, listed.key)
    assert len(set(counted.key)) == table["size"].sum()


@pytest.mark.slow
def test_the_effects_and_the_intervals_are_those_of_all_the_people():
    table = cells(120)
    estimator = FCCN(steps=10, members=2)
    effects = estimator.fit(table, "offer", "bought", count="size").effect(table)
    assert effects[table.region == "north"].mean() - effects[table.region != "north"].mean() > 0.1
    average = estimator.evaluate(table, "offer", "bought", count="size").metrics["average_effect"]["1"]
    assert average["estimate"] == pytest.approx(0.2 / 3, abs=0.01)
    assert average["se"] == pytest.approx(np.sqrt(4 * 0.22 / table["size"].sum()), rel=0.1)


@pytest.mark.parametrize(
    ("size", "message"),
    [(2.5, "whole number of people"), (-1, "whole number"), (np.nan, "whole number"), (1e9, "may add up to")],
)
def test_a_count_that_is_no_count_is_refused(size, message):
    with pytest.raises(InputError, match=message):
        make_sample(cells().assign(size=size), ROLES)


def test_weights_that_look_like_counts_get_a_question_and_others_do_not():
    with pytest.raises(InputError, match=r'Is "size" the number of people.*--count'):
        make_sample(cells(), Roles("offer", "bought", weight="size"))
    assert len(make_sample(cells(), Roles("offer", "bought", weight="size", allow=["size"]))) == 36

    survey = cells().assign(income=np.random.default_rng(0).normal(size=36))
    assert len(make_sample(survey, Roles("offer", "bought", weight="size"))) == 36
    with pytest.raises(InputError, match='Is "Freq"'):
        make_sample(survey.rename(columns={"size": "Freq"}), Roles("offer", "bought", weight="Freq"))


@pytest.mark.parametrize("change", [lambda t: t, lambda t: t.round(0), lambda t: t.assign(band="any")])
def test_the_means_of_groups_are_no_counts_but_take_their_sizes_as_weights(change):
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {name: rng.integers(levels, size=3000) for name, levels in {"region": 5, "band": 4, "offer": 2}.items()}
    )
    people["spend"] = rng.normal(50, 20, 3000)
    means = change(people.groupby(["region", "band", "offer"]).spend.agg(spend="mean", n="size").reset_index())
    with pytest.raises(InputError, match='"spend" looks like the mean of each group'):
        make_sample(means, Roles("offer", "spend", count="n"))
    assert len(make_sample(means, Roles("offer", "spend", weight="n"))) == 40


def test_a_tabulated_amount_that_is_mostly_zero_is_no_mean():
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"region": rng.integers(5, size=3000), "offer": rng.integers(2, size=3000)})
    people["spend"] = (rng.random(3000) < 0.1) * rng.lognormal(3, 1, 3000).round(2)
    assert len(make_sample(people.value_counts().reset_index(), Roles("offer", "spend", count="count"))) == 3000


@pytest.mark.parametrize("digits", [1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_rounded_rates_are_no_counts_even_without_a_column_that_they_were_grouped_by(seed, digits):
    rng = np.random.default_rng(seed)
    levels = {"year": 10, "band": 7, "offer": 2}
    people = pd.DataFrame({name: rng.integers(count, size=3000) for name, count in levels.items()})
    people["bought"] = 1 * (rng.random(3000) < 0.3)
    rates = people.groupby([*levels]).bought.agg(bought="mean", n="size").reset_index().round(digits)
    rates = rates.drop(columns="band")
    with pytest.raises(InputError, match='"bought" looks like the mean of each group'):
        make_sample(rates, Roles("offer", "bought", count="n"))


@pytest.mark.parametrize("seed", range(5))
def test_tabulated_scores_are_counts_however_much_the_cells_differ(seed):
    rng = np.random.default_rng(seed)
    people = pd.DataFrame({"region": rng.integers(6, size=3000), "offer": rng.integers(2, size=3000)})
    people["score"] = rng.poisson(1 + 8 * people.region * (seed + people.offer))
    assert len(make_sample(people.value_counts().reset_index(), Roles("offer", "score", count="count"))) == 3000


def test_the_check_for_means_reads_numbers_as_the_user_said_they_are_spelt():
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"region": rng.integers(3, size=600), "offer": rng.integers(2, size=600)})
    people["spend"] = rng.choice(["1,250", "2,500", "3,750"], 600)
    sample = make_sample(people.value_counts().reset_index(), Roles("offer", "spend", count="count"), Spelling(","))
    assert set(sample.y) == {1.25, 2.5, 3.75}


def test_a_budget_says_when_the_cohort_lacks_the_counts(tmp_path):
    model = FCCN(steps=10, members=2).fit(table := cells(20), "offer", "bought", count="size")
    people = table.drop(columns="size")
    model.decide(people)  # a warning would be an error
    model.decide(table, budget=5)
    with pytest.warns(UserWarning, match='lacks the column "size".*each row as one person'):
        model.decide(people, budget=5)
    model.export(tmp_path / "bundle")
    people.to_csv(tmp_path / "people.csv", index=False)
    result = score_file(load(tmp_path / "bundle"), tmp_path / "people.csv", tmp_path / "scores.csv", Request(budget=5))
    assert sum("each row as one person" in note for note in result["notes"]) == 1
