"""The options for reading a table."""

from dataclasses import dataclass

from ccn_tasks.errors import SetupError
from ccn_tasks.options import check_options, option


@dataclass(frozen=True)
class Reading:
    """Options for reading a table, for what cannot always be inferred from the file itself.

    Each field is a flag, a key under `reading` in a study file, and an argument of `read_table`.
    """

    encoding: str = option("the character encoding of a text file; default: utf-8", "utf-8")
    decimal: str | None = option("the decimal mark of numbers in text", None, choices=(".", ","), metavar=".|,")
    dates: str | None = option(
        "the order of day and month in a date such as 01/02/2024", None, choices=("day-first", "month-first")
    )
    sheet: str | None = option("the worksheet to read from a workbook; default: the one that holds the columns", None)
    first_year: int | None = option(
        "the earliest year that a two-digit year can mean", None, bounds=(1700, 2100), metavar="YEAR"
    )

    def __post_init__(self) -> None:
        check_options(self, SetupError)
