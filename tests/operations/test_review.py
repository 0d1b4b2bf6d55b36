import shutil

import pytest
from studies import shop

from ccn_tasks.operations import inbox, monitoring
from ccn_tasks.operations.store import Store
from ccn_tasks.study import read_study

PEOPLE = shop(60, seed=1, start=9970)  # half of the ids have a leading zero


@pytest.fixture
def review(tmp_path, shop_bundle, study_file):
    """Reviews some outcomes, after the people and an empty cohort have been scored."""
    shutil.copytree(shop_bundle, tmp_path / "store" / "bundles" / "first")
    Store(tmp_path / "store").promote("first", None)
    (tmp_path / "inbox").mkdir()
    PEOPLE.to_csv(tmp_path / "inbox" / "a.csv", index=False)
    PEOPLE[:0].to_csv(tmp_path / "inbox" / "empty.csv", index=False)
    study = read_study(study_file(operations={"outcomes": "outcomes.csv"}))
    assert [inbox.score_arrival(study, arrival)["status"] for arrival in inbox.arrivals(study)] == ["scored"] * 2

    def run(outcomes):
        outcomes[["id", "spend"]].to_csv(tmp_path / "outcomes.csv", index=False)
        return monitoring.summary(monitoring.review(study))

    return run


def test_under_a_budget_the_rival_spends_it_at_random(tmp_path, shop_bundle, study_file):
    shutil.copytree(shop_bundle, tmp_path / "store" / "bundles" / "first")
    Store(tmp_path / "store").promote("first", None)
    (tmp_path / "inbox").mkdir()
    people = shop(400, seed=1)
    people.to_csv(tmp_path / "inbox" / "a.csv", index=False)
    people[["id", "spend"]].to_csv(tmp_path / "outcomes.csv", index=False)
    policy = {"utility": {"E-Mail": "y + 50"}, "cost": 2, "budget": 200}
    study = read_study(study_file(**policy, operations={"outcomes": "outcomes.csv", "explore": 0.2}))
    inbox.score_arrival(study, *inbox.arrivals(study))
    comparison = monitoring.review(study)[0]["comparison"]
    assert comparison["over_budget"] == ["E-Mail"]
    assert comparison["at_random"]["assigned"]["E-Mail"] == pytest.approx(0.25, abs=0.03)
    assert comparison["advantage"]["estimate"] > comparison["advantage_over"]["E-Mail"]["estimate"] + 25


def test_empty_tables_are_passed_over_and_unmatched_outcomes_are_counted(review):
    assert review(PEOPLE[:0]) == []
    (whole,) = review(PEOPLE)
    assert (whole["rows"], "note" in whole) == (60, False)
    (half,) = review(PEOPLE.astype({"id": int}))
    assert (half["rows"], half["note"][:23]) == (30, "30 of 60 outcomes match")
    (none,) = review(PEOPLE[:30].astype({"id": int}))
    assert (none["rows"], none["note"][:23]) == (0, "30 of 30 outcomes match")
