"""What a training run is asked to do, and where its rows come from: a study's table, or a benchmark's recipe."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.files.sql import snapshots
from ccn_tasks.data.files.sql.locations import overridden
from ccn_tasks.data.files.writing import write_table
from ccn_tasks.data.study.roles import Roles, Trait
from ccn_tasks.data.validation import suites
from ccn_tasks.data.validation.rules import Suite
from ccn_tasks.datasets import benchmarks, raw_tables
from ccn_tasks.decision.request import Request
from ccn_tasks.designs.responses.ordered import find_scores, with_scores
from ccn_tasks.errors import InputError
from ccn_tasks.pipeline.prepared import DEFAULT_DRAWS, Prepared, PreparedBenchmark, PreparedStudy
from ccn_tasks.settings import Settings
from ccn_tasks.storage import Location
from ccn_tasks.study import Study, read_study

# Every study key outside these two sets goes into a plan's `data_options`, so a new key is never overlooked.
_TRACKED_APART = {"table", "query", "cohort", "cohort_query", "expectations", "settings", "repetitions"}
_CHANGE_NO_RESULT = {"dask", "operations"}


class RawTable(NamedTuple):
    """A table as it was read, and the suite that it must pass."""

    cells: pd.DataFrame
    spelling: Spelling
    suite: Suite


class PlannedCohort(NamedTuple):
    """The rows that a training run scores at its end: their location, the scoring options and the reading options."""

    location: Location
    request: Request
    reading: Reading


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """The specification of one training run: its data source, repetitions and settings. `make_plan` builds one."""

    source: str  # a benchmark's name, or a study file
    table: str | None  # the user's table, if any. No file made from it may have looser permissions
    repetitions: int | None
    settings: Settings
    dask: str | None = None

    @abstractmethod
    def read_raw(self) -> RawTable | None:
        """Return the raw table with the suite that it must pass, or None if the data comes already prepared."""

    @abstractmethod
    def write_prepared(self, folder: Path) -> Prepared:
        """Write the prepared table, which training reads, to `folder`, and return it."""

    @abstractmethod
    def cohort(self, data: Prepared, folder: Path) -> PlannedCohort:
        """Return the cohort that the run scores at its end. `folder` is the run's output folder."""

    @abstractmethod
    def data_options(self) -> dict[str, Any]:
        """Return every option that affects the run's results, other than files, settings and the repetition count."""

    def with_snapshots(self, folder: Path) -> Self:
        """Save the results of any SQL queries in `folder`, and return a plan that reads those, so all stages agree."""
        return self

    def files(self) -> dict[str, str | None]:
        """Return the locations of the user's `study`, `cohort` and `expectations` files, each None if not given."""
        return dict.fromkeys(("study", "cohort", "expectations"))

    def suite(self) -> Suite | None:
        """Return the user's own Great Expectations suite for cohorts, or None if there is none."""
        return None

    def policy(self) -> dict[str, Any] | None:
        """Return the policy to store in the bundle, in its JSON form, or None if there is none."""
        return None


@dataclass(frozen=True, kw_only=True)
class StudyPlan(Plan):
    """A run on a study. Each repetition is a new split of its rows."""

    study: Study

    def read_raw(self) -> RawTable:
        study = self.study
        roles = {role: getattr(study, role) for role in Roles.having(Trait.COLUMN)} | {"outcome": study.roles.outcomes}
        roles["dose"] = study.treatment if study.dose else None
        with open_table(study.table, study.reading, study.roles.named) as table:
            rows = table.read()
            scores = find_scores(rows, list(filter(None, map(table.header.get, roles["outcome"]))), table.spelling)
            return RawTable(with_scores(rows, scores), table.spelling, suites.shipped("study_raw", **roles))

    def write_prepared(self, folder: Path) -> Prepared:
        return PreparedStudy.write(self.study.sample(), folder)

    def cohort(self, data: Prepared, folder: Path) -> PlannedCohort:
        """Return the study's cohort to score, or its training table if it names no cohort."""
        return PlannedCohort(self.study.cohort or self.study.table, self.study.request, self.study.reading)

    def data_options(self) -> dict[str, Any]:
        return self.study.model_dump(mode="json", exclude=_TRACKED_APART | _CHANGE_NO_RESULT)

    def with_snapshots(self, folder: Path) -> Self:
        tables = {key: location for key in ("table", "cohort") if (location := getattr(self.study, key))}
        saved = {key: str(snapshots.saved(location, folder / f"{key}.parquet")) for key, location in tables.items()}
        return replace(self, table=saved["table"], study=self.study.model_copy(update=saved))

    def files(self) -> dict[str, str | None]:
        return {"study": self.source, "cohort": self.study.cohort, "expectations": self.study.expectations}

    def suite(self) -> Suite | None:
        return self.study.suite()

    def policy(self) -> dict[str, Any]:
        return self.study.policy.to_json()


@dataclass(frozen=True, kw_only=True)
class BenchmarkPlan(Plan):
    """A run on IHDP or EDU. Each repetition is a new draw of the data, with seeds counted from `first_seed`."""

    first_seed: int = 0

    def read_raw(self) -> RawTable | None:
        with raw_tables.fetched(self.source, self.table) as path:
            if raw_tables.is_official(self.source, path):
                return None
            cells, spelling = raw_tables.read_raw(self.source, path)
        return RawTable(cells, spelling, suites.shipped(f"{self.source}_raw"))

    def write_prepared(self, folder: Path) -> Prepared:
        seeds = range(self.first_seed, self.first_seed + (self.repetitions or DEFAULT_DRAWS))
        with raw_tables.fetched(self.source, self.table) as path:
            kind, draws = raw_tables.draw(self.source, path, seeds)
        facts = {"benchmark": self.source, "data": kind, "first_seed": self.first_seed}
        return PreparedBenchmark.write(draws, facts, folder)

    def cohort(self, data: Prepared, folder: Path) -> PlannedCohort:
        """Write the first draw's test rows to `folder`, and return them to score by the benchmark's first utility."""
        assert isinstance(data, PreparedBenchmark)
        rows = benchmarks.held_out(data.draw(0)).rename_axis("id").reset_index()
        columns = ["id", *benchmarks.covariates(rows), *rows.columns.intersection(["m", "v"])]
        write_table(rows[columns], folder / "cohort.csv", self.table)
        by_arm = next(iter(benchmarks.UTILITIES[self.source].values()))
        return PlannedCohort(folder / "cohort.csv", Request(dict(enumerate(by_arm)), id="id"), Reading())

    def data_options(self) -> dict[str, Any]:
        return {"benchmark": self.source, "first_seed": self.first_seed}


def make_plan(
    source: str,
    *,
    table: str | None = None,
    repetitions: int | None = None,
    settings: dict[str, Any] | None = None,
    first_seed: int = 0,
    dask: str | None = None,
    query: str | None = None,
) -> Plan:
    """Return the training plan for `source`: "ihdp", "edu" or a study file. The arguments override the study file."""
    if repetitions is not None and not 1 <= repetitions <= 1000:
        raise InputError(f"The number of repetitions must be from 1 to 1,000, but it is {repetitions}.")
    if source in benchmarks.BENCHMARKS:
        if query or storage.is_database(table or ""):
            raise InputError("A benchmark's table must be a file. To train on a query, write a study file.")
        return BenchmarkPlan(
            source=source,
            table=table,
            repetitions=repetitions,
            settings=Settings.from_mapping(settings or {}),
            dask=dask,
            first_seed=first_seed,
        )
    study = read_study(source)
    study = study.model_copy(update={"table": overridden(study.table, table, query)})
    return StudyPlan(
        source=source,
        table=study.table,
        repetitions=repetitions or study.repetitions,
        settings=Settings.from_mapping(asdict(study.settings) | (settings or {})),
        dask=dask or study.dask,
        study=study,
    )
