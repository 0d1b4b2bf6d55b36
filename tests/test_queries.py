"""Databases in place of files: in the commands, the flows, a study file and the inbox."""

import json
import shutil

import pandas as pd
import pytest
import yaml
from databases import PASSWORD
from processes import listed, open_to_others, train_in_threads, ungate, without_reports
from studies import shop

from ccn_tasks import InputError, load, storage
from ccn_tasks.operations import due, inbox, monitoring
from ccn_tasks.operations.store import Store
from ccn_tasks.pipeline.plans import make_plan
from ccn_tasks.study import read_study

pytestmark = pytest.mark.xdist_group("prefect")  # so that one worker starts each server
PEOPLE = shop(60, seed=1, start=9970)
COHORT = PEOPLE.drop(columns=["arm", "spend"])
ROLES = {"treatment": "arm", "outcome": "spend", "id": "id", "settings": {"steps": 20, "members": 2}}
TRIAL = "SELECT * FROM trial ORDER BY id"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(tmp_path, shop_bundle):
    shutil.copytree(shop_bundle, tmp_path / "store" / "bundles" / "first")
    Store(tmp_path / "store").promote("first", None)
    return Store(tmp_path / "store")


def write_study(url, **keys):
    storage.write_text("study.yaml", yaml.safe_dump({"table": url, "query": TRIAL} | ROLES | keys))
    return read_study("study.yaml")


def sweep(study):
    return [inbox.score_arrival(study, arrival)["status"] for arrival in inbox.arrivals(study)]


def holding_the_password(folder):
    return [path for path in storage.files_in(folder) if PASSWORD.encode() in path.read_bytes()]


def test_a_command_scores_a_query_into_a_table_as_python_decides(database, shop_bundle, ccn):
    database.put("people", COHORT)
    command = ["score", shop_bundle, database.url, "--query", "SELECT * FROM people", "-o", database.url]
    assert PASSWORD not in ccn(*command, "--into", "scores", "--budget", 10)
    expected = load(shop_bundle).decide(COHORT, budget=10).astype({"decision": "str"})
    pd.testing.assert_frame_equal(database.get("scores"), expected, check_dtype=False, check_column_type=False)
    assert "not a table of such scores" in ccn(*command, "--into", "people", fails=True)
    assert "needs the option --into" in ccn(*command, fails=True)
    database.run("UPDATE people SET age = NULL WHERE id = '10020'")
    assert "row" in ccn(*command, "--into", "scores", "--utility", "y - age", fails=True)
    assert database.get("scores")["cost"].sum() == 10


def test_a_bundle_fitted_on_a_query_is_private_and_has_no_password(postgresql, ccn, tmp_path):
    postgresql.put("trial", shop(200))
    roles = ["--treatment", "arm", "--outcome", "spend", "--id", "id", "--steps", 20, "--members", 2]
    assert "Rows: 200" in ccn("fit", postgresql.url, "--query", TRIAL, *roles, "-o", "bundle")
    assert open_to_others(tmp_path / "bundle") == holding_the_password(tmp_path / "bundle") == []


def test_a_studys_locations_default_to_the_database_of_its_table(tmp_path):
    operations = {"inbox_query": "SELECT 2", "into": "scores", "outcomes": "outcomes.csv"}
    study = write_study("sqlite:///shop.db", cohort_query="SELECT 1", operations=operations)
    url = f"sqlite:///{tmp_path}/shop.db"
    assert {study.table, study.cohort, study.operations.inbox, study.operations.scores} == {url}
    assert (study.cohort.sql, study.operations.inbox.sql, study.operations.scores.name) == (
        "SELECT 1",
        "SELECT 2",
        "scores",
    )
    assert study.operations.outcomes == str(tmp_path / "outcomes.csv")
    assert make_plan("study.yaml", table="sqlite:///other.db").table.sql == TRIAL
    assert vars(make_plan("study.yaml", query="SELECT 3").table) == {"url": url, "sql": "SELECT 3"}
    assert make_plan("study.yaml", table="shop.csv").table == "shop.csv"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"query": None}, 'needs the option "query"'),
        ({"table": "shop.csv"}, '"query" needs a database'),
        ({"operations": {"scores": "sqlite:///shop.db"}}, 'needs the option "into"'),
        ({"operations": {"inbox": "inbox", "inbox_query": "SELECT 1"}}, '"inbox_query" needs a database'),
    ],
)
def test_a_database_and_its_companion_key_come_together(keys, message):
    with pytest.raises(InputError, match=message):
        write_study("sqlite:///shop.db", **keys)


def test_an_inbox_query_is_scored_once_for_each_set_of_rows_and_reviewed(database, store, tmp_path):
    database.put("trial", shop(200))
    database.put("due", COHORT[:0])
    database.put("spending", PEOPLE[["id", "spend"]][:0])

    def study(order="id"):
        queries = {"inbox_query": f"SELECT * FROM due ORDER BY {order}", "outcomes_query": "SELECT * FROM spending"}
        return write_study(database.url, operations=queries | {"into": "scores"})

    assert (sweep(study()), monitoring.review(study())) == (["empty"], [])
    database.put("due", COHORT[:40], if_exists="replace")
    assert sweep(study()) + sweep(study()) + sweep(study("age")) == ["scored", "unchanged", "unchanged"]
    database.put("due", COHORT.assign(age="secret"), if_exists="replace")
    assert sweep(study()) + sweep(study()) == ["rejected", "unchanged"]
    database.put("due", COHORT[40:], if_exists="replace")
    assert sweep(study()) == ["scored"]

    scores = database.get("scores")
    assert scores["id"].tolist() == COHORT["id"].tolist()
    assert scores["decision"].tolist() == store.load().decide(COHORT)["decision"].tolist()
    assert set(scores["cohort"]) == set(storage.names_in(store.path("cohorts")))
    database.put("spending", PEOPLE[["id", "spend"]], if_exists="replace")
    assert [review["rows"] for review in monitoring.review(study())] == [60]
    assert holding_the_password(tmp_path / "store") == []
    assert [path for path in open_to_others(tmp_path / "store") if path.suffix == ".parquet"] == []


def decided(database):
    """The ids of each cohort in the table of scores, in the order of scoring."""
    return [sorted(ids) for _, ids in database.get("scores").fillna({"id": ""}).groupby("scored_at")["id"]]


def test_an_inbox_query_decides_again_only_for_people_whose_rows_changed(sqlite, store):
    def after(*changes, select="*"):
        sqlite.run(*changes)
        operations = {"inbox_query": f"SELECT {select} FROM due", "into": "scores"}
        return sweep(write_study(sqlite.url, operations=operations, budget=10))

    sqlite.put("trial", shop(200))
    sqlite.put("due", COHORT.assign(points=10**15))
    assert after() == ["scored"]
    assert after("UPDATE due SET points = 0.5 WHERE id = '10000'") == ["scored"]  # the column becomes floats
    assert sqlite.get("scores")["cost"].sum() <= 11
    for points in (10**15, 0.5):  # a row that changes back is due again
        assert after(f"UPDATE due SET points = {points} WHERE id = '10000'") == ["scored"]
    assert after("CREATE TABLE away AS SELECT * FROM due", "DELETE FROM due") == ["empty"]
    assert after("INSERT INTO due SELECT * FROM away", select="NULL AS note, *") == ["unchanged"]
    storage.remove(store.path(due.LEDGER))  # a store that version 0.3.0 wrote has none
    assert after() == ["unchanged"]
    second_row = "INSERT INTO due SELECT * FROM away WHERE id = '10001'"
    assert after(second_row, "UPDATE due SET id = NULL WHERE id = '10002'") + after() == ["scored", "unchanged"]
    assert after(select="*, '2031-01' AS month") == ["scored"]
    first, *middle, last = decided(sqlite)
    assert (len(first), middle, len(last)) == (60, [["10000"]] * 3 + [["", "10001", "10001"]], 61)


def test_an_inbox_query_with_no_id_is_scored_whole(sqlite, store):
    sqlite.put("trial", shop(200))
    sqlite.put("due", COHORT.drop(columns="id")[:20])
    study = write_study(sqlite.url, operations={"inbox_query": "SELECT * FROM due", "into": "scores"})
    assert sweep(study) + sweep(study) == ["scored", "unchanged"]
    sqlite.run("UPDATE due SET age = 99 WHERE rowid = 1")
    assert (sweep(study), len(sqlite.get("scores"))) == (["scored"], 40)


def test_people_whose_scores_were_delivered_before_a_crash_are_not_decided_again(sqlite, store, monkeypatch):
    def die(*_, **__):
        raise KeyboardInterrupt

    sqlite.put("trial", shop(200))
    sqlite.put("due", COHORT)
    study = write_study(sqlite.url, operations={"inbox_query": "SELECT * FROM due", "into": "scores"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "copy", die)
        sweep(study)
    sqlite.run("UPDATE due SET age = 99 WHERE id = '10000'")
    assert sweep(study) + sweep(study) == ["scored", "unchanged"]
    assert decided(sqlite) == [COHORT["id"].tolist(), ["10000"]]
    assert storage.names_in(store.path(inbox.PENDING)) == []


def test_an_inbox_keeps_writing_to_its_table_when_the_policy_gains_a_cost(postgresql, store):
    postgresql.put("trial", shop(200))
    for rows, policy in ((COHORT[:30], {}), (COHORT[30:], {"cost": "0.25", "budget": 1})):
        postgresql.put("due", rows, if_exists="replace")
        operations = {"inbox_query": "SELECT * FROM due", "into": "scores"}
        assert sweep(write_study(postgresql.url, operations=operations, **policy)) == ["scored"]
    assert set(postgresql.get("scores")["cost"]) == {0, 0.25, 1}


@pytest.mark.parametrize("key", ["table", "cohort", "tracking_uri"])
def test_a_mistyped_address_in_a_study_is_not_repeated(key):
    keys = {key: f"postgresql:/me:{PASSWORD}@/shop"}
    with pytest.raises(InputError, match="must be like") as error:
        write_study("sqlite:///shop.db", **({"operations": keys} if key == "tracking_uri" else keys))
    assert PASSWORD not in str(error.value)


@pytest.mark.slow
def test_a_run_that_hangs_is_stopped_at_the_studys_limit(postgresql, store, prefect_server, ccn):
    slow = "SELECT pg_sleep(30)"
    operations = {"inbox_query": slow, "score_timeout": "1s", "retrain_timeout": "1s"}
    write_study(postgresql.url, query=slow, operations=operations)
    assert "stopped after 1s, which is operations.score_timeout" in ccn("inbox", fails=True)
    assert "stopped after 1s, which is operations.retrain_timeout" in ccn("retrain", fails=True)
    assert "PgSleep" not in set(pd.read_sql("SELECT wait_event FROM pg_stat_activity", postgresql.engine)["wait_event"])
    with pytest.raises(InputError, match="must be a duration"):
        write_study(postgresql.url, operations={"score_timeout": "soon"})


@pytest.mark.parametrize(("dies_in", "mailed"), [("delivery.deliver", False), ("storage.copy", True)])
def test_a_cohort_is_in_the_table_once_and_delivered_scores_stand(database, store, monkeypatch, dies_in, mailed):
    def die(*_, **__):
        raise KeyboardInterrupt

    database.put("trial", shop(200))
    database.put("due", COHORT)
    operations = {"inbox_query": "SELECT * FROM due", "into": "scores"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"ccn_tasks.operations.inbox.{dies_in}", die)
        sweep(write_study(database.url, operations=operations))
    assert sweep(write_study(database.url, operations=operations, eligible="age < 0")) == ["scored"]
    scores = database.get("scores")
    assert (len(scores), "E-Mail" in set(scores["decision"])) == (60, mailed)


@pytest.mark.slow
def test_the_flows_read_and_write_a_database_and_tell_no_one_its_password(
    postgresql, prefect_server, ccn, tmp_path, monkeypatch
):
    from ccn_tasks.flows.scoring import score

    ungate(monkeypatch)
    without_reports(monkeypatch)
    train_in_threads(monkeypatch)
    postgresql.put("trial", shop(200))
    postgresql.put("due", COHORT)
    monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
    due = "SELECT * FROM due"
    url = postgresql.url.replace(PASSWORD, "${SHOP_PASSWORD}")
    write_study(url, cohort_query=due, operations={"inbox_query": due, "into": "delivered"})

    printed = ccn("run", "study.yaml", "--table", postgresql.url, "-o", "run")
    assert len(pd.read_csv("run/scores.csv")) == 60
    printed += ccn("retrain") + ccn("inbox")
    assert "unchanged" in ccn("retrain")
    assert load("store").manifest["data_hash"] == storage.digest(tmp_path / "run" / "snapshots" / "table.parquet")
    score("store", postgresql.url, postgresql.url, query=due, into="scores")
    assert postgresql.get("scores")["decision"].equals(postgresql.get("delivered")["decision"])
    with pytest.raises(InputError, match="must be like"):
        score("store", f"jdbc:{postgresql.url}", "scores.csv", query=due)

    told = [listed(prefect_server, kind) for kind in ("flow_runs", "task_runs", "artifacts", "logs")]
    assert PASSWORD not in printed + json.dumps(told)
    assert holding_the_password(tmp_path) == open_to_others(tmp_path / "run") == []
