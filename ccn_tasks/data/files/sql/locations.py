"""Queries and tables of a database, as locations that can go wherever a file's can."""

import os
import re
from pathlib import Path
from typing import Self
from urllib.parse import quote as escape

from ccn_tasks.errors import SetupError, quote
from ccn_tasks.storage import Location, is_database

WITHHELD = "(withheld)"
_URL = re.compile(
    r"(?P<scheme>[\w+]+://)(?:(?P<user>[\w.%+$@\\{}\[\]-]*)(?P<password>:[^@]*)?@)?"
    r"(?P<place>(?:\[[^/@]*\]|[\w.%,\\-]*)(?::\d+)?(?:/[^?@]*)?)(?:\?(?:[\w.-]+=.*)?)?",
    re.DOTALL,
)
_FILE = r"(?:sqlite|duckdb)(?:\+\w+)?:///"
_RELATIVE_FILE = re.compile(rf"({_FILE})(?!/|\w*:)(.+)", re.DOTALL)
_LOGIN = re.compile(r"(?:password|passwd|pwd|token|secret)\s*=|:(?![\\])[^:@]*@", re.IGNORECASE)


def without_password(text: str) -> str:
    """A database's URL less its password, and less its options, which may hold one.

    Nothing is shown of an address that does not parse, since its password could be anywhere. Other text is left alone.
    """
    if not is_database(text):
        return WITHHELD if _is_mistyped(text) else text
    if re.match(_FILE, text):
        return text.partition("?")[0]
    if url := _URL.fullmatch(text):
        user = url["user"] and url["user"].partition("@")[0]  # what follows may be a domain, or a mistyped password
        shown = url["place"] if user is None else f"{user}@{url['place']}"
        has_at_in_options = re.search(r":\d+/.*\?", url["password"] or "")  # so the port was taken for a password
        if not _LOGIN.search(shown) and not has_at_in_options:
            return url["scheme"] + shown
    return f"{text.partition('://')[0]}://{WITHHELD}"


def mistyped() -> SetupError:
    """The error for an address that does not parse."""
    return SetupError(
        "A database's URL must be like postgresql://user@host:5432/name or sqlite:///shop.db, with nothing before it, "
        'and with any "@" in a password written as %40. This address is not, and it may hold a password, so it is '
        "not shown."
    )


def check_address(location: Location) -> None:
    """Refuse a mistyped database URL. Taken for a file's name, it would appear in errors with its password."""
    if not is_database(location) and _is_mistyped(str(location)):
        raise mistyped()


def _is_mistyped(text: str) -> bool:
    """Whether the text seems to hold a password, and names neither a file nor a file system."""
    if re.match(r"(\w+::)*[\w+]+://", text):  # the URL of a file system
        return False
    is_file = os.path.exists(text) or text.lower().endswith((".csv", ".tsv", ".parquet"))  # noqa: PTH110  (never raises)
    return bool(_LOGIN.search(text)) and not is_file


class Database(str):
    """A SQLAlchemy URL whose text omits the password, so that no message or log can show it. `url` is the full URL."""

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
    """Return the study's `own` table, with its location or query replaced by any that the caller gave."""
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
    """The URL, with a relative path to a SQLite or DuckDB file taken to start at `folder`."""
    relative = _RELATIVE_FILE.fullmatch(url)
    return f"{relative[1]}{escape(folder.as_posix(), safe='/: ')}/{relative[2]}" if relative else url


def _text(location: Location) -> str:
    return location if isinstance(location, str) else str(location)  # `str` would make plain text of a `Database`


def _check_pair(location: Location, given: str | None, option: str, meaning: str) -> None:
    check_address(location)
    if is_database(location) and not (given and given.strip()):
        shown = quote(without_password(str(location)))
        raise SetupError(
            f"{shown} names no file system, so it is taken for a database. That needs the option {option}: {meaning}."
        )
    if given is not None and not is_database(location):  # the location may hold a password, so it is not shown
        raise SetupError(
            f"The option {option} needs a database's URL, such as sqlite:///shop.db, but it was given none."
        )
