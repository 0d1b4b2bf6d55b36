"""What differs between databases: reading safely, taking turns to write, and describing and altering a table."""

import re
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from ccn_tasks import storage
from ccn_tasks.data.cells.values import text_array
from ccn_tasks.data.files.sql import postgresql
from ccn_tasks.errors import SetupError, quote

BATCH_CELLS = 200_000
_INSERT_ROWS = 5000
_REGCLASS = "to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:name)))"  # a table's id in PostgreSQL
_WIDER = "ccn_wider"  # a column's name while it is being widened


class Backend:
    """A connection to any database that SQLAlchemy knows. Its work is undone unless it is committed."""

    folds_case = False  # whether names of columns that differ only in letter case are the same
    read_only: str | None = None  # SQL that forbids writes, since a rollback does not undo them all
    cascades: str | None = None  # selects the tables whose rows change when rows of :schema.:name are deleted
    text: Any = sa.UnicodeText()
    time: Callable[..., Any] = sa.DateTime

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.driver: Any = connection.connection.driver_connection
        self.names = connection.dialect.identifier_preparer

    def select(self, query: str) -> Generator[pa.Table, None, None]:
        """The rows of a query, in batches, of which the first is empty. The driver gets the SQL as it was typed."""
        if self.read_only:
            self.run(self.read_only)
        options = {"stream_results": True, "no_parameters": True}
        with self.connection.exec_driver_sql(query, execution_options=options) as result:
            if not result.returns_rows or not result.keys():
                return
            names = list(result.keys())
            yield pa.table([pa.nulls(0)] * len(names), names)
            for rows in result.partitions(1 + BATCH_CELLS // len(names)):
                yield pa.table([_array(cells) for cells in zip(*rows, strict=True)], names)

    def cancel(self) -> None:
        """Stop any statement that is still running, where closing the connection would not."""

    def run(self, statement: str) -> Any:
        """Run SQL that this package built, with its identifiers quoted by `self.names`."""
        return self.connection.exec_driver_sql(statement)

    @contextmanager
    def turn(self, table: sa.Table) -> Iterator[None]:
        """Lock out the table's other writers. Otherwise two could both delete the old rows, and both add theirs."""
        yield

    def stored_types(self, table: sa.Table) -> dict[str, str] | None:
        """The name of each stored column's type, or None if there is no such table."""
        inspector = sa.inspect(self.connection)
        if not inspector.has_table(table.name, table.schema):
            return None
        columns = inspector.get_columns(table.name, table.schema)
        return {column["name"]: _type_name(column["type"]) for column in columns}

    def dependents(self, table: sa.Table) -> list[str]:
        """The tables whose foreign keys would delete or change their rows if rows of this table were deleted."""
        return sorted(set(self._look_up(self.cascades, table))) if self.cascades else []

    def has_row_security(self, table: sa.Table) -> bool:
        """Whether policies limit the rows that this account can see and change."""
        return False

    def widen(self, column: sa.Column) -> None:
        """Change the stored column of this name to the type of `column`, and keep its values."""
        table = self.names.format_table(column.table)
        self.run(f"ALTER TABLE {table} ALTER {self.names.format_column(column)} TYPE {self._type(column)}")

    def delete(self, statement: sa.Delete) -> None:
        """Delete earlier scores."""
        self.connection.execute(statement)

    def insert(self, table: sa.Table, rows: pa.Table) -> None:
        """Add rows that have the columns of `table`, in its order."""
        for batch in rows.rename_columns(table.columns.keys()).to_batches(_INSERT_ROWS):
            self.connection.execute(table.insert(), batch.to_pylist())

    def _type(self, column: sa.Column) -> str:
        return column.type.compile(self.connection.dialect)

    def _look_up(self, query: str, table: sa.Table) -> Sequence[Any]:
        return self.connection.scalars(sa.text(query), {"schema": table.schema, "name": table.name}).all()


class PostgreSQL(Backend):
    """PostgreSQL. With the driver psycopg, rows are read and written by COPY."""

    read_only = "SET TRANSACTION READ ONLY"
    cascades = f"""
        SELECT CAST(conrelid AS regclass) FROM pg_constraint WHERE confdeltype IN ('c', 'n', 'd')
        AND confrelid IN (SELECT {_REGCLASS} UNION SELECT relid FROM pg_partition_tree({_REGCLASS}))"""
    # From the catalogue, since a role that writes scores may have no right to select them.
    column_types = f"""
        SELECT json_object_agg(attname, typname) FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
        WHERE attrelid = {_REGCLASS}"""

    def select(self, query: str) -> Generator[pa.Table, None, None]:
        if self.connection.dialect.driver != "psycopg":
            return super().select(query)
        self.run(self.read_only)
        return postgresql.copy_out(self.driver, query)

    def cancel(self) -> None:
        with suppress(Exception):  # the connection may be lost already
            self.driver.cancel()

    @contextmanager
    def turn(self, table: sa.Table) -> Iterator[None]:
        self.connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext(f"ccn-tasks {table.name}"))))
        yield

    def has_row_security(self, table: sa.Table) -> bool:
        return self._look_up(f"SELECT row_security_active({_REGCLASS})", table)[0]

    def insert(self, table: sa.Table, rows: pa.Table) -> None:
        """Row-level security forbids COPY. INSERT then sends text, so that the server parses it as COPY would."""
        columns = ", ".join(map(self.names.format_column, table.columns))
        target = f"{self.names.format_table(table)} ({columns})"
        if self.connection.dialect.driver == "psycopg" and not self.has_row_security(table):
            (stored,) = self._look_up(self.column_types, table)
            kinds = [stored[column.name] for column in table.columns]
            postgresql.copy_in(self.driver, target.replace("%%", "%"), kinds, rows)  # COPY has no parameters to escape
            return
        statement = f"INSERT INTO {target} VALUES ({', '.join(['%s'] * rows.num_columns)})"
        for batch in rows.to_batches(_INSERT_ROWS):
            cells = (column.cast(pa.string()).to_pylist() for column in batch.columns)
            self.connection.exec_driver_sql(statement, list(zip(*cells, strict=True)))


class SQLite(Backend):
    """SQLite, where a column's declared type is only a preference, and cannot be altered."""

    folds_case = True
    read_only = "PRAGMA query_only = ON"
    cascades = """
        SELECT name FROM sqlite_master, pragma_foreign_key_list(name)
        WHERE "table" = :name COLLATE NOCASE AND on_delete NOT IN ('RESTRICT', 'NO ACTION')"""

    def select(self, query: str) -> Generator[pa.Table, None, None]:
        # Return to Python now and then, so that it can handle a time limit's signal during a long query.
        self.driver.set_progress_handler(lambda: None, 1_000_000)
        return super().select(query)

    @contextmanager
    def turn(self, table: sa.Table) -> Iterator[None]:
        self.run("BEGIN IMMEDIATE")  # the driver would also leave CREATE and ALTER outside the transaction
        yield

    def widen(self, column: sa.Column) -> None:
        """Replace the column, unless a constraint, an index or a view needs it. Left as it is, it can hold floats."""
        table = self.names.format_table(column.table)
        name = self.names.format_column(column)
        schema = self.names.quote_schema(column.table.schema or "main")
        find = f"SELECT sql FROM {schema}.sqlite_master WHERE name = ?"
        definition = self.connection.exec_driver_sql(find, (column.table.name,)).scalar_one()
        has_no_constraint = re.search(rf'[(,]\s*"?{re.escape(column.name)}"? \w+\s*[,)]', definition)
        if has_no_constraint:
            try:
                with self.connection.begin_nested():
                    self.run(f"ALTER TABLE {table} ADD {_WIDER} {self._type(column)}")
                    self.run(f"UPDATE {table} SET {_WIDER} = {name}")
                    self.run(f"ALTER TABLE {table} DROP {name}")
                    self.run(f"ALTER TABLE {table} RENAME {_WIDER} TO {name}")
                return
            except sa.exc.OperationalError:  # an index, a view or a trigger names the column
                pass
        if isinstance(column.type, sa.String):
            raise SetupError(
                f"The column {quote(column.name)} of {quote(column.table.fullname)} must now hold text, but SQLite "
                "cannot alter a column that has a constraint, an index or a view. Alter it, or choose another name."
            )


class MariaDB(Backend):
    """MariaDB and MySQL, which commit at every CREATE and ALTER."""

    folds_case = True
    read_only = "SET SESSION TRANSACTION READ ONLY"  # DROP and TRUNCATE would end a single read-only transaction
    text = mysql.TEXT(charset="utf8mb4", collation="utf8mb4_bin")  # the server's default may be Latin-1
    time = staticmethod(partial(mysql.DATETIME, fsp=6))  # the default drops fractions of a second
    cascades = """
        SELECT table_name FROM information_schema.referential_constraints
        WHERE unique_constraint_schema = COALESCE(:schema, DATABASE()) AND referenced_table_name = :name
        AND delete_rule NOT IN ('RESTRICT', 'NO ACTION')"""

    @contextmanager
    def turn(self, table: sa.Table) -> Iterator[None]:
        name = storage.fingerprint("ccn-tasks", table.name)  # a lock's name may have 64 characters
        while not self.connection.scalar(sa.select(sa.func.get_lock(name, 60))):  # held until the connection closes
            continue
        self.run("SET SESSION sql_mode = CONCAT(@@sql_mode, ',STRICT_ALL_TABLES')")  # never cut a value to fit
        self.run("SET SESSION default_storage_engine = InnoDB")
        yield

    def stored_types(self, table: sa.Table) -> dict[str, str] | None:
        if (types := super().stored_types(table)) is None:
            return None
        options = sa.inspect(self.connection).get_table_options(table.name, table.schema)
        if (engine := options.get(f"{self.connection.dialect.name}_engine")) in ("MyISAM", "Aria", "MEMORY"):
            raise SetupError(
                f"The table {quote(table.fullname)} must have transactions, or a failed write would lose its rows, but "
                f"its engine is {engine}. Alter it to InnoDB."
            )
        return types

    def delete(self, statement: sa.Delete) -> None:
        """Delete with no cascade, since `dependents` cannot see a table on which this account has no privileges."""
        with self.connection.begin_nested() as trial:  # fails if a foreign key forbids the deletion
            super().delete(statement)
            trial.rollback()
        self.run("SET foreign_key_checks = 0")
        super().delete(statement)
        self.run("SET foreign_key_checks = 1")

    def widen(self, column: sa.Column) -> None:
        """MODIFY replaces the whole definition, so the column's constraints and comment are repeated."""
        table = self.names.format_table(column.table)
        definition = self.run(f"SHOW CREATE TABLE {table}").one()[1]
        stored = re.search(rf"(?im)^  .{re.escape(column.name)}. \S+?(?: unsigned)?( .*?)?,?$", definition)
        rest = (stored and stored[1]) or ""
        change = f"{self.names.format_column(column)} {self._type(column)}{rest.replace('%', '%%')}"
        self.run(f"ALTER TABLE {table} MODIFY {change}")


class DuckDB(Backend):
    """DuckDB, whose file only one process can have open at a time."""

    folds_case = True
    read_only = "ROLLBACK; BEGIN TRANSACTION READ ONLY"
    _writing = threading.Lock()

    def select(self, query: str) -> Generator[pa.Table, None, None]:
        if len(self.driver.extract_statements(query)) > 1:  # the driver would run them all, even a COMMIT
            raise SetupError("A query must be one statement, but this has several.")
        # The driver can ignore a time limit's signal for minutes, so it runs in a thread while this one waits.
        with closing(super().select(query)) as batches, ThreadPoolExecutor(1) as pool:
            try:
                while (batch := pool.submit(next, batches, None).result()) is not None:
                    yield batch
            except BaseException:
                self.driver.interrupt()
                raise

    @contextmanager
    def turn(self, table: sa.Table) -> Iterator[None]:
        with self._writing:
            yield

    def stored_types(self, table: sa.Table) -> dict[str, str] | None:
        """Use DESCRIBE, since the dialect's `get_columns` reads PostgreSQL catalogues that DuckDB lacks."""
        names = sa.inspect(self.connection).get_table_names(table.schema or "main")
        names += sa.inspect(self.connection).get_view_names(table.schema)
        if str.lower(table.name) not in map(str.lower, names):
            return None
        return {name: kind for name, kind, *_ in self.run(f"DESCRIBE {self.names.format_table(table)}")}

    def insert(self, table: sa.Table, rows: pa.Table) -> None:
        """DuckDB reads Arrow itself, which is far quicker than a statement for each row."""
        self.driver.register("ccn_batch", rows.rename_columns(table.columns.keys()))
        columns = ", ".join(map(self.names.format_column, table.columns))
        self.run(f"INSERT INTO {self.names.format_table(table)} ({columns}) SELECT * FROM ccn_batch")


def backend_of(connection: sa.Connection) -> Backend:
    """The backend for a connection's dialect."""
    known = {"postgresql": PostgreSQL, "sqlite": SQLite, "mysql": MariaDB, "mariadb": MariaDB, "duckdb": DuckDB}
    return known.get(connection.dialect.name, Backend)(connection)


def _type_name(kind: Any) -> str:
    """A type's name, with any limit on its decimals. MariaDB's DOUBLE(10, 2) rounds, so it must not pass for DOUBLE."""
    is_zoned = getattr(kind, "timezone", False)
    decimals = getattr(kind, "precision" if is_zoned else "scale", None)
    name = type(kind).__name__ + (" WITH TIME ZONE" if is_zoned else "")
    return name if decimals is None else f"{name}({decimals})"


def _array(cells: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):  # such as numbers and text in one column
        return text_array(cells)
