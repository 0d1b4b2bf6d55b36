"""Choosing arms from arrays alone, and the columns that the choices become."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from studies import shop

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.allocation import Allocator
from ccn_tasks.decision.choice import Given, choose, demand
from ccn_tasks.decision.engines.batch import Expectations
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.prediction import Prediction

ARMS = Arms(("control", "mail"), 0)


def predicted(gains):
    utilities = np.array([np.zeros(len(gains)), gains])
    costs = np.array([[0.0], [1.0]]) * np.ones(len(gains))
    every = np.ones(utilities.shape, bool)
    expected = Expectations(utilities, costs, every, utilities[None], np.empty((0, *every.shape)), every)
    return Prediction(expected, utilities, list(0 * utilities), every, every[0], {}, {})


def test_each_way_of_choosing():
    prediction = predicted([3, -1, 1, 2])
    within_two = Allocator.of(demand(prediction, Given()), 2)
    assert choose(prediction, Goal.of(ARMS), Given()).decision.tolist() == [1, 0, 1, 1]
    assert choose(prediction, Goal.of(ARMS, cutoff=2), Given()).decision.tolist() == [1, 0, 0, 0]
    assert choose(prediction, Goal.of(ARMS, budget=2), Given(), within_two).decision.tolist() == [1, 0, 0, 1]
    assert choose(prediction, Goal.of(ARMS), Given(np.array([0, 1, 0, 1]))).decision.tolist() == [0, 1, 0, 1]


def test_choosing_twice_spends_nothing_twice():
    prediction = predicted([1, 1])
    goal = Goal.of(ARMS, budget=3)
    allocator = Allocator(price=1, left=3)
    first, again = (choose(prediction, goal, Given(), allocator) for _ in range(2))
    assert first.decision.tolist() == again.decision.tolist() == [1, 1]
    assert choose(prediction, goal, Given(), first.allocator).decision.tolist() == [1, 0]


def test_a_randomised_row_of_counts_pays_for_all_its_people():
    prediction = predicted([3, 2, -1])
    given = Given(draws=np.array([5, 5, 0.9]), people=np.array([10.0, 10, 30]))
    choice = choose(prediction, Goal.of(ARMS, budget=45), given, Allocator.of(demand(prediction, given), 45))
    assert (choice.decision.tolist(), choice.recommended.tolist()) == ([1, 0, 1], [1, 0, 0])


def test_a_table_of_counts_is_budgeted_and_totalled_as_its_people_are(tmp_path, ccn):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"x": rng.integers(0, 6, 600), "arm": rng.choice(["control", "mail"], 600)})
    people["y"] = rng.binomial(1, 0.2 + 0.12 * people["x"] * (people["arm"] == "mail"))
    cells = people.groupby(list(people)).size().rename("n").reset_index()
    model = FCCN(steps=20, members=2).fit(cells, "arm", "y", count="n")
    counted, listed = (model.decide(table, cutoff=0).attrs["totals"] for table in (cells, people))
    assert (counted["people"], counted["spend"]) == (listed["people"], listed["spend"])
    assert counted["uplift"] == pytest.approx(listed["uplift"], rel=0.02)

    scores = model.decide(cells, budget=150)
    treated = cells["n"][scores["decision"] == "mail"].sum()
    assert 150 - cells["n"].max() < treated == scores.attrs["totals"]["spend"]["mail"] <= 150
    model.export(tmp_path / "bundle")
    cells.to_csv(tmp_path / "cells.csv", index=False)
    printed = ccn("score", tmp_path / "bundle", tmp_path / "cells.csv", "--budget", 150, "-o", tmp_path / "scores.csv")
    assert f"Scored {len(cells)} rows" in printed
    assert pd.read_csv(tmp_path / "scores.csv")["decision"].tolist() == scores["decision"].tolist()
    with pytest.raises(InputError, match="must cover the rule, 600 in all"):
        model.decide(cells, rule='"mail"', budget=150)
    with pytest.raises(InputError, match="whole number of people"):
        model.decide(cells.assign(n=-1))


def test_no_columns_type_follows_the_policy(shop_bundle):
    bundle = load(shop_bundle)
    plain = bundle.decide(shop(20)).dtypes
    for policy in ({"cost": 0.25, "budget": 2}, {"cost": 1, "cutoff": 0}, {"utility": "y > 10"}, {"rule": '"control"'}):
        assert bundle.decide(shop(20), **policy).dtypes[plain.index].equals(plain)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
def test_an_id_beside_a_missing_one_keeps_every_digit(shop_model, gap):
    ids = [2**53 + 1, gap]
    columns = shop(2).to_dict("list") | {"id": ids}
    records = [person | {"id": id} for person, id in zip(shop(2).to_dict("records"), ids, strict=True)]
    lacking = [records[0], {name: cell for name, cell in records[1].items() if name != "id"}]
    for rows in (columns, records, lacking, pa.table(columns | {"id": [ids[0], None]})):
        scored = shop_model.decide(rows)["id"]
        assert (str(scored[0]), pd.isna(scored[1])) == (str(ids[0]), True)
