"""Writing scores to a table of a database, in one transaction."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from ccn_tasks.data.cells.values import text_array
from ccn_tasks.data.files.sql import postgresql
from ccn_tasks.data.files.sql.connections import connect
from ccn_tasks.data.files.sql.locations import Table
from ccn_tasks.errors import SetupError, listing, quote
from ccn_tasks.storage import Location

ALWAYS = ("decision", "gain", "supported")
COHORT = "cohort"
SCORED_AT = "scored_at"
# The columns that scores have under some options or arms, and not under others.
_SOMETIMES = re.compile(
    r"recommended|probability|uplift|cost|priority|(gain|benefit)_(low|high)|(reason|contribution)_\d+"
    r"|(utility|mean|eligible|q\d[\d.e-]*)_.+",
    re.DOTALL,
)
_INSERT_ROWS = 5000


class Delivery(NamedTuple):
    """One cohort's share of a table that keeps the scores of many."""

    cohort: str
    time: datetime


@contextmanager
def scores_writer(
    target: Table, source: Location | None = None, delivery: Delivery | None = None
) -> Iterator[Callable[[pa.Table], None]]:
    """Write batches of scores, which readers see all at once or never.

    They replace the table's rows or, with a `delivery`, only the rows of that cohort.
    """
    with connect(target, source) as connection:
        table: sa.Table | None = None

        def write(rows: pa.Table) -> None:
            nonlocal table
            rows = pa.table(list(map(_storable, rows.columns)), rows.column_names)
            if delivery:
                rows = rows.append_column(COHORT, pa.repeat(delivery.cohort, len(rows)))
                rows = rows.append_column(SCORED_AT, pa.repeat(delivery.time, len(rows)))
            if table is None:
                table = _declared(connection, target, rows.schema)
                _make_room(connection, table, delivery)
            (postgresql.copy_in if postgresql.can_copy(connection) else _insert)(connection, table, rows)

        yield write
        connection.commit()


def has_cohort(target: Table, cohort: str, source: Location | None = None) -> bool:
    """Whether a table has the rows of a delivery. A new SQLite file is no more open than `source`."""
    with connect(target, source) as connection:
        table = _declared(connection, target, pa.schema({COHORT: pa.string()}))
        inspector = sa.inspect(connection)
        if not inspector.has_table(table.name, table.schema):
            return False
        if COHORT not in (column["name"] for column in inspector.get_columns(table.name, table.schema)):
            return False
        return connection.execute(table.select().where(table.columns[0] == cohort).limit(1)).first() is not None


def _storable(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """The column in a type that every database has. An id of any other type becomes text."""
    if pa.types.is_floating(column.type):
        return column.cast(pa.float64())
    if _sql_type(column.type) is not None:
        return column
    return text_array(column.to_pylist())


def _sql_type(kind: pa.DataType) -> Any:
    if pa.types.is_boolean(kind):
        return sa.Boolean()
    if pa.types.is_integer(kind):
        return sa.BigInteger()
    if pa.types.is_floating(kind):
        return sa.Double()
    if pa.types.is_timestamp(kind):
        return sa.DateTime(timezone=kind.tz is not None)
    return sa.Text() if kind in (pa.string(), pa.large_string()) else None


def _declared(connection: sa.Connection, target: Table, schema: pa.Schema) -> sa.Table:
    namespace, _, name = target.name.rpartition(".")
    most = connection.dialect.max_identifier_length
    for each in (name, *schema.names):
        if not 0 < len(each.encode()) <= most:  # PostgreSQL would cut it short in silence
            raise SetupError(f"A name in {quote(target)} must have from 1 to {most} bytes, but {quote(each)} has not.")
    if len(set(schema.names)) < len(schema.names):
        raise SetupError(f"In a table of many cohorts, the id must not be named {COHORT} or {SCORED_AT}.")
    columns = [
        sa.Column(field.name, _sql_type(field.type), key=f"c{at}", quote=True) for at, field in enumerate(schema)
    ]
    return sa.Table(name, sa.MetaData(), *columns, schema=namespace or None, quote=True, quote_schema=True)


def _make_room(connection: sa.Connection, table: sa.Table, delivery: Delivery | None) -> None:
    """Leave a table that has the new columns, and none of the rows that the new ones replace."""
    _wait_for_other_writers(connection, table)
    inspector = sa.inspect(connection)
    if not inspector.has_table(table.name, table.schema):
        table.create(connection)
        return
    stored = {column["name"]: column["type"] for column in inspector.get_columns(table.name, table.schema)}
    is_view = table.name in inspector.get_view_names(table.schema)
    _check_replaceable(table, list(stored), is_view, delivery)
    missing = [column for column in table.columns if column.name not in stored]
    retyped = [column for column in table.columns if column.name in stored and not _holds(stored[column.name], column)]
    if delivery:
        if retyped:
            raise SetupError(
                f"The table {quote(table.fullname)} stores {listing(column.name for column in retyped)} in another "
                "type than these scores have. Alter it, or choose another name."
            )
        _add_columns(connection, table, missing)
        cohort = next(column for column in table.columns if column.name == COHORT)
        connection.execute(table.delete().where(cohort == delivery.cohort))
    elif missing or retyped or len(stored) > len(table.columns):
        table.drop(connection)
        table.create(connection)
    else:  # it keeps its grants, indexes and views, and readers go on seeing the earlier scores until the commit
        connection.execute(table.delete())


def _wait_for_other_writers(connection: sa.Connection, table: sa.Table) -> None:
    """Two runs that each deleted the rows that they saw would both add theirs."""
    if connection.dialect.name == "sqlite":  # whose driver would also leave CREATE and DROP outside the transaction
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    elif connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(f"ccn-tasks {table.name}"))))


def _check_replaceable(table: sa.Table, stored: list[str], is_view: bool, delivery: Delivery | None) -> None:
    """A table of scores has their columns and at most an id. One that has been joined to other data is not one."""
    needed = [*ALWAYS, COHORT, SCORED_AT] if delivery else ALWAYS
    ours = {column.name for column in table.columns}
    after_id = stored[1:] if stored[1:2] == ["decision"] else stored
    if is_view:
        fault = "is a view"
    elif lacking := [name for name in needed if name not in stored]:
        fault = f"lacks the columns {listing(lacking)}"
    elif foreign := [name for name in after_id if name not in ours and not _SOMETIMES.fullmatch(name)]:
        fault = f"also has the columns {listing(foreign)}"
    else:
        return
    raise SetupError(
        f"The scores would {'go into' if delivery else 'replace'} {quote(table.fullname)}, which is not a table of "
        f"such scores: it {fault}. Choose another name, or drop it first."
    )


def _holds(stored: Any, column: sa.Column) -> bool:
    """Whether a stored column's type gives back what this column has. A UUID is read as text, and written as text."""
    if isinstance(stored, sa.types.NullType):  # one that SQLAlchemy does not know
        return False
    return (stored.python_type, column.type.python_type) in {
        (column.type.python_type, column.type.python_type),
        (uuid.UUID, str),
    }


def _add_columns(connection: sa.Connection, table: sa.Table, columns: list[sa.Column]) -> None:
    name = connection.dialect.identifier_preparer.format_table(table)
    for column in columns:
        definition = sa.schema.CreateColumn(column).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE {name} ADD {definition}")


def _insert(connection: sa.Connection, table: sa.Table, rows: pa.Table) -> None:
    for batch in rows.rename_columns(table.columns.keys()).to_batches(_INSERT_ROWS):
        if len(batch):
            connection.execute(table.insert(), batch.to_pylist())
