"""Reading queries and writing scores, on SQLite, DuckDB, and real PostgreSQL and MariaDB servers."""

import pickle
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from databases import PASSWORD, Database
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from studies import shop

from ccn_tasks import InputError, load, read_table, storage, write_scores
from ccn_tasks.data.files.sql import backends, snapshots
from ccn_tasks.data.files.sql import postgresql as copying
from ccn_tasks.data.files.sql.locations import Query, Table, without_password
from ccn_tasks.data.files.sql.scores import Delivery, scores_writer
from ccn_tasks.data.files.writing import table_writer

pytestmark = pytest.mark.xdist_group("prefect")  # so that one worker starts the one server


def scores(rows=3, **more):
    table = {"id": [f"{at:03}" for at in range(rows)], "decision": "E-Mail", "gain": np.arange(rows) / 3}
    return pd.DataFrame(table | {"supported": True} | more)


def stored(database, sql):
    with snapshots.snapshot(Query(database.url, sql)) as path:
        return pd.read_parquet(path, dtype_backend="pyarrow")


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(backends, "BATCH_CELLS", 50)
    monkeypatch.setattr(copying, "BATCH_BYTES", 500)


def test_a_query_reads_as_the_same_rows_in_a_file_do(database, tmp_path, small_batches):
    database.put("people", shop(200))
    shop(200).to_csv(tmp_path / "people.csv", index=False)
    from_query = read_table(database.url, query="SELECT * FROM people ORDER BY id").reset_index(drop=True)
    from_file = read_table(tmp_path / "people.csv").reset_index(drop=True)
    pd.testing.assert_frame_equal(from_query, from_file, check_dtype=False, check_exact=True)


@pytest.mark.parametrize(
    "ending", ["", ";", " ;\n", " -- the end", "; -- the end\n", f" -- a;\n-- {'-' * 60}\nAND 1 = 1"]
)
def test_the_sql_reaches_the_database_as_it_was_typed(database, ending):
    table = read_table(database.url, query=f"SELECT 'a :b %s 5% ?;' AS \"100% :x\" WHERE 'ab' LIKE 'a%'{ending}")
    assert table.to_dict("list") == {"100% :x": ["a :b %s 5% ?;"]}


@pytest.mark.parametrize(
    ("sql", "value"),
    [
        ("SELECT 'a; -- b' AS x", "a; -- b"),
        (f"SELECT 'a' -- note;\n{'-' * 60}\nAS x", "a"),
        ("SELECT 'it''s;' AS x; /* ; */ ; -- it's over", "it's;"),
        (r"SELECT E'a\';b' AS x;", "a';b"),
        (r"SELECT name'a\' || ';' AS x;", "a\\;"),
        ("SELECT $q$a;$$;$q$ AS x;", "a;$$;"),
        ("SELECT /* a /* b; */ c; ' */ x$a$ AS x FROM (SELECT ';' AS x$a$) AS \";\";", ";"),
        ("SELECT chr(65279) || 'a' AS x", "\ufeffa"),
    ],
)
def test_only_a_closing_semicolon_ends_a_query_of_postgresql(postgresql, sql, value):
    assert stored(postgresql, sql)["x"].tolist() == [value]


def test_a_type_that_only_late_rows_show_holds_for_all(sqlite, small_batches):
    sqlite.run("CREATE TABLE t (late, wider, mixed, never)", *["INSERT INTO t VALUES (NULL, 1, 2, NULL)"] * 30)
    sqlite.run(f"INSERT INTO t VALUES ({2**62 + 1}, 1.5, 'two', NULL)")
    table = stored(sqlite, "SELECT * FROM t")
    assert table.iloc[-1, :3].tolist() == [2**62 + 1, 1.5, "two"]
    assert table.iloc[0, 1:3].tolist() == [1.0, "2"]
    assert table["never"].isna().all()


def test_the_types_of_postgresql_are_read_exactly_whatever_the_sessions_style(postgresql, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c DateStyle=German -c TimeZone=Asia/Kolkata -c extra_float_digits=0")
    cells = {
        "12345678901234567890123::numeric": 12345678901234567890123,
        "9007199254740993::numeric": 2**53 + 1,
        "-99999999999999999999999999999999999999::numeric": 1 - 10**38,
        "1e39::numeric": 1e39,
        "1e-45::numeric": 1e-45,
        "'1800-01-01 00:00+00'::timestamptz": datetime(1800, 1, 1, tzinfo=UTC),
        "'-infinity'::timestamptz": datetime(1, 1, 1, tzinfo=UTC),
        "12.50::numeric(8, 2)": 12.5,
        "0.1::float8 + 0.2::float8": 0.1 + 0.2,
        "'-Infinity'::float8": -np.inf,
        "0.1::float4": 0.1,
        "-7::int2": -7,
        "false": False,
        "'2024-02-01'::date": datetime(2024, 2, 1),
        "'2024-02-01 10:00:00.5+00'::timestamptz": datetime(2024, 2, 1, 10, 0, 0, 500_000, UTC),
        "''": "",
        "'007'": "007",
        "ARRAY[1, 2]": "{1,2}",
    }
    row = stored(postgresql, "SELECT " + ", ".join(f"{sql} AS c{at}" for at, sql in enumerate(cells))).iloc[0]
    assert row.tolist() == list(cells.values())
    gaps = stored(postgresql, "SELECT day::date FROM (VALUES ('infinity'), ('1999-12-31'), (NULL)) AS days (day)")
    assert pa.array(gaps["day"]).to_pylist() == [datetime(9999, 12, 31), datetime(1999, 12, 31), None]


@pytest.mark.parametrize("name", ["postgresql", "duckdb"])
def test_a_contract_that_never_ends_is_later_than_any_date(name, request, shop_bundle):
    (database := request.getfixturevalue(name)).put("people", shop(3))
    ends = "CASE id WHEN '00000' THEN 'infinity' WHEN '00001' THEN '-infinity' ELSE '2031-01-01' END::date"
    people = read_table(database.url, query=f"SELECT *, {ends} AS ends FROM people ORDER BY id")
    scores = load(shop_bundle).decide(people, eligible="ends > 2030-01-01")
    assert scores["eligible_E-Mail"].tolist() == [True, False, True]


def test_a_numeric_column_whose_late_rows_have_fractions_is_all_floats(postgresql, small_batches):
    table = stored(postgresql, "SELECT CASE WHEN n < 300 THEN n ELSE n + 0.5 END AS x FROM generate_series(1, 300) n")
    assert table["x"].tolist() == [*range(1, 300), 300.5]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    ids=st.lists(st.none() | st.text(st.sampled_from("a\"',;\\.N\n\r\t %é😀"), max_size=5), min_size=1, max_size=5),
    name=st.text(st.sampled_from("a\"';%:?()[] -é"), min_size=1, max_size=8),
    gain=st.none() | st.floats(allow_nan=False, allow_infinity=False),
)
def test_any_names_and_values_come_back_as_they_went_in(database, ids, name, gain):
    database.run(f"DROP TABLE IF EXISTS {database.quoted(name := name + 'z')}")  # MariaDB's may not end in a space
    written = scores(len(ids), **{f"mean_{name}": np.float64(gain)}).assign(id=pd.array(ids, "str"))
    write_scores(written, database.url, into=name)
    read = stored(database, f"SELECT * FROM {database.quoted(name)}")
    assert list(read) == list(written)
    assert pa.array(read["id"]).to_pylist() == ids
    assert pa.array(read[f"mean_{name}"]).to_pylist() == [gain] * len(ids)


def test_a_snapshot_is_private_and_changes_only_with_the_rows(database, tmp_path):
    database.put("people", shop(20))
    digests = []
    for change in ("SELECT 1", "SELECT 1", "UPDATE people SET age = 99 WHERE id = '00007'"):
        database.run(change)
        snapshots.saved(Query(database.url, "SELECT * FROM people ORDER BY id"), path := tmp_path / "rows.parquet")
        digests.append(storage.digest(path))
    assert digests[0] == digests[1] != digests[2]
    assert not path.stat().st_mode & 0o077


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT * FROM nobody", "refused the query.*nobody"),
        ("SELECT * FROM people WHERE age < 0", "selects none"),
        ("SELECT age, age FROM people", "names must differ"),
        ("DELETE FROM people RETURNING *", "refused the query"),
        ("DROP TABLE people", "refused the query"),
        ("TRUNCATE TABLE people", "refused the query"),
        ("ALTER TABLE people DROP COLUMN age", "refused the query"),
        ("SELECT 1; DELETE FROM people", "refused the query|one statement"),
        ("COMMIT; DROP TABLE people", "refused the query|one statement"),
        (None, "needs the option query"),
    ],
)
def test_a_bad_query_is_explained_and_changes_nothing(database, sql, message):
    database.put("people", shop(5))
    with pytest.raises(InputError, match=message) as error:
        read_table(database.url, query=sql)
    assert PASSWORD not in str(error.value)
    assert database.get("people").shape == shop(5).shape


def test_a_bad_location_is_explained(tmp_path):
    for location, message in {
        f"sqlite:///{tmp_path}/missing.db": "no such file",
        f"duckdb:///{tmp_path}/missing.db": "no such file",
        tmp_path / "people.csv": "needs a database's URL",
        f"nosuchdialect://me:{PASSWORD}@/shop": "neither a file system nor",
        f"sqlite://me:{PASSWORD}@/shop?key={PASSWORD}": "no URL of its dialect",
        f"postgresql://me:a@{PASSWORD}@/shop?host={tmp_path}": "%40",
        f"postgresql://me:${{UNSET_PASSWORD}}@/shop?host={tmp_path}": "UNSET_PASSWORD, but that is not set",
    }.items():
        with pytest.raises(InputError, match=message) as error:
            read_table(location, query="SELECT 1")
        assert PASSWORD not in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "address",
    [
        "jdbc:postgresql://me:{password}@/shop?host={folder}",
        "jdbc:postgresql:///shop?host={folder}&password={password}",
        " postgresql://me:{password}@/shop?host={folder}",
        "postgresql:/me:{password}@/shop?host={folder}",
        "postgresql//me:{password}@/shop?host={folder}",
        "postgresql:///me:{password}@/shop?host={folder}",
        "postgresql://me:{password}/shop?host={folder}",
        "postgresql://me:a@/{password}@/shop?host={folder}",
        "postgresql:///shop;password={password}?host={folder}",
        "postgresql://me;{password}@/shop?host={folder}",
        "postgresql://me {password}@/shop?host={folder}",
        "postgresql://me/{password}@/shop?host={folder}",
        "postgresql://me?{password}@/shop?host={folder}",
        "postgresql://me;{password}/shop?host={folder}",
        "postgresql://me@{password}:/shop?host={folder}",
        "host={folder} user=me password={password}",
        "Server={folder};Uid=me;Pwd={password}",
    ],
)
def test_an_address_that_does_not_parse_is_never_repeated(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = address.format(password=PASSWORD, folder=tmp_path)
    for attempt in (
        lambda: read_table(address),
        lambda: read_table(address, query="SELECT 1"),
        lambda: write_scores(scores(), address),
        lambda: write_scores(scores(), address, into="scores"),
    ):
        with pytest.raises(InputError, match="database") as error:
            attempt()
        assert PASSWORD not in str(error.value)
    assert PASSWORD not in without_password(address)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "address",
    ["me@db-1.example:5432/shop", "[::1]:5432/my shop", "corp\\me@db\\sales/shop", "me%40corp@/shop"],
)
def test_an_unusual_address_still_parses(address):
    assert without_password(f"postgresql://{address}?password=a") == f"postgresql://{address}"
    assert PASSWORD not in without_password(f"postgresql://{address}?password=a@{PASSWORD}")


def test_a_password_typed_after_an_at_sign_is_never_repeated(postgresql, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "wrong")  # so that the server names the user
    assert without_password("postgresql://me@corp.example:a@db/shop") == "postgresql://me@db/shop"
    place = postgresql.url.rpartition("@")[2]
    with pytest.raises(ConnectionError, match=r"me@\*\*\*") as error:
        read_table(f"postgresql://me@{PASSWORD}@{place}", query="SELECT 1")
    assert PASSWORD not in str(error.value)


def test_a_file_whose_name_looks_like_a_login_is_still_a_file(tmp_path):
    write_scores(scores(), path := tmp_path / "10:30 me@work.csv")
    assert len(read_table(path.rename(path.with_suffix(".txt")))) == 3


def test_a_password_comes_from_the_environment_or_a_block(postgresql, prefect_server, monkeypatch):
    from prefect.blocks.system import Secret

    def read(password):
        return read_table(postgresql.url.replace(f":{PASSWORD}", password), query="SELECT 1 AS one")["one"].tolist()

    Secret(value=PASSWORD).save("shop-db", overwrite=True)
    monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
    assert read(":${SHOP_PASSWORD}") == read(":block:shop-db") == [1]
    with pytest.raises(InputError, match='none is named "other"'):
        read(":block:other")
    with pytest.raises(ConnectionError, match="authentication failed") as error:
        read(":not-the-one")
    assert "not-the-one" not in str(error.value)
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert read("") == [1]


def test_a_location_shows_no_password_and_keeps_it_between_processes():
    query = Query(f"postgresql://me:{PASSWORD}@db/shop?sslpassword={PASSWORD}", "SELECT 1")
    assert {str(query), f"{query}", repr(query).strip("'")} == {"postgresql://me@db/shop"}
    assert vars(pickle.loads(pickle.dumps(query))) == vars(query)


@pytest.mark.parametrize("row", [1, 2, 5000])
def test_a_query_that_fails_part_of_the_way_gives_no_rows(postgresql, row):
    with pytest.raises(InputError, match="division by zero"):
        read_table(postgresql.url, query=f"SELECT 1 / (n - {row}) AS x FROM generate_series(1, 6000) n")


def test_a_time_limit_stops_a_query_that_is_under_way(database):
    from ccn_tasks.operations.limits import time_limit

    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 900)"
    product = f"{numbers} SELECT max(a.i * b.i % c.i + d.i) AS x FROM n a, n b, n c, n d WHERE d.i < 9"
    sql = {"postgresql": "SELECT pg_sleep(30)", "mysql": "SELECT sleep(30)"}.get(database.name, product)
    start = time.monotonic()
    with pytest.raises(TimeoutError, match="stopped after 1s"), time_limit("1s", "the limit"):
        read_table(database.url, query=sql)
    assert time.monotonic() - start < 15


def test_a_lost_connection_is_a_fault_that_the_flows_retry(postgresql):
    sql = "SELECT CASE WHEN n = 500 THEN pg_terminate_backend(pg_backend_pid()) END FROM generate_series(1, 1000) n"
    with pytest.raises(ConnectionError):
        read_table(postgresql.url, query=sql)


@pytest.mark.parametrize("later", [scores(5), scores(5, uplift=1.0), scores(5).assign(id=range(5))])
def test_scores_replace_scores_whole_or_not_at_all(database, later):
    def interrupted(name):
        with pytest.raises(KeyboardInterrupt), table_writer(Table(database.url, name)) as write:
            write(later)
            raise KeyboardInterrupt

    write_scores(earlier := scores(mean_old=2.0), database.url, into="scores")
    interrupted("scores")
    interrupted("new")
    assert database.tables() == ["scores"]
    pd.testing.assert_frame_equal(database.get("scores"), earlier, check_column_type=False)
    write_scores(later, database.url, into="scores")
    kept = database.get("scores")
    assert kept["mean_old"].isna().all()
    pd.testing.assert_frame_equal(kept[list(later)], later.astype({"id": "str"}), check_column_type=False)


def test_a_write_that_the_database_refuses_keeps_the_earlier_scores(database):
    database.run("CREATE TABLE scores (id text, decision text, gain float8 CHECK (gain < 1), supported boolean)")
    write_scores(scores(2), database.url, into="scores")
    with pytest.raises(InputError, match="refused the scores"):
        write_scores(scores(9, uplift=1.0), database.url, into="scores")
    assert database.get("scores")["id"].tolist() == ["000", "001"]


def test_new_columns_and_empty_scores_keep_the_table_and_its_index(database):
    write_scores(scores(3).assign(id=range(3)), database.url, into="scores")
    database.run("CREATE UNIQUE INDEX mine ON scores (id)")
    write_scores(scores(0, uplift=1.0), database.url, into="scores")
    assert database.get("scores").shape == (0, 4)
    write_scores(scores(2, uplift=1.0).assign(id=["7", "8"]), database.url, into="scores")
    assert database.get("scores")[["id", "uplift"]].to_numpy().tolist() == [[7, 1], [8, 1]]
    with pytest.raises(InputError, match="refused the scores"):
        write_scores(scores(2).assign(id=7), database.url, into="scores")
    with pytest.raises(InputError, match='"id" in another type'):  # it would lose the zeros of 000
        write_scores(scores(2), database.url, into="scores")
    assert database.get("scores")["id"].tolist() == [7, 8]


@pytest.mark.parametrize("ids", [[2**53 + 1], ["007"]])
def test_empty_scores_do_not_settle_the_type_of_the_id(database, ids):
    write_scores(scores(0).astype({"id": float}), database.url, into="scores")
    assert database.get("scores").empty
    write_scores(scores(1).assign(id=ids), database.url, into="scores")
    assert database.get("scores")["id"].tolist() == ids


@pytest.mark.parametrize("ids", [[7], ["007"]])
def test_an_id_that_earlier_empty_scores_made_a_float_gets_its_own_type(database, ids):
    database.run("CREATE TABLE scores (id float8, decision text, gain float8, supported boolean)")
    write_scores(scores(1).assign(id=ids), database.url, into="scores")
    assert repr(database.get("scores")["id"].tolist()) == repr(ids)


def test_postgresql_keeps_the_owners_protections(postgresql):
    protections = """
        SELECT oid::int8, relrowsecurity, relhasindex, relacl, has_table_privilege('intern', oid, 'SELECT') AS open
        FROM pg_class WHERE relname = 'scores'"""
    postgresql.run("CREATE ROLE intern", "ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO intern")
    write_scores(scores(cost=1), postgresql.url, into="scores")
    postgresql.run(
        "REVOKE ALL ON scores FROM intern",
        "GRANT SELECT ON scores TO pg_monitor",
        "ALTER TABLE scores ENABLE ROW LEVEL SECURITY",
        "CREATE INDEX ON scores (id)",
    )
    before = stored(postgresql, protections)
    assert before[["relrowsecurity", "open"]].to_numpy().tolist() == [[True, False]]
    for later in (scores(0), scores(cost=0.25, uplift=1.0), scores()):
        write_scores(later, postgresql.url, into="scores")
        assert stored(postgresql, protections).equals(before)


def test_columns_are_widened_once_a_value_needs_it(database):
    def deliver(cohort, *batches):
        with scores_writer(Table(database.url, "scores"), delivery=Delivery(cohort, datetime.now(UTC))) as write:
            for batch in batches:
                write(pa.Table.from_pandas(batch))

    deliver("a", scores(1, decision=5, cost=1))  # the types that version 0.3.0 gave to whole doses and to no costs
    database.run("CREATE VIEW spent AS SELECT cost FROM scores")
    deliver("b", scores(1, decision=5.0, cost=0.0))
    database.run("DROP VIEW spent")
    deliver("c", scores(1, decision=5.0, cost=1.0), scores(1, decision=7.5, cost=0.25))
    kept = database.get("scores")[["decision", "cost"]]
    assert kept.to_numpy().tolist() == [[5, 1], [5, 0], [5, 1], [7.5, 0.25]]
    deliver("d", scores(1, decision="郵便", cost=1.0))
    assert database.get("scores")["decision"].tolist()[-2:] == ["7.5", "郵便"]


@pytest.mark.parametrize("name", ["sqlite", "postgresql", "mariadb"])
@pytest.mark.parametrize("constraint", ["NOT NULL", "CHECK (cost IS NOT NULL)"])
def test_widening_keeps_a_columns_constraints(name, constraint, request):
    database = request.getfixturevalue(name)
    database.run(f"CREATE TABLE scores (id text, decision text, gain float8, supported bool, cost bigint {constraint})")
    write_scores(scores(1, cost=0.25), database.url, into="scores")
    with pytest.raises(InputError, match="refused the scores"):
        write_scores(scores(1, cost=np.nan), database.url, into="scores")
    assert stored(database, "SELECT cost FROM scores")["cost"].tolist() == [0.25]


def test_an_index_on_a_column_of_sqlite_survives_its_fractions(sqlite):
    write_scores(scores(1, cost=1), sqlite.url, into="scores")
    sqlite.run("CREATE INDEX mine ON scores (cost)")
    write_scores(scores(1, cost=0.25), sqlite.url, into="scores")
    assert stored(sqlite, "SELECT * FROM scores INDEXED BY mine WHERE cost = 0.25").shape == (1, 5)


def test_a_name_in_another_letter_case_never_replaces_a_table(database):
    write_scores(scores(3, mean_mail=1.0), database.url, into="scores")
    if database.name in ("sqlite", "duckdb"):
        with pytest.raises(InputError, match="does not tell apart"):
            write_scores(scores(1), database.url, into="Scores")
    else:
        write_scores(scores(1), database.url, into="Scores")
    assert len(database.get("scores")) == 3
    write_scores(scores(1, mean_Mail=2.0), database.url, into="scores")
    assert stored(database, f"SELECT {database.quoted('mean_Mail')} FROM scores").iloc[0, 0] == 2


def test_a_table_of_mariadb_with_no_transactions_is_refused(mariadb):
    write_scores(scores(3), mariadb.url, into="scores")
    mariadb.run("ALTER TABLE scores ENGINE = MyISAM")
    with pytest.raises(InputError, match="must have transactions"):
        write_scores(scores(1), mariadb.url, into="scores")


@pytest.mark.parametrize("dialect", ["sqlite", "duckdb"])
def test_a_new_database_file_is_as_private_as_its_cohort(dialect, tmp_path):
    (cohort := tmp_path / "cohort.csv").touch(0o600)
    with table_writer(Table(f"{dialect}:///{tmp_path}/new/shop.db", "scores"), cohort) as write:
        write(scores())
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "new").iterdir()] == [0]


def test_readers_see_the_earlier_scores_until_the_commit_and_views_survive(database):
    write_scores(scores(3), database.url, into="scores")
    database.run("CREATE VIEW mailing AS SELECT id FROM scores")
    with table_writer(Table(database.url, "scores")) as write:
        write(scores(5))
        assert len(database.get("mailing")) == 3
    assert len(database.get("mailing")) == 5


def test_writers_at_once_leave_the_scores_of_one(database):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda run: write_scores(scores(50, cost=run), database.url, into="scores"), range(8)))
    assert database.get("scores")["cost"].value_counts().tolist() == [50]


def test_no_table_but_scores_is_replaced(database):
    others = {"people": shop(5), "ids": shop(5)[["id"]], "joined": scores(5, address="1 High Street")}
    for name, table in others.items():
        database.put(name, table)
    database.run("CREATE VIEW seen AS SELECT id, decision, gain, supported FROM joined")
    for name in (*others, "seen"):
        with pytest.raises(InputError, match="not a table of such scores"):
            write_scores(scores(), database.url, into=name)
        assert len(database.get(name)) == 5


def test_a_schema_a_uuid_and_too_long_a_name(postgresql):
    postgresql.run(
        'CREATE SCHEMA "Sales"',
        'CREATE TABLE "Sales".scores (id uuid, decision text, gain float8, supported bool)',
    )
    write_scores(scores(1).assign(id=str(key := uuid.uuid4())), postgresql.url, into="Sales.scores")
    assert stored(postgresql, f"SELECT gain FROM \"Sales\".scores WHERE id = '{key}'::uuid")["gain"].tolist() == [0]
    with pytest.raises(InputError, match="1 to 63 bytes"):
        write_scores(scores(**{"mean_" + "é" * 30: 1.0}), postgresql.url, into="scores")


def test_a_delivery_replaces_only_its_own_cohort(database):
    def deliver(cohort, table):
        with scores_writer(Table(database.url, "scores"), delivery=Delivery(cohort, datetime.now(UTC))) as write:
            write(pa.Table.from_pandas(table))

    deliver("monday", scores(2))
    for _ in range(2):
        deliver("tuesday", scores(3, **{"mean_5% off": 1.0}))
    with pytest.raises(InputError, match='also has the columns "cohort"'):
        write_scores(scores(), database.url, into="scores")
    counts = database.get("scores").groupby("cohort")["mean_5% off"].agg(["size", "count"])
    assert counts.to_dict("index") == {"monday": {"size": 2, "count": 0}, "tuesday": {"size": 3, "count": 3}}


def create(database, columns):
    database.run(f"CREATE TABLE scores (decision text, gain float8, supported bool, {columns})")


def add_child(database, action):
    database.run(
        f"CREATE TABLE letters (id bigint, FOREIGN KEY (id) REFERENCES scores (id) ON DELETE {action})",
        "INSERT INTO letters VALUES (1)",
    )


@pytest.mark.parametrize("name", ["sqlite", "postgresql", "mariadb"])
@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
def test_replacing_scores_never_changes_a_table_that_references_them(name, action, request):
    create(database := request.getfixturevalue(name), "id bigint PRIMARY KEY")
    write_scores(scores().assign(id=range(3)), database.url, into="scores")
    add_child(database, action)
    with pytest.raises(InputError, match='delete or change rows of "letters"'):
        write_scores(scores().assign(id=range(3)), database.url, into="scores")
    assert database.get("letters")["id"].tolist() == [1]


def test_a_referenced_table_takes_new_cohorts_but_none_is_replaced(postgresql):
    def deliver(cohort, id):
        with scores_writer(Table(postgresql.url, "scores"), delivery=Delivery(cohort, datetime.now(UTC))) as write:
            write(pa.Table.from_pandas(scores(1).assign(id=id)))

    deliver("monday", 1)
    postgresql.run("ALTER TABLE scores ADD PRIMARY KEY (id)")
    add_child(postgresql, "CASCADE")
    deliver("tuesday", 2)
    with pytest.raises(InputError, match='"letters"'):
        deliver("monday", 1)
    assert (len(postgresql.get("scores")), len(postgresql.get("letters"))) == (2, 1)


def test_a_foreign_key_that_mariadb_hides_from_the_account_loses_no_rows(mariadb):
    create(mariadb, "id bigint PRIMARY KEY")
    mariadb.run("CREATE USER writer@localhost", "GRANT SELECT, INSERT, DELETE ON scores TO writer@localhost")
    url = mariadb.url.replace(f"ccn:{PASSWORD}", "writer")
    write_scores(scores().assign(id=range(3)), url, into="scores")
    add_child(mariadb, "CASCADE")
    write_scores(scores(2).assign(id=range(2)), url, into="scores")
    assert mariadb.get("letters")["id"].tolist() == [1]
    mariadb.run("DROP TABLE letters")
    add_child(mariadb, "RESTRICT")
    with pytest.raises(InputError, match="foreign key constraint fails"):
        write_scores(scores(1).assign(id=0), url, into="scores")


@pytest.mark.parametrize(
    "ids",
    [
        pd.to_datetime(["2024-01-01 10:00:00.1", "2024-01-01 10:00:00.2"]),
        pd.to_datetime(["2024-10-27 00:30Z", "2024-10-27 01:30Z"]).tz_convert("Europe/Berlin"),  # both 02:30 there
        pd.to_datetime(["2024-01-01 10:00:00.123456788", "2024-01-01 10:00:00.123456789"]),
    ],
)
def test_timestamps_stay_distinct_ids(database, ids):
    for _ in range(2):
        write_scores(scores(2).assign(id=ids), database.url, into="scores")
        assert pd.to_datetime(database.get("scores")["id"], utc=True).tolist() == list(pd.to_datetime(ids, utc=True))


@pytest.mark.parametrize(
    ("column", "kind", "kept", "changed"),
    [
        ("id", "numeric(10, 0)", "7", "007"),
        ("id", "date", datetime(2024, 1, 1), datetime(2024, 1, 1, 10)),
        ("id", "date", date(2024, 1, 1), "2024-01-01 10:00"),
        ("id", "timestamp(0)", datetime(2024, 1, 1, 10), datetime(2024, 1, 1, 10, 0, 0, 1000)),
        ("id", "numeric(10, 2)", Decimal("1.10"), Decimal("1.105")),
        ("cost", "numeric(10, 0)", 2.0, 0.25),
        ("cost", "numeric(10, 2)", 0.1, 0.125),
        ("cost", "float4", 0.25, 0.123456789),
    ],
)
@pytest.mark.parametrize("name", ["duckdb", "postgresql", "mariadb"])
def test_a_column_is_used_only_if_it_changes_no_value(name, column, kind, kept, changed, request):
    create(database := request.getfixturevalue(name), f"{column} {kind}")
    write_scores(scores(2, **{column: [kept, None]}), database.url, into="scores")
    before = database.get("scores")
    with pytest.raises(InputError, match=f'"{column}" of "scores" must hold every value unchanged'):
        write_scores(scores(1, **{column: changed}), database.url, into="scores")
    assert len(before) == 2
    pd.testing.assert_frame_equal(database.get("scores"), before)


@pytest.mark.parametrize(
    ("name", "column", "kind", "value"),
    [
        ("sqlite", "id", "double precision", 2**53 + 1),
        ("sqlite", "id", "numeric(10, 0)", "007"),
        ("sqlite", "id", "bigint", datetime(2024, 1, 1)),
        ("mariadb", "cost", "double(10, 2)", 0.125),
        ("postgresql", "id", "varchar(3)", "abc  "),
    ],
)
def test_a_value_that_only_one_database_would_change_is_refused(name, column, kind, value, request):
    create(database := request.getfixturevalue(name), f"{column} {kind}")
    with pytest.raises(InputError, match=r"would change some|cannot hold their ids"):
        write_scores(scores(1, **{column: value}), database.url, into="scores")
    assert database.get("scores").empty


def test_a_role_under_row_level_security_replaces_its_own_rows(postgresql):
    create(postgresql, 'id uuid, "mean_5%" numeric, cost float8')
    postgresql.run(
        "INSERT INTO scores (decision, gain) VALUES ('theirs', 9)",
        f"CREATE ROLE tenant LOGIN PASSWORD '{PASSWORD}'",
        "GRANT USAGE ON SCHEMA public TO tenant",
        "GRANT SELECT, INSERT, DELETE ON scores TO tenant",
        "ALTER TABLE scores ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON scores USING (gain < 1) WITH CHECK (true)",
    )
    tenant = Database(postgresql.url.replace("ccn:", "tenant:"))
    written = scores(2, cost=[-np.inf, 0.1 + 0.2], **{"mean_5%": 1 / 3}).assign(id=[str(uuid.UUID(int=1)), None])
    for _ in range(2):
        write_scores(written, tenant.url, into="scores")
    with pytest.raises(InputError, match="row-level security"):  # it could never delete these again
        write_scores(written.assign(gain=5.0), tenant.url, into="scores")
    assert stored(tenant, "SELECT cost FROM scores")["cost"].tolist() == [-np.inf, 0.1 + 0.2]
    assert postgresql.get("scores")["decision"].tolist() == ["theirs", "E-Mail", "E-Mail"]


def test_a_role_that_may_not_read_the_scores_can_write_them(postgresql):
    create(postgresql, "id text")
    postgresql.run(
        f"CREATE ROLE courier LOGIN PASSWORD '{PASSWORD}'",
        "GRANT USAGE ON SCHEMA public TO courier",
        "GRANT INSERT, DELETE ON scores TO courier",
    )
    write_scores(scores(), postgresql.url.replace("ccn:", "courier:"), into="scores")
    assert postgresql.get("scores")["id"].tolist() == ["000", "001", "002"]


def test_a_zoned_id_is_kept_exactly_or_refused_whatever_the_sessions_zone(postgresql, monkeypatch):
    monkeypatch.setenv("PGTZ", "America/New_York")  # where the first of these is before the year 1
    times = [datetime(1, 1, 1, tzinfo=UTC), datetime(2020, 1, 1, 0, 0, 0, 5, tzinfo=UTC)]
    written = scores(2).assign(id=pd.Series(times, dtype="datetime64[us, UTC]"))
    write_scores(written, postgresql.url, into="scores")
    assert stored(postgresql, "SELECT id FROM scores ORDER BY id")["id"].tolist() == times
    postgresql.run("ALTER TABLE scores ALTER id TYPE timestamptz(0)")
    with pytest.raises(InputError, match="TIMESTAMP WITH TIME ZONE would change some"):
        write_scores(written[1:], postgresql.url, into="scores")


def test_an_id_that_a_csv_file_leaves_empty_is_null(database, shop_bundle, ccn, tmp_path):
    shop(3).assign(id=["1", None, "3"]).to_csv(tmp_path / "cohort.csv", index=False)
    create(database, "id bigint")
    ccn("score", shop_bundle, tmp_path / "cohort.csv", "-o", database.url, "--into", "scores")
    assert pa.array(stored(database, "SELECT id FROM scores")["id"]).to_pylist() == [1, None, 3]


def test_an_integer_id_beyond_64_bits_is_written_as_text(database, monkeypatch, tmp_path):
    monkeypatch.setattr("ccn_tasks.data.files.writing.BATCH_ROWS", 1)
    written = scores(3).assign(id=pd.Series([1, None, 10**30], dtype=object))
    write_scores(written, database.url, into="scores")
    write_scores(written, tmp_path / "scores.parquet")
    for read in (database.get("scores"), pd.read_parquet(tmp_path / "scores.parquet")):
        assert read["id"].fillna("gap").tolist() == ["1", "gap", str(10**30)]


def test_memory_does_not_grow_with_the_rows(database):
    """Arrow's pool holds every batch that is read, and it remembers its peak for as long as the process lasts."""
    program = """
import sys, pyarrow
from ccn_tasks.data.files.sql import backends, locations, postgresql, snapshots
backends.BATCH_CELLS, postgresql.BATCH_BYTES = 1000, 200_000
sql = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 250) "
sql += f"SELECT a.i, '{'x' * 400}' AS x FROM n AS a, n AS b WHERE b.i <= 200"
with snapshots.snapshot(locations.Query(sys.argv[1], sql)):
    print(pyarrow.default_memory_pool().max_memory())
"""
    peak = int(subprocess.run([sys.executable, "-c", program, database.url], check=True, capture_output=True).stdout)
    assert peak < 50_000 * 400 / 5
