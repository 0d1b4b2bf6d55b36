"""Reading the table columns that expressions use, as arrays of numbers."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header, Labels, key
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.decision.expressions.language import Label, column_names

USED = "used by a utility, a cost, an eligibility test or a rule"
Levels = Mapping[str, Sequence[str]]


class Columns(Mapping[str | Label, np.ndarray]):
    """A mapping from a table's column names to arrays of numbers, each parsed when it is first asked for.

    Dates are days since 1970. A `Label` as the key gives the result of that category test. `levels` holds the
    categories seen in training, by the normalised name (`key`) of their column.
    """

    def __init__(
        self, table: pd.DataFrame, spelling: values.Spelling | None = None, levels: Levels | None = None
    ) -> None:
        self.table = table
        self.levels = levels or {}
        self.spelling = spelling or values.Spelling()
        self.positions = range(len(table))
        self.header = Header(table.columns.tolist())
        self._read: dict[str | Label, np.ndarray] = {}

    def __getitem__(self, name: str | Label) -> np.ndarray:
        self.load([name])
        return self._read[name][self.positions.start : self.positions.stop]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table.columns)

    def __len__(self) -> int:
        return self.table.shape[1]

    def load(self, names: Iterable[str | Label]) -> None:
        """Parse and cache these inputs for the whole table, so that a bad cell raises InputError at once."""
        for name in names:
            if name in self._read:
                continue
            if isinstance(name, Label):
                column = self._column(name.column)
                levels = self.levels.get(key(name.column), ())
                self._read[name] = matches(column, name, levels, keep_na=self._keeps_na(column, name, levels))
            else:
                self._read[name] = values.quantities(self._column(name), self.spelling)

    def typed(self, inputs: list[str | Label]) -> pd.DataFrame:
        """Return the columns that these inputs read, with numbers parsed, so that the file's format is irrelevant."""
        columns = {name: self[name] if name in inputs else self._column(name).array for name in column_names(inputs)}
        return pd.DataFrame(columns, index=self.table.index)

    def part(self, rows: slice) -> "Columns":
        """Return a view of a slice of the rows, which shares this object's cache of parsed columns."""
        part = copy(self)
        part.positions = self.positions[rows]
        return part

    def take(self, rows: np.ndarray, *, only_read: bool = False) -> "Columns":
        """Return a copy of these rows of the whole table. For speed, `only_read` keeps only the parsed columns."""
        table = pd.DataFrame(index=self.table.index[rows]) if only_read else self.table.iloc[rows]
        taken = Columns(table, self.spelling, self.levels)
        taken._read = {name: column[rows] for name, column in self._read.items()}
        return taken

    @classmethod
    def joined(cls, parts: Sequence["Columns"]) -> "Columns":
        """Return one `Columns` that concatenates the rows of the parts' whole tables."""
        whole = cls(pd.concat([part.table for part in parts]), parts[0].spelling, parts[0].levels)
        read = [name for name in parts[0]._read if all(name in part._read for part in parts)]
        whole._read = {name: np.concatenate([part._read[name] for part in parts]) for name in read}
        return whole

    def row(self, at: int) -> str:
        """Return the name by which an error message refers to the row at position `at`."""
        return values.row_name(self.table.index, self.positions[at])

    def gap(self, inputs: list[str | Label], at: int) -> str | None:
        """Return the name of the first of these inputs' columns that is empty in row `at`, or None if none is."""
        return next(iter(column_names(name for name in inputs if np.isnan(self[name][at]))), None)

    def _keeps_na(self, column: pd.Series, label: Label, levels: Sequence[str]) -> bool:
        """Return whether "NA" is a category here, not a missing value. The first batch decides for later ones."""
        settled = self.spelling.na_labels
        if label.column not in settled:
            settled[label.column] = na_is_label(label, levels, self.spelling, column)
        return settled[label.column] or values.NA in label.beside

    def _column(self, name: str) -> pd.Series:
        return self.table[self.header.find(name, USED)]


def spellings(text: str) -> list[str]:
    """Return the equivalent spellings of a category. Yes, true and 1 are one, as booleans are read as numbers."""
    truth = values.BOOLEANS | {"1": 1.0, "0": 0.0}
    return [word for word, number in truth.items() if number == truth.get(key(text))] or [text]


def levels_of(encoder: Encoder) -> Levels:
    """Return each categorical covariate's training categories, by normalised column name, for `Columns`."""
    return {key(column.name): column.levels for column in encoder.categories}


def level_named(text: str, levels: Sequence[str]) -> int | None:
    """Return the index in `levels` of the category that `text` names, in any of its spellings, or None."""
    known = Labels(levels)
    return next((at for word in (text, *spellings(text)) if (at := known.get(word)) is not None), None)


def na_is_label(
    label: Label, levels: Sequence[str], spelling: values.Spelling, column: pd.Series | None = None
) -> bool:
    """Return whether the text "NA" is a real category in the label's column, and not a missing value.

    The answer rests on the training categories (`levels`), the categories that the policy names, and any cells given.
    """
    named = [text for text in (label.text, *label.beside) if not Label(label.column, text).asks_if_empty]
    if values.NA in (*levels, *named):
        return True
    if "" in levels and spelling.na_is_gap is None:  # training had gaps, which may have been written so
        return False
    named += filter(None, levels)
    return spelling.keeps_na(named) if column is None else values.na_is_label(column, spelling, named)


def matches(column: pd.Series, label: Label, levels: Sequence[str], *, keep_na: bool = False) -> np.ndarray:
    """Return, for each cell, 1 if it equals the label's category, 0 if it does not, and NaN if it is empty.

    A label that tests for an empty cell gives 1 or 0. A cell that the model reads as one of its training `levels`
    counts as that level. No cell's result depends on another row.
    """
    if label.asks_if_empty:
        return values.is_missing(column, keep_na=keep_na).astype(np.float64)
    wanted = spellings(label.text)
    # Only training can show that 1 is 01 with its zero dropped, and not another code.
    rivals = [label.text.strip().lstrip("0") or "0"] if re.fullmatch(r"0\d+", label.text.strip()) else []
    na = [values.NA] if keep_na and values.NA not in wanted else []
    levels = [*levels, values.NA] if levels and keep_na and values.NA not in levels else levels
    position = values.Positions(["", *wanted, *rivals, *na])(column)
    equal = (position > 0) & (position <= len(wanted))
    if levels:
        level = values.Positions(levels)(column)
        equal = np.where(level < 0, equal, level == level_named(label.text, levels))
    return np.where(position == 0, np.nan, equal)
