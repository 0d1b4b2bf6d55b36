"""The prepared table: a study's typed rows, or a benchmark's repetitions. It is the data that DVC versions."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.datasets import benchmarks, edu, ihdp
from ccn_tasks.errors import InputError, quote

TABLE, FACTS = "table.parquet", "prepared.json"


def write_raw(folder: Path) -> list[Path]:
    """The raw tables that data.dvc pins."""
    tables = {folder / "ihdp.csv": ihdp.TABLE.read_text("ascii"), folder / "edu.csv": edu.stand_in()}
    for path, text in tables.items():
        if path.exists() and path.read_bytes() != text.encode():
            raise InputError(f"{quote(path)} differs from the table that belongs there. Move or delete it first.")
    for path, text in tables.items():
        storage.write_text(path, text)
    return list(tables)


def is_official(benchmark: str, table: Path) -> bool:
    if benchmark != "ihdp" or table.is_dir() or table.suffix.lower() == ".npz":
        return benchmark == "ihdp"
    with table.open("rb") as file:
        return table.suffix.lower() == ".csv" and file.readline(4096).removeprefix(b"\xef\xbb\xbf")[:1].isdigit()


def read_raw(benchmark: str, location: Path) -> tuple[pd.DataFrame, values.Spelling]:
    """A benchmark's raw table. EDU's covariates go by position, whatever their names."""
    roles = ["treatment", "final"] if benchmark == "edu" else ["treatment", *ihdp.COVARIATES]
    with open_table(location, Reading(), roles) as source:
        table, header = source.read(), Header(source.header.names)
    table = table.rename(columns={found: name for name in roles if (found := header.get(name))})
    if benchmark == "edu":
        others = [name for name in table if name not in roles]
        if len(others) == len(edu.COVARIATES):
            table = table.rename(columns=dict(zip(others, edu.COVARIATES, strict=True)))
        elif set(roles) <= set(table) and not set(others) < set(edu.COVARIATES):
            raise InputError(
                f"EDU's file has 32 covariates beside treatment and final, but this one has {len(others)}."
            )
    return table, source.spelling


@dataclass(frozen=True)
class Prepared:
    folder: Path

    @classmethod
    def of_study(cls, sample: Sample, folder: Path) -> "Prepared":
        with storage.atomic_folder(folder, FACTS) as scratch:
            _seal(scratch, {"benchmark": None} | sample.save(scratch / TABLE))
        return cls(folder)

    @classmethod
    def of_benchmark(cls, benchmark: str, raw: Path, folder: Path, repetitions: int, first_seed: int) -> "Prepared":
        if is_official(benchmark, raw):
            data, draws = "official", list(islice(ihdp.read_official(raw), repetitions))
        else:
            cells, spelling = read_raw(benchmark, raw)
            recipe = edu if benchmark == "edu" else ihdp
            names = [name for name in ("treatment", "final", *recipe.COVARIATES) if name in cells]
            table = pd.DataFrame({name: values.numbers(cells[name], spelling) for name in names})
            data = "stand-in" if benchmark == "edu" and raw.read_bytes() == edu.stand_in().encode() else "simulated"
            draws = [recipe.simulate(table, first_seed + at) for at in range(repetitions)]
        with storage.atomic_folder(folder, FACTS) as scratch:
            stacked = pd.concat([drawn.assign(repetition=at) for at, drawn in enumerate(draws)], ignore_index=True)
            stacked.to_parquet(scratch / TABLE)
            _seal(scratch, {"benchmark": benchmark, "data": data, "repetitions": len(draws), "first_seed": first_seed})
        return cls(folder)

    @cached_property
    def facts(self) -> dict[str, Any]:
        facts = storage.read_json(self.folder / FACTS)
        if facts["table_hash"] != storage.digest(self.folder / TABLE):
            raise InputError(f"The prepared table in {quote(self.folder)} is damaged. Prepare it again.")
        return facts

    @property
    def benchmark(self) -> str | None:
        return self.facts["benchmark"]

    @cached_property
    def table(self) -> pd.DataFrame:
        return pd.read_parquet(self.folder / TABLE)

    @cached_property
    def sample(self) -> Sample:
        """A study's rows."""
        return Sample.load(self.table, self.facts)

    def drawn(self, repetition: int) -> pd.DataFrame:
        """One of a benchmark's repetitions, truth and all."""
        if repetition >= (count := self.facts["repetitions"]):
            advice = (
                "" if self.facts["data"] == "official" else " In a DVC project, raise its repetitions in params.yaml."
            )
            raise InputError(f"The prepared data has {count} repetitions, but more were asked for.{advice}")
        return self.table[self.table["repetition"] == repetition].reset_index(drop=True)

    def training_sample(self, repetition: int) -> Sample:
        sample = benchmarks.training_sample(self.drawn(repetition))
        about = {"benchmark": self.benchmark, "data": self.facts["data"], "hash": self.facts["table_hash"]}
        return replace(sample, notes=sample.notes | about)


def _seal(folder: Path, facts: dict[str, Any]) -> None:
    storage.write_json(folder / FACTS, facts | {"table_hash": storage.digest(folder / TABLE)})
