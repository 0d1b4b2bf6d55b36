"""Reading CSV, TSV and other delimited text files in batches, with every cell as text."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from ccn_tasks.data.cells.names import check_header, label
from ccn_tasks.data.cells.values import NA
from ccn_tasks.data.files.layout import HEAD, drop_blank_rows, find_header
from ccn_tasks.errors import InputError, private, quote

SEPARATORS = ",;\t|"
BLOCK = 4 << 20  # bytes; also the longest row
COLUMNS_A_BLOCK = 200  # a wider table joins several blocks into a batch, since each column has a fixed cost
_BREAK = re.compile("[\r\n]+")


class Delimited:
    """A reader of a delimited text file, which infers the separator and the header row from the first lines."""

    def __init__(self, path: Path, encoding: str, wanted: Collection[str]) -> None:
        self.path = path
        self.encoding = encoding
        try:
            with path.open(encoding=encoding, newline="") as file:
                lines = list(islice(iter(lambda: file.readline(BLOCK), ""), HEAD))
        except (UnicodeError, LookupError) as error:
            raise self._unreadable(error) from None
        if lines:
            lines[0] = lines[0].removeprefix("\ufeff")
        if not "".join(lines).strip():
            raise InputError(f"The file {quote(path.name)} must hold a table, but it is empty.")
        try:
            parsed = {mark: list(csv.reader(lines, delimiter=mark, skipinitialspace=True)) for mark in SEPARATORS}
        except csv.Error as error:
            raise self._unreadable(error) from None
        fits = {mark: find_header(rows, wanted) for mark, rows in parsed.items()}
        self.separator = max(SEPARATORS, key=lambda mark: fits[mark][0])
        self.header_row = fits[self.separator][1] + 1
        self.names = [label(name) for name in parsed[self.separator][self.header_row - 1]]
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        list(islice(reader, self.header_row))
        self.skip = reader.line_num
        self.has_rows = any(line.strip() for line in lines[reader.line_num :])
        padded = "".join(lines[self.skip - 1 :])
        self.padded = all(name.startswith(" ") for name in lines[self.skip - 1].split(self.separator)[1:])
        self.padded &= len(self.names) > 1
        if any(self._holds_rows(name, at, lines=2) for at, name in enumerate(self.names)):
            raise self._stray_quote(self.header_row)
        check_header(self.names)
        # R quotes all text, its header too, and leaves bare only numbers and the NA of a missing value.
        self.quotes_text = lines[self.skip - 1].count('"') >= 2 * len(self.names)
        self.quotes_follow_spaces = self.padded and re.search(re.escape(self.separator) + ' +"', padded) is not None

    def batches(self, names: list[str], size: int) -> Iterator[pd.DataFrame]:
        """Yield DataFrames of all the columns as text, ignoring `names` and `size`. Rows have spreadsheet numbers."""
        if not self.has_rows:
            yield pd.DataFrame(columns=self.names, dtype="str")
            return
        if self.quotes_follow_spaces:
            raise InputError(
                f"In {quote(self.path.name)} a quoted value must come straight after its separator, but there is a "
                "space between. Save the file without spaces after the separators."
            )
        fields = [str(at) for at in range(len(self.names))]
        ragged: list[Any] = []
        skipped: list[int] = []

        def on_ragged(row: Any) -> str:
            if row.text.strip(" \t\r\n`" + self.separator):
                ragged.append(row)
                return "error"
            skipped.append(row.number)
            return "skip"

        start = self.header_row + 1
        waiting: list[tuple[pa.RecordBatch, np.ndarray]] = []
        try:
            with arrow_csv.open_csv(
                pa.input_stream(self.path, compression=None),
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=BLOCK,
                    skip_rows=self.skip,
                    column_names=fields,
                    encoding=self.encoding,
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_ragged,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(fields, pa.string()),
                    null_values=[NA],
                    strings_can_be_null=self.quotes_text,
                    quoted_strings_can_be_null=False,
                ),
            ) as reader:
                for batch in reader:
                    rows = np.arange(start, start + len(batch) + len(skipped))
                    rows = rows[~np.isin(rows, skipped)][: len(batch)]
                    start = rows[-1] + 1 if len(rows) else start
                    waiting.append((batch, rows))
                    if len(waiting) * COLUMNS_A_BLOCK >= len(fields):
                        yield self._frame(waiting)
                        waiting.clear()
                if waiting:
                    yield self._frame(waiting)
                elif start == self.header_row + 1:
                    yield pd.DataFrame(columns=self.names, dtype="str")
        except (pa.ArrowInvalid, UnicodeError) as error:
            if "straddl" in str(error):
                raise InputError(
                    f"A row of {quote(self.path.name)} may be {BLOCK >> 20} MB long, but row {start} runs on past "
                    'that. Look there for a quote (") that is never closed.'
                ) from None
            if not ragged:
                raise self._unreadable(error) from None
            if _BREAK.search(ragged[0].text.strip()):
                raise self._stray_quote(ragged[0].number) from None
            raise InputError(
                f"Every row of {quote(self.path.name)} must have {len(self.names)} fields, as its header does, but "
                f"row {ragged[0].number} has {ragged[0].actual_columns}: {private(quote(ragged[0].text))}."
            ) from None

    def _frame(self, blocks: list[tuple[pa.RecordBatch, np.ndarray]]) -> pd.DataFrame:
        """Return one DataFrame, without blank rows, from pairs of an Arrow batch and its row numbers."""
        batches, numbers = zip(*blocks, strict=True)
        batch = pa.concat_batches(batches) if len(batches) > 1 else batches[0]
        rows = np.concatenate(numbers)
        if self.quotes_text:
            batch = pa.record_batch([column.fill_null("") for column in batch.columns], batch.schema.names)
        self._check_quotes(batch, rows)
        table = batch.to_pandas(use_threads=False)
        table.columns = pd.Index(self.names, dtype=object)  # much faster to look up in than pandas' own strings
        table.index = rows
        if self.padded:
            table = table.apply(lambda column: column.str.removeprefix(" "))
        return drop_blank_rows(table)

    def _check_quotes(self, batch: pa.RecordBatch, rows: np.ndarray) -> None:
        """Raise InputError if an unclosed quote has pulled later rows into a cell. Real multi-line text is allowed."""
        for at, column in enumerate(batch.columns):
            content = column.buffers()[2].to_pybytes()
            if b"\n" not in content and b"\r" not in content:
                continue
            broken = np.flatnonzero(compute.match_substring_regex(column, _BREAK.pattern))
            texts = column.take(broken).to_pylist()
            # Among many multi-line notes, some will have one row's worth of separators by chance.
            for row, text in zip(rows[broken], texts, strict=True):
                if self._holds_rows(text, at, lines=1 if len(texts) < 10 else 3):
                    raise self._stray_quote(row)

    def _holds_rows(self, text: str, column: int, lines: int) -> bool:
        """Return whether a cell holds the rest of its row plus `lines` or more rows, as an unclosed quote gives."""
        if not self.padded:  # a comma with a space after it belongs to prose
            text = text.replace(f"{self.separator} ", " ")
        opening, *rest = _BREAK.split(text)
        full = len(self.names) - 1
        counts = [line.count(self.separator) for line in rest if line.strip() or column == 0]
        if len(counts) < lines or opening.count(self.separator) < full - column:
            return False
        return 2 * (counts[:-1].count(full) + (counts[-1] in (column, full))) > len(counts)

    def _stray_quote(self, row: int) -> InputError:
        return InputError(
            f'In {quote(self.path.name)} a quote (") must be closed within its cell, but the one in row {row} runs on '
            "into the rows below. Remove it, or write it twice inside a quoted cell."
        )

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(
            f"The file {quote(self.path.name)} must be a text table in the encoding {self.encoding}, but it is not "
            f"({private(error)}). Save it as CSV UTF-8, or name its encoding with the encoding option, such as cp1252. "
            "Other formats are known by their ending, such as .parquet or .xlsx."
        )
