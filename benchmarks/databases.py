"""Reading and writing a million rows of PostgreSQL, beside psycopg's own ways of doing so.

    python -m benchmarks.databases postgresql://user@host/name

It works in a schema of its own, which it drops at the end.
"""

import json
import sys
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import psycopg

from ccn_tasks import write_scores
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.files.sql.locations import Query

ROWS = 1_000_000
ROUNDS = 5
PEOPLE = """
SELECT n::bigint AS id, 20 + n % 50 AS age, round((random() * 1e5)::numeric, 2) AS income, random() AS risk,
    random() AS tenure, (ARRAY['North', 'South', 'East'])[1 + n % 3] AS region, DATE '2024-01-01' + n % 365 AS joined,
    n % 5 < 2 AS member
FROM generate_series(1, {rows}) AS n
"""
AMOUNTS = ("gain", "utility_control", "utility_mail", "mean_control", "mean_mail", "uplift")
TYPES = {"id": "int8", "decision": "text"} | dict.fromkeys(AMOUNTS, "float8") | {"supported": "bool", "cost": "int8"}


def measure(url: str, rows: int = ROWS) -> dict[str, Any]:
    """The seconds of each way, and ours as a multiple of the driver's fastest, with and without the values."""
    schema = f"ccn_benchmark_{uuid.uuid4().hex[:8]}"
    _run(url, f"CREATE SCHEMA {schema}")
    try:
        _run(url, f"CREATE TABLE {schema}.people AS {PEOPLE.format(rows=rows)}")
        _run(url, f"VACUUM {schema}.people")
        read = _race(_readers(url, f"SELECT * FROM {schema}.people"), lambda: None)
        write = _race(_writers(url, f"{schema}.scores", rows), partial(_run, url, f"DROP TABLE {schema}.scores"))
    finally:
        _run(url, f"DROP SCHEMA {schema} CASCADE")
    return {"rows": rows, "read": read, "write": write}


def _race(ways: dict[str, Callable[[], object]], tidy: Callable[[], object]) -> dict[str, Any]:
    """The ways take turns, so that a busy spell slows them alike. Each keeps its best time."""
    seconds = dict.fromkeys(ways, np.inf)
    for _ in range(ROUNDS):
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
            tidy()
    drivers = {name: taken for name, taken in seconds.items() if name != "ours"}
    with_values = [taken for name, taken in drivers.items() if "bytes" not in name]
    return {
        "seconds": {name: round(taken, 2) for name, taken in seconds.items()},
        "over_the_fastest_with_values": round(seconds["ours"] / min(with_values), 2),
        "over_the_fastest_with_bytes": round(seconds["ours"] / min(drivers.values()), 2),
    }


def _readers(url: str, query: str) -> dict[str, Callable[[], object]]:
    def ours() -> int:
        with open_table(Query(url, query), Reading()) as table:
            return sum(map(len, table.batches()))

    def fetch(binary: bool) -> None:
        with psycopg.connect(url) as connection:
            cursor = connection.execute(query, binary=binary)
            while cursor.fetchmany(1000):
                pass

    def copy(parse: bool) -> None:
        with psycopg.connect(url) as connection, connection.cursor() as cursor:
            types = [column.type_code for column in cursor.execute(f"{query} LIMIT 0").description]
            with cursor.copy(f"COPY ({query}) TO STDOUT (FORMAT binary)") as copying:
                copying.set_types(types)
                for _ in copying.rows() if parse else copying:
                    pass

    return {
        "ours": ours,
        "SELECT, text": partial(fetch, False),
        "SELECT, binary": partial(fetch, True),
        "COPY, binary": partial(copy, True),
        "COPY, bytes never parsed": partial(copy, False),
    }


def _writers(url: str, table: str, rows: int) -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(0)
    mailed = rng.random(rows) < 0.5
    scores = pd.DataFrame({"id": np.arange(rows), "decision": np.where(mailed, "mail", "control")})
    scores = scores.assign(**{name: rng.normal(size=rows) for name in AMOUNTS}, supported=True, cost=1 * mailed)
    tuples = list(scores.itertuples(index=False, name=None))
    create = f"CREATE TABLE {table} ({', '.join(map(' '.join, TYPES.items()))})"

    def copy(form: str, encoded: bytes | None = None) -> None:
        with psycopg.connect(url) as connection, connection.cursor() as cursor:
            cursor.execute(create)
            with cursor.copy(f"COPY {table} FROM STDIN (FORMAT {form})") as copying:
                if encoded:
                    copying.write(encoded)
                    return
                copying.set_types(list(TYPES.values()))
                for row in tuples:
                    copying.write_row(row)

    copy("binary")
    with psycopg.connect(url) as connection, connection.cursor() as cursor:
        with cursor.copy(f"COPY {table} TO STDOUT (FORMAT binary)") as copying:
            encoded = b"".join(copying)
        cursor.execute(f"DROP TABLE {table}")
    return {
        "ours": partial(write_scores, scores, url, into=table),
        "COPY, text": partial(copy, "text"),
        "COPY, binary": partial(copy, "binary"),
        "COPY, bytes encoded beforehand": partial(copy, "binary", encoded),
    }


def _run(url: str, statement: str) -> None:
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]), indent=2))
