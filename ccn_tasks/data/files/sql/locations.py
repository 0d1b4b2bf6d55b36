"""Queries and tables of a database, as locations that can go wherever a file's can."""

import re
from pathlib import Path
from typing import Self
from urllib.parse import quote as escape

from ccn_tasks.errors import SetupError, quote
from ccn_tasks.storage import Location, is_database

_PASSWORD = re.compile(r"(://[^:/]*):[^@]*@([^?@]*@)*")
_RELATIVE_SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///)(?!/|file:|[A-Za-z]:)(.+)", re.DOTALL)


def without_password(text: str) -> str:
    """A database's URL less its password, and less its options, which may hold one. Other text is left alone."""
    return _PASSWORD.sub(r"\1@", text).partition("?")[0] if is_database(text) else text


class Database(str):
    """A SQLAlchemy URL. As text it has no password, so no message, log or manifest can show one. `url` is all of it."""

    url: str

    def __new__(cls, url: str, *_: object) -> Self:
        made = super().__new__(cls, without_password(url))
        made.url = url.url if isinstance(url, Database) else url
        return made


class Query(Database):
    """The rows that some SQL selects."""

    def __init__(self, url: str, sql: str) -> None:
        self.sql = sql


class Table(Database):
    """A table to write to. Its name may start with a schema's and a dot."""

    def __init__(self, url: str, name: str) -> None:
        self.name = name


def to_read(location: Location, query: str | None = None, option: str = "query") -> Location:
    """A `Query` if the location is a database, and otherwise itself. `option` is what the user calls the query."""
    if isinstance(location, Query) and query is None:
        return location
    _check_pair(location, query, option, "the SQL that selects its rows")
    return location if query is None else Query(_text(location), query)


def overridden(own: Location | None, location: Location | None, query: str | None) -> Location | None:
    """A study's `own` table, with the location or the query, or both, that a caller gives in their place."""
    if not (location := location or own):
        return None
    if query is None and isinstance(own, Query) and is_database(location):
        query = own.sql
    return to_read(location, query)


def to_write(location: Location, into: str | None = None, option: str = "into") -> Location:
    """A `Table` if the location is a database, and otherwise itself. `option` is what the user calls the name."""
    if isinstance(location, Table) and into is None:
        return location
    _check_pair(location, into, option, "the name of a table for the scores")
    return location if into is None else Table(_text(location), into)


def starting_at(url: str, folder: Path) -> str:
    """The URL, with a relative path to a SQLite file taken to start at `folder`."""
    relative = _RELATIVE_SQLITE.fullmatch(url)
    return f"{relative[1]}{escape(folder.as_posix(), safe='/: ')}/{relative[2]}" if relative else url


def _text(location: Location) -> str:
    return location if isinstance(location, str) else str(location)  # `str` would make plain text of a `Database`


def _check_pair(location: Location, given: str | None, option: str, meaning: str) -> None:
    shown = quote(without_password(str(location)))
    if is_database(location) and not (given and given.strip()):
        raise SetupError(
            f"{shown} names no file system, so it is taken for a database. That needs the option {option}: {meaning}."
        )
    if given is not None and not is_database(location):
        raise SetupError(f"The option {option} needs a database's URL, such as sqlite:///shop.db, but {shown} is none.")
