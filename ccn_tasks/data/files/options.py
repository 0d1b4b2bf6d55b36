"""The options for reading a table."""

from dataclasses import dataclass

from ccn_tasks.errors import SetupError
from ccn_tasks.options import check_options, option


@dataclass(frozen=True)
class Reading:
    """What a file may leave unclear about itself.

    Each field is a flag, a key under `reading` in a study file, and an argument of `read_table`.
    """

    encoding: str = option("of a text file; default: utf-8", "utf-8")
    decimal: str | None = option("the decimal mark in text", None, choices=(".", ","), metavar=".|,")
    dates: str | None = option("the order in a date such as 01/02/2024", None, choices=("day-first", "month-first"))
    sheet: str | None = option("of a workbook; default: the one that holds the columns", None)
    first_year: int | None = option(
        "of the century that two-digit years lie in", None, bounds=(1700, 2100), metavar="YEAR"
    )

    def __post_init__(self) -> None:
        check_options(self, SetupError)
