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
    """Write the built-in ihdp.csv and edu.csv, which data.dvc pins, into `folder`, and return their paths."""
    tables = {folder / "ihdp.csv": ihdp.TABLE.read_text("ascii"), folder / "edu.csv": edu.stand_in()}
    for path, text in tables.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise InputError(f"{quote(path)} differs from the built-in table of that name. Move or delete it first.")
    for path, text in tables.items():
        storage.write_text(path, text)
    return list(tables)


@contextmanager
def fetched(benchmark: str, table: str | None) -> Iterator[Path]:
    """Yield a local path to the user's `table`, or to a temporary copy of the built-in table if none is given."""
    if table:
        with storage.fetched(table) as path:
            yield path
        return
    with scratch.folder() as folder:
        write_raw(folder)
        yield folder / f"{benchmark}.csv"


def is_official(benchmark: str, table: Path) -> bool:
    """Return whether `table` is one of IHDP's published files, or a folder of them, which already hold outcomes."""
    if benchmark != "ihdp":
        return False
    if table.is_dir() or table.suffix.lower() == ".npz":
        return True
    with table.open("rb") as file:
        first_line = file.readline(4096).removeprefix(b"\xef\xbb\xbf")
    return table.suffix.lower() == ".csv" and first_line[:1].isdigit()


def read_raw(benchmark: str, location: Path) -> tuple[pd.DataFrame, values.Spelling]:
    """Return a raw benchmark table with standard column names, and its `Spelling`. EDU's covariates go by position."""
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
    """Return the kind of data ("official", "simulated" or "stand-in"), and a repetition of the benchmark per seed.

    Official IHDP files are not simulated: their own repetitions are returned, up to the number of seeds.
    """
    if is_official(benchmark, location):
        return "official", list(islice(ihdp.read_official(location), len(seeds)))
    cells, spelling = read_raw(benchmark, location)
    recipe = edu if benchmark == "edu" else ihdp
    names = [name for name in ("treatment", "final", *recipe.COVARIATES) if name in cells]
    table = pd.DataFrame({name: values.numbers(cells[name], spelling) for name in names})
    is_stand_in = benchmark == "edu" and location.read_bytes() == edu.stand_in().encode()
    return "stand-in" if is_stand_in else "simulated", [recipe.simulate(table, seed) for seed in seeds]
