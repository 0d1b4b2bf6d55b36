import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from processes import free_port, listening, running, wait_for
from studies import shop

from ccn_tasks import InputError, load, storage
from ccn_tasks.operations import inbox, monitoring
from ccn_tasks.operations.promotion import retrain
from ccn_tasks.operations.store import Store
from ccn_tasks.study import read_study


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
    for number, name in enumerate(["a.csv", "b.csv.part", "open.csv"]):
        cohort(number).to_csv(folder / "inbox" / name, index=False)
    cohort(3).assign(age="secret").to_csv(folder / "inbox" / "bad.csv", index=False)
    with (folder / "inbox" / "open.csv").open("a"):
        assert sweep(study) == {"a.csv": "scored", "bad.csv": "rejected"}
    assert sweep(read_study(study_file(operations={"settle_seconds": 3600}))) == {}
    shutil.copy(folder / "inbox" / "a.csv", folder / "inbox" / "again.csv")
    assert sweep(study) == {"again.csv": "repeat", "open.csv": "scored"}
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


def test_a_broken_suite_is_no_reason_to_set_a_file_aside(folder, study_file):
    suite = {"name": "cohort", "expectations": [{"type": "expect_wonders", "kwargs": {}}]}
    (folder / "store" / "bundles" / "first" / "expectations.json").write_text(json.dumps(suite))
    cohort(0).to_csv(folder / "inbox" / "a.csv", index=False)
    with pytest.raises(InputError, match="is not valid"):
        sweep(read_study(study_file()))
    assert (folder / "inbox" / "a.csv").exists()


def test_overlapping_runs_neither_lose_nor_repeat(folder, study_file):
    study = read_study(study_file())
    for number in range(6):
        cohort(number).to_csv(folder / "inbox" / f"{number}.csv", index=False)
    with ThreadPoolExecutor(3) as pool:
        statuses = [status for run in pool.map(sweep, [study] * 3) for status in run.values()]
    assert (statuses + list(sweep(study).values())).count("scored") == 6
    assert len(scores(folder)) == scores(folder)["id"].nunique() == 240


# Dies as if by kill -9, just before the first rename or link onto a path that holds the given text.
DYING = """
import os, sys
def die(event, arguments):
    if event in ("os.rename", "os.link") and sys.argv[2] in str(arguments[1]):
        os.kill(os.getpid(), 9)
sys.addaudithook(die)
from ccn_tasks.operations import inbox, promotion
from ccn_tasks.study import read_study
study = read_study(sys.argv[1])
promotion.retrain(study) if sys.argv[3] == "retrain" else [inbox.score_arrival(study, a) for a in inbox.arrivals(study)]
"""


def killed(path, moment, work):
    assert subprocess.run([sys.executable, "-c", DYING, path, moment, work]).returncode == -9


def test_kills_in_export_promotion_and_scoring_lose_nothing(study_file, tmp_path, shop_bundle):
    path, store = study_file(), Store(tmp_path / "store")
    for moment, promoted in (("/bundles/", False), ("/history/", False), ("/attempts/", True)):
        killed(path, moment, "retrain")
        assert (store.head() is not None) == promoted
    first = retrain(read_study(path))["bundle"]
    assert [entry["bundle"] for entry in store.records("history")] == [first]

    (tmp_path / "inbox").mkdir()
    cohort(0).to_csv(tmp_path / "inbox" / "a.csv", index=False)
    killed(path, "/scores/", "score")
    assert storage.names_in(tmp_path / "scores") == []
    killed(path, "/scored/", "score")
    shutil.copytree(shop_bundle, store.path("bundles", "second"))
    store.promote("second", store.head())
    assert sweep(read_study(path)) == {"a.csv": "scored"}
    assert [record["bundle"] for record in store.records("scored")] == [first]
    assert len(scores(tmp_path)) == 40
    assert not list(tmp_path.rglob(".partial-*"))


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

    (found,) = monitoring.review(study)
    assert (found["rows"], found["calibration"]["calibrated"]) == (1300, True)
    assert found["realised_value"]["estimate"] == pytest.approx(found["predicted_value"], abs=0.2)
    if explore:
        assert found["comparison"]["advantage_over"]["control"]["estimate"] == pytest.approx(
            np.maximum(lift, 0).mean(), abs=0.2
        )
    else:
        assert (found["comparison"], "no overlap" in monitoring.summary([found])[0]["advantage"]) == (None, True)


def test_a_store_of_format_1_still_opens():
    store = Store(Path(__file__).parent / "format-1")
    assert store.current() == "first"
    assert [record["rows"] for record in store.records("scored")] == [20]


def test_everything_works_on_s3(study_file, monkeypatch, ccn):
    port = free_port()
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with running("moto_server", "-H", "127.0.0.1", "-p", port, stderr=subprocess.DEVNULL, env=os.environ):
        wait_for(lambda: listening(port))
        (s3 := fsspec.filesystem("s3")).mkdir("shop")
        s3.put_file(str(path := study_file()), "shop/study.yaml")
        s3.put_file(str(path.with_name("shop.csv")), "shop/shop.csv")
        s3.pipe({"shop/inbox/a.csv": cohort(0).to_csv(index=False).encode(), "shop/inbox/bad.csv": b"x\n1\n"})
        study, store = read_study("s3://shop/study.yaml"), Store("s3://shop/store")
        assert retrain(study)["outcome"] == "promoted"
        assert sweep(study) == {"a.csv": "scored", "bad.csv": "rejected"}
        assert sweep(study) == {}
        assert not store.add({}, "history", "00000001.json")
        assert json.loads(s3.cat("shop/store/history/00000001.json"))["action"] == "promote"
        ccn("score", store.path("bundles", store.current()), "s3://shop/inbox/a.csv", "-o", "s3://shop/out.parquet")
        assert pd.read_parquet("shop/out.parquet", filesystem=s3)["id"].tolist() == cohort(0)["id"].tolist()
