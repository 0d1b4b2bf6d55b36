"""The prepared table: a study's typed rows, or a benchmark's draws. It is the data that DVC versions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from ccn_tasks import storage
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.datasets import benchmarks
from ccn_tasks.designs.identifications.choosing import identification_of
from ccn_tasks.errors import InputError, quote

Repetition = int | str  # a number, or FINAL
FINAL = "final"  # the fit on all of a study's rows
DEFAULT_DRAWS = 10
TABLE = "table.parquet"
FACTS = "prepared.json"
PERSONAL = "personal.parquet"  # the columns that expressions use. Not hashed, so a new policy causes no retraining


@dataclass(frozen=True)
class Prepared(ABC):
    """A folder that holds the table as Parquet, and facts about it as JSON. `open_prepared` opens either kind."""

    folder: Path
    suite: ClassVar[str]  # the shipped suite that the table must pass
    exported: ClassVar[Repetition]  # the repetition whose model becomes the bundle

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The table's metadata from prepared.json. Raises InputError if the table does not match its `table_hash`."""
        facts = storage.read_json(self.folder / FACTS)
        if facts["table_hash"] != storage.digest(self.folder / TABLE):
            raise InputError(f"The prepared table in {quote(self.folder)} is damaged. Prepare it again.")
        return facts

    @cached_property
    def table(self) -> pd.DataFrame:
        """The whole prepared table, read from its Parquet file."""
        return pd.read_parquet(self.folder / TABLE)

    @abstractmethod
    def training_samples(self, repetitions: int | None, seed: int) -> dict[Repetition, Sample]:
        """Return the training rows of each model, by repetition."""

    @abstractmethod
    def evaluation_rows(self, repetitions: int | None, seed: int) -> Mapping[int, Sample | pd.DataFrame]:
        """Return, for each repetition, the table from which its evaluation selects its test rows."""


class PreparedStudy(Prepared):
    """A study's rows, which each repetition splits anew."""

    suite = "study_prepared"
    exported = FINAL

    @classmethod
    def write(cls, sample: Sample, folder: Path) -> Self:
        """Save a sample to `folder`, and return it as a prepared study."""
        with storage.atomic_folder(folder, FACTS) as unfinished:
            sample.personal.to_parquet(unfinished / PERSONAL, index=True)
            facts = replace(sample, personal=sample.personal[[]]).save(unfinished / TABLE)
            _write_facts(unfinished, {"benchmark": None} | facts)
        return cls(folder)

    @cached_property
    def sample(self) -> Sample:
        """The sample that was saved."""
        return replace(Sample.load(self.table, self.facts), personal=pd.read_parquet(self.folder / PERSONAL))

    def training_samples(self, repetitions: int | None, seed: int) -> dict[Repetition, Sample]:
        samples: dict[Repetition, Sample] = {FINAL: self.sample}
        for repetition, is_test in self._test_masks(repetitions, seed).items():
            samples[repetition] = self.sample.training_rows(is_test)
        return samples

    def evaluation_rows(self, repetitions: int | None, seed: int) -> dict[int, Sample]:
        return dict.fromkeys(self._test_masks(repetitions, seed), self.sample)

    def _test_masks(self, repetitions: int | None, seed: int) -> dict[int, np.ndarray]:
        """Return each repetition's test-row mask: at least the five folds, or none if it cannot be cross-fitted."""
        count = max(repetitions or 0, splits.FOLDS) * identification_of(self.sample).can_cross_fit(self.sample)
        masks = {repetition: splits.held_out(self.sample.key, repetition, seed) for repetition in range(count)}
        return {repetition: mask for repetition, mask in masks.items() if mask.any()}


class PreparedBenchmark(Prepared):
    """A benchmark's draws, one for each repetition, with their true outcomes."""

    suite = "benchmark_prepared"
    exported = 0

    @classmethod
    def write(cls, draws: list[pd.DataFrame], facts: dict[str, Any], folder: Path) -> Self:
        """Save the draws to `folder`, and return them as prepared. `facts` gives the `benchmark` and kind of `data`."""
        numbered = [draw.assign(repetition=repetition) for repetition, draw in enumerate(draws)]
        with storage.atomic_folder(folder, FACTS) as unfinished:
            pd.concat(numbered, ignore_index=True).to_parquet(unfinished / TABLE)
            _write_facts(unfinished, facts | {"repetitions": len(draws)})
        return cls(folder)

    def draw(self, repetition: int) -> pd.DataFrame:
        """Return one repetition's rows, with their true outcomes. Raise InputError if there is no such repetition."""
        count = self.facts["repetitions"]
        if repetition >= count:
            is_official = self.facts["data"] == "official"
            advice = "" if is_official else " In a DVC project, raise its repetitions in params.yaml."
            raise InputError(f"The prepared data has {count} repetitions, but more were asked for.{advice}")
        return self.table[self.table["repetition"] == repetition].reset_index(drop=True)

    def training_samples(self, repetitions: int | None, seed: int) -> dict[Repetition, Sample]:
        notes = {"benchmark": self.facts["benchmark"], "data": self.facts["data"], "hash": self.facts["table_hash"]}
        samples: dict[Repetition, Sample] = {}
        for repetition, draw in self.evaluation_rows(repetitions, seed).items():
            sample = benchmarks.training_sample(draw)
            samples[repetition] = replace(sample, notes=sample.notes | notes)
        return samples

    def evaluation_rows(self, repetitions: int | None, seed: int) -> dict[int, pd.DataFrame]:
        count = repetitions or min(DEFAULT_DRAWS, self.facts["repetitions"])
        return {repetition: self.draw(repetition) for repetition in range(count)}


def open_prepared(folder: Path) -> Prepared:
    """Open the prepared study or benchmark that the stage `prepare` wrote to a folder."""
    kind = PreparedBenchmark if storage.read_json(folder / FACTS)["benchmark"] else PreparedStudy
    return kind(folder)


def model_path(models: Path, repetition: Repetition) -> Path:
    """Return the path of a repetition's saved model in a run's folder of models."""
    return models / f"{repetition:0>3}.npz"


def _write_facts(folder: Path, facts: dict[str, Any]) -> None:
    storage.write_json(folder / FACTS, facts | {"table_hash": storage.digest(folder / TABLE)})
