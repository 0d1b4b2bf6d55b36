"""Writing scores to a table of a database, in one transaction. The table is never dropped."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from fractions import Fraction
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import sqlalchemy as sa
from pyarrow import compute

from ccn_tasks.data.cells.values import bytes_as_text, text_array
from ccn_tasks.data.files.sql.backends import Backend
from ccn_tasks.data.files.sql.connections import connect
from ccn_tasks.data.files.sql.locations import Table
from ccn_tasks.data.files.sql.spool import Spool, open_spool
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
# The Arrow type that values are converted to, by the name of the stored column's type.
_STORED = {
    r"BOOLEAN": pa.bool_(),
    r".*INT(EGER)?": pa.int64(),
    r"DOUBLE.*|FLOAT|REAL": pa.float64(),
    r".*(TEXT|CHAR)": pa.string(),
}
# The stored types that keep each value of an Arrow type or else raise an error. Any other column is read back.
_EXACT = {
    pa.bool_(): r"BOOLEAN|BIT",
    pa.int64(): r".*INT(EGER)?",
    pa.float64(): r"DOUBLE(_PRECISION)?",
    pa.string(): r".*TEXT|UUID",
    pa.timestamp("us", "UTC"): r"TIMESTAMP WITH TIME ZONE",
}


class Delivery(NamedTuple):
    """The name and time that mark one cohort's rows, in a table that holds the scores of many cohorts."""

    cohort: str
    time: datetime


@contextmanager
def scores_writer(
    target: Table, source: Location | None = None, delivery: Delivery | None = None
) -> Iterator[Callable[[pa.Table], None]]:
    """Write batches of scores, which readers see all at once or never.

    They replace the table's rows or, with a `delivery`, only the rows of that cohort. The batches wait on the disk
    until the last has come, so that the table is altered before any row changes, and is locked only briefly.
    """
    with open_spool() as spool:

        def write(rows: pa.Table) -> None:
            rows = pa.table(list(map(_storable, rows.columns)), rows.column_names)
            if delivery:
                rows = rows.append_column(COHORT, pa.repeat(delivery.cohort, len(rows)))
                rows = rows.append_column(SCORED_AT, pa.repeat(delivery.time, len(rows)))
            if not spool.schemas:  # report a wrong password or table before the rest is scored
                with connect(target, source) as backend:
                    _stored(backend, _declared(backend, target, rows.schema), delivery)
            spool.add(rows)

        yield write
        if spool.schemas:
            with connect(target, source) as backend:
                _replace(backend, target, spool, delivery)


def has_cohort(target: Table, cohort: str, source: Location | None = None) -> bool:
    """Whether a table has this cohort's rows. A new database file gets no wider permissions than `source` has."""
    with connect(target, source) as backend:
        table = _declared(backend, target, pa.schema({COHORT: pa.string()}))
        return COHORT in (backend.stored_types(table) or ()) and _count(backend, table, cohort) > 0


def _in_cohort(cohort: str | None) -> sa.ColumnElement[bool]:
    return sa.column(COHORT) == cohort if cohort else sa.true()


def _count(backend: Backend, table: sa.Table, cohort: str | None) -> int:
    query = sa.select(sa.func.count()).select_from(table).where(_in_cohort(cohort))
    return backend.connection.execute(query).scalar_one()


def _replace(backend: Backend, target: Table, spool: Spool, delivery: Delivery | None) -> None:
    table = _declared(backend, target, spool.schema)
    cohort = delivery.cohort if delivery else None
    with backend.turn(table):
        stored = _stored(backend, table, delivery)
        schema = spool.schema
        if stored is None:
            # With no rows, the id's type is unknown. The first scores that have rows add its column.
            known = [field for field in schema if spool.rows or not _is_id(field.name)]
            _declared(backend, target, pa.schema(known)).create(backend.connection)
        elif spool.rows:
            schema = _make_room(backend, target, spool, stored, delivery)
        table = _declared(backend, target, schema)
        backend.delete(table.delete().where(_in_cohort(cohort)))
        for rows in spool:
            backend.insert(table, rows.cast(schema))
        if backend.has_row_security(table) and _count(backend, table, cohort) != spool.rows:
            raise SetupError(
                f"The row-level security of {quote(target.name)} must let this role select and delete the scores that "
                "it writes, or earlier scores would stay beside the new ones. Change its policies."
            )
        if spool.rows:
            _check_values(backend, table, spool, schema, cohort)
        backend.connection.commit()


def _check_values(backend: Backend, table: sa.Table, spool: Spool, schema: pa.Schema, cohort: str | None) -> None:
    """Read back each column whose type might round or rewrite a value, and raise SetupError if it has done so."""
    stored = {_key(backend, name): kind for name, kind in (backend.stored_types(table) or {}).items()}
    for column, kind in zip(table.columns, schema.types, strict=True):
        stored_type = stored[_key(backend, column.name)]
        if column.name == SCORED_AT or re.fullmatch(_EXACT.get(kind, ""), stored_type):
            continue
        query: sa.Select = sa.select(sa.column(column.name)).select_from(table).where(_in_cohort(cohort))
        read = backend.connection.scalars(query.execution_options(yield_per=10_000))
        written = (cell for rows in spool for cell in rows[column.name].cast(kind).to_pylist())
        # Compare sums of hashes, since the rows may come back in any order and may not fit in memory.
        if sum(hash(_spelt(cell, kind)) for cell in read) != sum(hash(_spelt(cell, kind)) for cell in written):
            raise SetupError(
                f"The column {quote(column.name)} of {quote(table.fullname)} must hold every value unchanged, but its "
                f"type {stored_type.partition('(')[0]} would change some. Alter the column, or choose another table."
            )


def _spelt(cell: Any, kind: pa.DataType) -> str:
    """One spelling for a value of this Arrow type, whichever Python type the driver returns it in."""
    with suppress(TypeError, ValueError, OverflowError):
        if pa.types.is_timestamp(kind):
            return str(pd.Timestamp(cell).as_unit("us").asm8)
        if kind == pa.float64():
            return str(float(cell) + 0.0)  # -0.0 becomes 0.0
        if kind != pa.string():
            return str(Fraction(cell))
    return str(bytes_as_text(cell))


def _storable(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """The column in a type that every database has. An id of any other type becomes text."""
    kind = column.type
    if pa.types.is_boolean(kind):
        return column
    if pa.types.is_timestamp(kind):
        zone = kind.tz and "UTC"  # MariaDB and SQLite drop the zone
        column = column.cast(pa.timestamp(kind.unit, zone))
        with suppress(pa.ArrowInvalid):  # nanoseconds become text
            return column.cast(pa.timestamp("us", zone))
    if pa.types.is_floating(kind):
        return column.cast(pa.float64())
    if pa.types.is_integer(kind):
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    return column.cast(pa.string()) if kind in (pa.string(), pa.large_string()) else text_array(column.to_pylist())


def _sql_type(backend: Backend, kind: pa.DataType) -> Any:
    if pa.types.is_timestamp(kind):
        return backend.time(timezone=bool(kind.tz))
    return {pa.bool_(): sa.Boolean(), pa.int64(): sa.BigInteger(), pa.float64(): sa.Double()}.get(kind, backend.text)


def _declared(backend: Backend, target: Table, schema: pa.Schema) -> sa.Table:
    namespace, _, name = target.name.rpartition(".")
    most = backend.connection.dialect.max_identifier_length
    for each in (name, *schema.names):
        if not 0 < len(each.encode()) <= most:  # PostgreSQL would cut it short in silence
            raise SetupError(f"A name in {quote(target)} must have 1 to {most} bytes, but {quote(each)} does not.")
    keys = [_key(backend, each) for each in schema.names]
    if repeated := [each for each, key in zip(schema.names, keys, strict=True) if keys.count(key) > 1]:
        raise SetupError(f"The columns {listing(repeated)} would have the same name in {quote(target)}. Rename one.")
    columns = [
        sa.Column(field.name, _sql_type(backend, field.type), key=f"c{at}", quote=True)
        for at, field in enumerate(schema)
    ]
    return sa.Table(name, sa.MetaData(), *columns, schema=namespace or None, quote=True, quote_schema=True)


def _key(backend: Backend, name: str) -> str:
    """A column's name as the database compares it."""
    return str.lower(name) if backend.folds_case else name


def _is_id(name: str) -> bool:
    return name not in (*ALWAYS, COHORT, SCORED_AT) and not _SOMETIMES.fullmatch(name)


def _stored(backend: Backend, table: sa.Table, delivery: Delivery | None) -> dict[str, str] | None:
    """Return the types of the stored columns, by `_key`, or None if the table is missing.

    Raise SetupError if it holds anything but scores and an id, or if replacing its rows would change another table.
    """
    if (types := backend.stored_types(table)) is None:
        return None
    inspector = sa.inspect(backend.connection)
    tables = inspector.get_table_names(table.schema)
    folded = str.lower(table.name)  # SQLAlchemy overrides `lower` to leave a quoted name unchanged
    if table.name not in tables and (twins := [name for name in tables if name.lower() == folded]):
        raise SetupError(
            f"The scores would go to {quote(twins[0])}, which this database does not tell apart from "
            f"{quote(table.name)}. Spell that table's name as it is, or choose another."
        )
    dependents = backend.dependents(table)
    if dependents and (not delivery or (COHORT in types and _count(backend, table, delivery.cohort))):
        raise SetupError(
            f"Replacing the rows of {quote(table.fullname)} would delete or change rows of {listing(dependents)}, "
            "through a foreign key with an ON DELETE action. Drop that key, or choose another table."
        )
    names = list(types)
    needed = [*ALWAYS, COHORT, SCORED_AT] if delivery else ALWAYS
    ours = {_key(backend, column.name) for column in table.columns}
    after_id = names[1:] if names[1:2] == ["decision"] else names
    if table.name in inspector.get_view_names(table.schema):
        fault = "is a view"
    elif lacking := [name for name in needed if name not in names]:
        fault = f"lacks the columns {listing(lacking)}"
    elif foreign := [name for name in after_id if _key(backend, name) not in ours and not _SOMETIMES.fullmatch(name)]:
        fault = f"also has the columns {listing(foreign)}"
    else:
        return {_key(backend, name): kind for name, kind in types.items()}
    raise SetupError(
        f"The scores would {'go into' if delivery else 'replace'} {quote(table.fullname)}, which is not a table of "
        f"such scores: it {fault}. Choose another name, or drop it first."
    )


def _make_room(
    backend: Backend, target: Table, spool: Spool, stored: dict[str, str], delivery: Delivery | None
) -> pa.Schema:
    """Add the missing columns, and widen those that would change a value. Return the types to write the rows in."""
    own = spool.schema
    held = {field.name: _held(stored.get(_key(backend, field.name), ""), field.type) for field in own}
    differing = [field.name for field in own if held[field.name] != field.type]
    narrow = {name for rows in spool for name in differing if not _fits(rows[name], held[name])} if differing else set()
    for name in differing:
        kind = own.field(name).type
        if _is_id(name) and held[name] == pa.float64() and (name in narrow or not delivery):
            narrow.add(name)  # version 0.3.0 made the id a float if the first scores had no rows
            held[name] = pa.string() if delivery else kind
        elif _is_id(name) and name in narrow:  # changing the id's type could break the user's joins
            raise SetupError(
                f"The table {quote(target.name)} stores {quote(name)} in another type than these scores have, which "
                "cannot hold their ids. Alter it, or choose another name."
            )
        elif name in narrow:
            held[name] = pa.string() if kind == pa.string() else pa.float64()
    table = _declared(backend, target, schema := pa.schema(held))
    for column in table.columns:
        if column.name in narrow:
            backend.widen(column)
        elif _key(backend, column.name) not in stored:
            definition = sa.schema.CreateColumn(column).compile(backend.connection)
            backend.run(f"ALTER TABLE {backend.names.format_table(table)} ADD {definition}")
    return schema


def _held(stored: str, otherwise: pa.DataType) -> pa.DataType:
    return next((kind for pattern, kind in _STORED.items() if re.fullmatch(pattern, stored, re.IGNORECASE)), otherwise)


def _fits(column: pa.ChunkedArray, kind: pa.DataType) -> bool:
    """Whether every value comes back from this type as it went in. So "7" and 7.0 are integers, but "007" is not."""
    if pa.types.is_timestamp(column.type):  # Arrow would cast it to a count of microseconds
        return kind == pa.string()
    try:
        return compute.all(compute.equal(column.cast(kind).cast(column.type), column), min_count=0).as_py()
    except pa.ArrowException:
        return False
