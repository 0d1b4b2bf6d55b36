"""The benchmarks' raw tables: writing the built-in ones, reading a user's, and drawing repetitions from either."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pandas as pd

from ccn_tasks import scratch, storage
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.datasets import edu, ihdp
from ccn_tasks.errors import InputError, quote


def write_raw(folder: Path) -> list[Path]:
    """Write the built-in tables, which data.dvc pins, and return their paths."""
    tables = {folder / "ihdp.csv": ihdp.TABLE.read_text("ascii"), folder / "edu.csv": edu.stand_in()}
    for path, text in tables.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise InputError(f"{quote(path)} differs from the table that belongs there. Move or delete it first.")
    for path, text in tables.items():
        storage.write_text(path, text)
    return list(tables)


@contextmanager
def fetched(benchmark: str, table: str | None) -> Iterator[Path]:
    """A local path to the user's table, or with none to the built-in one."""
    if table:
        with storage.fetched(table) as path:
            yield path
        return
    with scratch.folder() as folder:
        write_raw(folder)
        yield folder / f"{benchmark}.csv"


def is_official(benchmark: str, table: Path) -> bool:
    """Whether this is one of IHDP's published files, or a folder of them. They have their outcomes already."""
    if benchmark != "ihdp":
        return False
    if table.is_dir() or table.suffix.lower() == ".npz":
        return True
    with table.open("rb") as file:
        first_line = file.readline(4096).removeprefix(b"\xef\xbb\xbf")
    return table.suffix.lower() == ".csv" and first_line[:1].isdigit()


def read_raw(benchmark: str, location: Path) -> tuple[pd.DataFrame, values.Spelling]:
    """A raw table's cells, under the recipe's names. EDU's covariates go by position, whatever their names."""
    needed = ["treatment", "final"] if benchmark == "edu" else ["treatment", *ihdp.COVARIATES]
    with open_table(location, Reading(), needed) as source:
        table = source.read()
        header = Header(source.header.names)
    table = table.rename(columns={column: name for name in needed if (column := header.get(name))})
    if benchmark == "edu":
        others = [name for name in table if name not in needed]
        if len(others) == len(edu.COVARIATES):
            table = table.rename(columns=dict(zip(others, edu.COVARIATES, strict=True)))
        elif set(needed) <= set(table) and not set(others) < set(edu.COVARIATES):
            raise InputError(
                f"EDU's file has 32 covariates beside treatment and final, but this one has {len(others)}."
            )
    return table, source.spelling


def draw(benchmark: str, location: Path, seeds: range) -> tuple[str, list[pd.DataFrame]]:
    """The kind of data ("official", "simulated" or "stand-in"), and a draw for each seed.

    Official files give the draws that they hold, up to that many.
    """
    if is_official(benchmark, location):
        return "official", list(islice(ihdp.read_official(location), len(seeds)))
    cells, spelling = read_raw(benchmark, location)
    recipe = edu if benchmark == "edu" else ihdp
    names = [name for name in ("treatment", "final", *recipe.COVARIATES) if name in cells]
    table = pd.DataFrame({name: values.numbers(cells[name], spelling) for name in names})
    is_stand_in = benchmark == "edu" and location.read_bytes() == edu.stand_in().encode()
    return "stand-in" if is_stand_in else "simulated", [recipe.simulate(table, seed) for seed in seeds]
