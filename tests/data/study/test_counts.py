import itertools

import numpy as np
import pandas as pd
import pytest

from ccn_tasks import FCCN, InputError
from ccn_tasks.data.study.roles import Roles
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
