import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from processes import open_to_others
from studies import shop

from ccn_tasks import InputError, load, storage
from ccn_tasks.operations import inbox, monitoring
from ccn_tasks.operations.store import Store
from ccn_tasks.study import read_study

HERE = Path(__file__).parent


def cohort(number, rows=40):
    return shop(rows, seed=100 + number, start=10_000 + 1000 * number).drop(columns=["arm", "spend"])


def sweep(study):
    return {arrival.name: inbox.score_arrival(study, arrival)["status"] for arrival in inbox.arrivals(study)}


def scores(folder):
    return pd.concat([pd.read_csv(path, dtype={"id": str}) for path in sorted((folder / "scores").glob("*.csv"))])


@pytest.fixture
def folder(tmp_path, shop_bundle):
    """Has an inbox, and a store with a current bundle."""
    shutil.copytree(shop_bundle, tmp_path / "store" / "bundles" / "first")
    Store(tmp_path / "store").promote("first", None)
    (tmp_path / "inbox").mkdir()
    return tmp_path


def test_files_are_scored_once_left_or_set_aside(folder, study_file):
    study = read_study(study_file(utility={"E-Mail": "y - 1"}))
    for number, name in enumerate(["a.csv", "b.csv.part"]):
        cohort(number).to_csv(folder / "inbox" / name, index=False)
    cohort(3).assign(age="secret").to_csv(folder / "inbox" / "bad.csv", index=False)
    assert sweep(study) == {"a.csv": "scored", "bad.csv": "rejected"}
    cohort(2).to_csv(folder / "inbox" / "late.csv", index=False)
    assert sweep(read_study(study_file(operations={"settle_seconds": 3600}))) == {}
    shutil.copy(folder / "inbox" / "a.csv", folder / "inbox" / "again.csv")
    assert sweep(study) == {"again.csv": "repeat", "late.csv": "scored"}
    assert sweep(study) == {}
    assert scores(folder)["id"].tolist() == [*cohort(0)["id"], *cohort(2)["id"]]
    assert (scores(folder)["probability"] == 1).all()

    bad, reason = sorted((folder / "store" / "rejected").iterdir())
    assert (len(pd.read_csv(bad)), '"age"' in reason.read_text(), (folder / "inbox" / "bad.csv").exists()) == (
        40,
        True,
        False,
    )
    record = Store(folder / "store").read("scored", f"{storage.digest(folder / 'inbox' / 'a.csv')}.json")
    assert record["bundle_hash"] == load(folder / "store" / "bundles" / "first").manifest["hash"]
    assert (len(record["utility_hash"]), record["rows"], len(record["drift"])) == (64, 40, 5)


def with_rule(rule):
    return {"name": "cohort", "expectations": [rule]}


@pytest.mark.parametrize(
    ("keys", "suite", "message"),
    [
        ({"utility": "y - agee"}, None, "agee"),
        ({"utility": {"Mail": "y"}}, None, "no arm"),
        ({"utility": "log(y - 12)"}, None, "must be finite"),
        ({"reading": {"encoding": "utf-16"}}, None, "a.csv"),
        ({}, with_rule({"type": "expect_wonders", "kwargs": {}}), "is not valid"),
        ({}, with_rule({"type": "expect_column_to_exist", "kwargs": {"column": "agee"}}), "agee"),
    ],
)
def test_a_slip_of_ours_leaves_a_file_for_the_run_after_it_is_mended(folder, study_file, keys, suite, message):
    rules = folder / "store" / "bundles" / "first" / "expectations.json"
    sound = rules.read_bytes()
    rules.write_bytes(json.dumps(suite).encode() if suite else sound)
    cohort(0).to_csv(folder / "inbox" / "a.csv", index=False)
    with pytest.raises(InputError, match=message):
        sweep(read_study(study_file(**keys)))
    rules.write_bytes(sound)
    assert sweep(read_study(study_file())) == {"a.csv": "scored"}


def test_a_file_is_blamed_for_what_another_table_can_do(folder, study_file):
    cohort(0).to_csv(folder / "inbox" / "a.csv", index=False)
    assert sweep(read_study(study_file(shop().assign(price=1), utility="y - price"))) == {"a.csv": "rejected"}

    study = read_study(study_file(utility="y - price"))  # now only cohorts have the column
    cohort(1).assign(price=1).to_csv(folder / "inbox" / "b.csv", index=False)
    cohort(2).to_csv(folder / "inbox" / "c.csv", index=False)
    assert sweep(study) == {"b.csv": "scored", "c.csv": "rejected"}


@pytest.mark.parametrize(
    ("keys", "table", "why"),
    [
        ({}, shop().replace({"arm": {"E-Mail": "call"}}), 'decide on "E-Mail"'),
        ({}, shop().drop(columns="income"), 'uses "income"'),
        ({"ignore": ["income"]}, shop(), 'uses "income"'),
        ({"ignore": ["income"], "table": "out-of-reach.csv"}, shop(), 'uses "income"'),
        ({"covariates": ["age"]}, shop(), '"income"'),
    ],
)
def test_files_wait_while_the_study_does_not_allow_the_bundle(folder, study_file, keys, table, why):
    cohort(0).drop(columns="income").to_csv(folder / "inbox" / "a.csv", index=False)
    file = study_file(table)
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | keys))
    with pytest.raises(InputError, match=f"{why}.*Run ccn retrain"):
        sweep(read_study(file))
    assert [path.name for path in (folder / "inbox").iterdir()] == ["a.csv"]
    assert not (folder / "scores").exists()
    assert not (folder / "store" / "rejected").exists()


@pytest.mark.parametrize(("moment", "was_delivered"), [("/decisions/", False), ("/scores/", False), ("/scored/", True)])
def test_after_a_kill_what_is_delivered_follows_the_study_as_it_stands(folder, study_file, moment, was_delivered):
    cohort(0).to_csv(folder / "inbox" / "a.csv", index=False)
    killed(read_study(study_file()), moment)
    assert sweep(read_study(study_file(eligible="age < 0"))) == {"a.csv": "scored"}
    (record,) = Store(folder / "store").records("scored")
    assert (scores(folder)["decision"] == "E-Mail").any() == was_delivered
    assert record["decisions"]["E-Mail"] == (scores(folder)["decision"] == "E-Mail").sum()


def test_a_store_follows_its_study_file_through_edits_and_rollbacks(folder, study_file, shop_bundle):
    store = Store(folder / "store")
    shutil.copytree(shop_bundle, store.path("bundles", "second"))
    store.promote("second", store.head())
    sweep(read_study(study_file(utility={"E-Mail": "y - 50"})))
    copy = folder / "store" / "bundles" / "second" / "policy.json"
    assert load(copy.parent).policy.utility == {"E-Mail": "y - 50"}

    copy.write_text("{broken")
    assert load(folder / "store").policy.utility == {"E-Mail": "y - 50"}
    file = study_file(eligible="age > 60")
    assert str(load(folder / "store").policy) == "eligible age > 60"

    sweep(read_study(file))
    file.unlink()
    assert (store.roll_back(), str(load(folder / "store").policy)) == ("first", "eligible age > 60")
    study_file(operations={"store": "elsewhere"})
    assert str(load(folder / "store").policy) == "eligible age > 60"


def test_odd_names_are_scored(folder, study_file):
    names = [os.fsdecode(b"caf\xe9.csv"), "é" * 125 + ".csv", "a::b\n[1]*.csv"]
    for number, name in enumerate(names):
        (folder / "inbox" / name).write_text(cohort(number).to_csv(index=False))
    (folder / "inbox" / "loop.csv").symlink_to("loop.csv")
    study = read_study(study_file())
    assert sweep(study) == dict.fromkeys(names, "scored")
    assert (sweep(study), len(scores(folder))) == ({}, 120)


def test_nothing_kept_of_a_private_file_is_open_to_others(folder, study_file):
    sweep(read_study(study_file()))  # which notes the study's policy
    before = open_to_others(folder / "store")
    for name, rows in {"a.csv": cohort(0), "bad.csv": cohort(1).assign(age="secret")}.items():
        rows.to_csv(folder / "inbox" / name, index=False)
        (folder / "inbox" / name).chmod(0o600)
    assert sweep(read_study(study_file())) == {"a.csv": "scored", "bad.csv": "rejected"}
    assert set(open_to_others(folder / "store")) == set(before)
    assert open_to_others(folder / "scores") == []


def test_overlapping_runs_neither_lose_nor_repeat(folder, study_file):
    study = read_study(study_file())
    for number in range(4):
        cohort(number).to_csv(folder / "inbox" / f"{number}.csv", index=False)
    with ThreadPoolExecutor(3) as pool:
        statuses = [status for run in pool.map(sweep, [study] * 3) for status in run.values()]
    assert (statuses + list(sweep(study).values())).count("scored") == 4
    assert len(scores(folder)) == scores(folder)["id"].nunique() == 160


def killed(study, moment):
    """Sweeps in a process that dies by kill -9, just before its first rename or link onto a path with this text."""

    def die(event, arguments):
        if event in ("os.rename", "os.link") and moment in str(arguments[1]):
            os.kill(os.getpid(), 9)

    process = multiprocessing.get_context("fork").Process(target=lambda: sys.addaudithook(die) or sweep(study))
    process.start()
    process.join()
    assert process.exitcode == -9


@pytest.mark.slow
def test_kills_in_scoring_lose_nothing_and_hold_up_no_other_file(folder, study_file, shop_bundle):
    study = read_study(study_file())
    store = Store(folder / "store")
    cohort(0).to_csv(folder / "inbox" / "a.csv", index=False)
    killed(study, "/scores/")
    assert storage.names_in(folder / "scores") == []
    killed(study, "/scored/")
    shutil.copytree(shop_bundle, store.path("bundles", "second"))
    store.promote("second", store.head())
    cohort(1).to_csv(folder / "inbox" / "b.csv", index=False)
    assert list(sweep(study).items()) == [("b.csv", "scored"), ("a.csv", "scored")]
    bundles = {record["file"]: record["bundle"] for record in store.records("scored")}
    assert bundles == {"a.csv": "first", "b.csv": "second"}
    assert len(scores(folder)) == 80
    assert not list(folder.rglob(".partial-*"))


@pytest.mark.slow
def test_a_full_disk_sets_nothing_aside_and_the_next_run_finishes(folder, study_file):
    (folder / "scores").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", folder / "scores"], capture_output=True
    ).returncode:
        pytest.skip("a small disk needs the right to mount one")
    study = read_study(study_file())
    cohort(0, rows=900).to_csv(folder / "inbox" / "a.csv", index=False)
    try:
        with pytest.raises(OSError, match="No space left"):
            sweep(study)
        assert not list((folder / "scores").iterdir())
    finally:
        subprocess.run(["umount", folder / "scores"], check=True)
    assert sweep(study) == {"a.csv": "scored"}


@pytest.mark.parametrize("explore", [0, 0.4])
def test_outcomes_are_reviewed_and_compared_only_with_overlap(folder, study_file, explore):
    study = read_study(study_file(operations={"explore": explore, "outcomes": "outcomes.csv"}))
    people = pd.concat([cohort(0, 700), cohort(1, 700)], ignore_index=True)
    people[:700].to_csv(folder / "inbox" / "a.csv", index=False, sep=";", decimal=",")
    people[700:].to_parquet(folder / "inbox" / "b.parquet")
    sweep(study)
    lift = np.where(people["age"] > 45, 2, -2)
    y = 10 + 0.05 * people["age"] + (people["region"] == "North") + np.random.default_rng(0).normal(size=1400)
    outcomes = people[["id"]].assign(spend=y + lift * (scores(folder)["decision"] == "E-Mail").to_numpy())
    outcomes.sample(1300, random_state=0).to_csv(folder / "outcomes.csv", index=False)

    shutil.rmtree(folder / "scores")
    (found,) = monitoring.review(study)
    assert (found["rows"], found["calibration"]["calibrated"]) == (1300, True)
    assert found["realised_value"]["estimate"] == pytest.approx(found["predicted_value"], abs=0.2)
    if explore:
        assert found["comparison"]["advantage_over"]["control"]["estimate"] == pytest.approx(
            np.maximum(lift, 0).mean(), abs=0.2
        )
    else:
        assert (found["comparison"], "no overlap" in monitoring.summary([found])[0]["advantage"]) == (None, True)


def test_a_review_holds_every_policy_to_eligibility_and_sees_risk(folder, study_file):
    keys = {"utility": "cvar(y, 0.5)", "eligible": {"E-Mail": 'region != "North"'}, "reasons": 1, "budget": 900}
    study = read_study(study_file(**keys, operations={"explore": 0.8, "outcomes": "outcomes.csv"}))
    people = cohort(0, 900)
    people.to_csv(folder / "inbox" / "a.csv", index=False)
    sweep(study)
    mailed = (scores(folder)["decision"] == "E-Mail").to_numpy()
    north = (people["region"] == "North").to_numpy()
    lift = np.where(people["age"] > 45, 2, -2)
    assert not mailed[north].any()
    mean = 10 + 0.05 * people["age"] + north + lift * mailed
    people[["id"]].assign(spend=mean + np.random.default_rng(0).normal(size=900)).to_csv(
        folder / "outcomes.csv", index=False
    )

    (found,) = monitoring.review(study)
    lower_half = np.sqrt(2 / np.pi)  # how far a standard normal's lower half lies below its mean
    assert found["realised_value"]["estimate"] == pytest.approx(mean.mean() - lower_half, abs=0.2)
    leads = found["comparison"]["advantage_over"]
    assert leads["control"]["estimate"] == pytest.approx((np.maximum(lift, 0) * ~north).mean(), abs=0.25)
    assert leads["E-Mail"]["estimate"] == pytest.approx((np.maximum(-lift, 0) * ~north).mean(), abs=0.25)


def test_a_store_of_format_1_is_reviewed_whatever_has_become_of_its_scores(tmp_path, study_file):
    shutil.copytree(HERE / "format-1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(HERE.parent / "bundle" / "format-2" / "bundle", tmp_path / "store" / "bundles" / "first")
    store = Store(tmp_path / "store")
    study = read_study(study_file(operations={"outcomes": "outcomes.csv"}))
    assert (store.current(), [record["rows"] for record in store.records("scored")]) == ("first", [60])
    (path,) = (tmp_path / "scores").iterdir()
    delivered = scores(tmp_path)
    y = 12 + 3 * (delivered["decision"] == delivered["recommended"]) + np.arange(60) % 2
    delivered[["id"]].assign(spend=y).to_csv(tmp_path / "outcomes.csv", index=False)

    def advantage():
        (found,) = monitoring.review(study)
        return found["comparison"]["advantage_over_current_practice"]["estimate"]

    assert (first := advantage()) > 0.3
    for changed in (delivered.sort_values("gain"), delivered[:40], delivered.drop(columns="id")[::-1]):
        changed.to_csv(path, index=False)
        assert advantage() == pytest.approx(first)
    path.unlink()
    assert advantage() == pytest.approx(first)

    (record,) = (tmp_path / "store" / "scored").iterdir()
    record.write_text(record.read_text().replace('"seed": 0', '"seed": 1'))
    with pytest.raises(InputError, match="Put the file back"):
        advantage()


def test_ids_that_look_like_formulas_are_reviewed(folder, study_file):
    study = read_study(study_file(operations={"outcomes": "outcomes.csv"}))
    people = cohort(0).assign(id=[f"+1 555 {at}" for at in range(40)])
    people.to_csv(folder / "inbox" / "a.csv", index=False)
    sweep(study)
    people[["id"]].assign(spend=np.arange(40)).to_csv(folder / "outcomes.csv", index=False)
    assert monitoring.review(study)[0]["rows"] == 40


def test_a_folder_of_parts_is_a_cohort(folder, study_file):
    study = read_study(study_file(operations={"outcomes": "outcomes.csv"}))
    people = cohort(0)
    for name, table in (("march", people), ("bad", people.drop(columns="age")), ("busy/_temporary", people)):
        table.to_parquet(folder / "inbox" / name, partition_cols=["region"])
    (folder / "inbox" / "done").mkdir()
    people.to_csv(folder / "inbox" / "done" / "old.csv")
    assert sweep(study) == {"bad": "rejected", "march": "scored"}
    assert (sweep(study), sorted(scores(folder)["id"])) == ({}, people["id"].tolist())
    assert (folder / "inbox" / "bad").exists()
    people[["id"]].assign(spend=np.arange(40)).to_csv(folder / "outcomes.csv", index=False)
    assert monitoring.review(study)[0]["rows"] == 40
