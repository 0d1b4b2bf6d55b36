"""What a section of the report is made of. report.html has a macro for each kind of block, and escapes all text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.evaluation.report.numbers import decimals, fixed, parts
from ccn_tasks.intervals import Interval


class Text(NamedTuple):
    """A block of text. Its kind is "heading", which starts a section, "subheading", "paragraph", "note" or "code"."""

    text: str
    kind: str = "paragraph"


@dataclass(frozen=True)
class Picture:
    """A figure in the report: the `name` of its function in `figures`, its alt text, and any extra arguments."""

    kind: ClassVar[str] = "picture"
    name: str
    words: str
    arguments: tuple[str, ...] = ()


class Cell(NamedTuple):
    """A cell of a table as it is printed, with any small print below."""

    text: str
    below: str = ""


@dataclass(frozen=True)
class ReportTable:
    """Rows of text, `Cell`s, numbers and intervals. The numbers in a column get one precision.

    The first `words` columns are set to the left, and the rest to the right.

    >>> ReportTable(["Arm", "Mean"], [["a", 1234.5], ["b", 12.345]]).cells
    [(Cell(text='a', below=''), Cell(text='1,234', below='')), (Cell(text='b', below=''), Cell(text='12', below=''))]
    """

    kind: ClassVar[str] = "table"
    headings: Sequence[str]
    rows: Sequence[Sequence[Any]]
    words: int = 1

    @property
    def cells(self) -> list[tuple[Cell, ...]]:
        """Return the rows as formatted `Cell`s, with one precision for each column."""
        return list(zip(*map(_printed, zip(*self.rows, strict=True)), strict=True))


class Tile(NamedTuple):
    """One of the headline numbers at the top of the report, with its name above and small print below."""

    name: str
    value: str
    below: str


Block = Text | Picture | ReportTable
Section = Callable[[Metrics, Names], Iterator[Block]]  # it yields nothing if it has nothing to say
Part = TypeVar("Part")
ByKey = Sequence[
    tuple[str, Callable[[Metrics, Names], Iterable[Part]]]
]  # each with the key of the estimand that it shows


def parts_of(listed: ByKey[Part], metrics: Metrics, names: Names) -> list[Part]:
    """Call each listed function whose key has a result in `metrics`, and return all that they yield in one list."""
    return [part for key, make in listed if metrics[key] for part in make(metrics, names)]


def _printed(column: Sequence[Any]) -> list[Cell]:
    numbers: list[Any] = [value for value in column if isinstance(value, dict | float | int)]
    places = decimals(numbers)

    def printed(value: Any) -> Cell:
        if isinstance(value, Cell):
            return value
        if isinstance(value, dict):
            return Cell(*parts(cast(Interval, value), places))
        return Cell(value if isinstance(value, str) else fixed(value, places))

    return list(map(printed, column))
