"""The stages of a training run, as plain functions from files to files. DVC and Prefect both call these.

`operations.staleness` follows the names that each stage uses, so a stage takes only the arguments that it needs.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from ccn_tasks import scratch, storage
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.files.writing import write_table
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.data.validation import gates, suites
from ccn_tasks.datasets import benchmarks
from ccn_tasks.decision.request import Request
from ccn_tasks.errors import InputError
from ccn_tasks.pipeline import prepared
from ccn_tasks.pipeline.prepared import Prepared
from ccn_tasks.processes import in_processes
from ccn_tasks.settings import Settings
from ccn_tasks.storage import Location
from ccn_tasks.study import Study, read_study

Repetition = int | str  # a number, or FINAL
FINAL = "final"  # the model that becomes a study's bundle


@dataclass(frozen=True)
class Plan:
    """One training run: of a benchmark, or of a study."""

    source: str
    study: Study | None
    table: str | None  # a benchmark's, if not the built-in one
    repetitions: int
    settings: Settings = field(default_factory=Settings)
    first_seed: int = 0
    dask: str | None = None

    @classmethod
    def of(
        cls,
        source: str,
        *,
        table: str | None = None,
        repetitions: int | None = None,
        settings: dict[str, Any] | None = None,
        first_seed: int = 0,
        dask: str | None = None,
    ) -> "Plan":
        """`source` is "ihdp", "edu" or a study file. What is given here overrides the study file."""
        if repetitions is not None and not 1 <= repetitions <= 1000:
            raise InputError(f"The repetitions must number from 1 to 1,000, but they number {repetitions}.")
        if source in benchmarks.BENCHMARKS:
            return cls(source, None, table, repetitions or 0, Settings.from_mapping(settings or {}), first_seed, dask)
        study = read_study(source)
        study = study.model_copy(update={"table": table or study.table})
        chosen = Settings.from_mapping(asdict(study.settings) | (settings or {}))
        return cls(source, study, None, repetitions or study.repetitions, chosen, first_seed, dask or study.dask)

    @property
    def origin(self) -> str | None:
        """The user's table. Nothing that is made from it may be more open to other accounts than it is."""
        return self.study.table if self.study else self.table


def validate(plan: Plan, report: Path) -> None:
    """Gate the raw table. `report` gets the Data Docs and any offending rows."""
    guard(report, plan.origin)
    if study := plan.study:
        roles = {role: getattr(study, role) for role in ("treatment", "outcome", "id", "cluster", "weight")}
        with open_table(study.table, study.reading, study.roles.named) as table:
            suite = suites.shipped("study_raw", **roles)
            gates.validate(table.read(), suite, table.spelling, report / "raw", source=plan.origin)
        return
    with _raw(plan) as raw:
        if not prepared.is_official(plan.source, raw):  # official files are already prepared, and are gated as such
            cells, spelling = prepared.read_raw(plan.source, raw)
            suite = suites.shipped(f"{plan.source}_raw")
            gates.validate(cells, suite, spelling, report / "raw", source=plan.origin)


def prepare(plan: Plan, folder: Path, report: Path) -> Prepared:
    """Type a study's rows, or draw a benchmark's repetitions. Then gate the result."""
    guard(folder, plan.origin)
    if plan.study:
        data = Prepared.of_study(plan.study.sample(), folder)
    else:
        with _raw(plan) as raw:
            data = Prepared.of_benchmark(plan.source, raw, folder, plan.repetitions or 10, plan.first_seed)
    storage.restrict(folder, plan.origin)
    suite = suites.shipped("study_prepared" if plan.study else "benchmark_prepared")
    gates.validate(data.table, suite, Spelling(), report / "prepared", source=plan.origin)
    return data


def check(plan: Plan, data: Prepared) -> None:
    """Refuse before any training a study that could not be evaluated or scored after it."""
    from ccn_tasks.evaluation.crossfit import cross_fitting

    if study := plan.study:
        cross_fitting.check(data.sample, study.goal(data.sample.arms), study.subgroups)
        study.request.goal(data.sample.arms)
        study.suite()


def training_samples(data: Prepared, repetitions: int, seed: int) -> dict[Repetition, Sample]:
    if data.benchmark:
        return {at: data.training_sample(at) for at in _draws(data, repetitions)}
    masks = _masks(data.sample, repetitions, seed)
    return {FINAL: data.sample, **{at: data.sample[~held] for at, held in masks.items()}}


def fit(sample: Sample, settings: Settings) -> bytes:
    from ccn_tasks.model import fitting

    return fitting.fit(sample, settings).to_bytes()


def keep_model(model: bytes, models: Path, repetition: Repetition, data: Prepared) -> None:
    path = model_path(models, repetition)
    if not path.exists() or path.read_bytes() != model:
        with storage.atomic_file(path) as unfinished:
            unfinished.write_bytes(model)
            storage.restrict(unfinished, data.folder)


def model_path(models: Path, repetition: Repetition) -> Path:
    return models / f"{repetition:0>3}.npz"


def train(data: Prepared, repetitions: int, settings: Settings, models: Path) -> None:
    """Train every repetition in local processes. A flow maps a task over them instead."""
    samples = training_samples(data, repetitions, settings.seed)
    names = list(samples)
    fits = in_processes([partial(fit, sample, settings) for sample in samples.values()])
    for at, model in progress(fits, "Training", len(samples)):
        keep_model(model, models, names[at], data)


def judged_rows(plan: Plan, data: Prepared) -> Mapping[int, Sample | pd.DataFrame]:
    """What `judge` needs of the data, for each repetition."""
    if plan.study:
        return dict.fromkeys(_masks(data.sample, plan.repetitions, plan.settings.seed), data.sample)
    return {at: data.drawn(at) for at in _draws(data, plan.repetitions)}


def judge(plan: Plan, repetition: int, model: bytes, rows: Any) -> Any:
    """Judge one repetition's model on the rows that it was not trained on."""
    from ccn_tasks.evaluation.crossfit import cross_fitting
    from ccn_tasks.model.fitted import Fitted
    from ccn_tasks.pipeline import run_metrics

    if not plan.study:
        return run_metrics.judge_draw(plan.source, Fitted.from_bytes(model), rows, repetition == 0)
    held = splits.held_out(rows.key, repetition, plan.settings.seed)
    return cross_fitting.judge_fold(Fitted.from_bytes(model), rows, held, plan.study.goal(rows.arms))


def summarise(plan: Plan, data: Prepared, judged: Mapping[int, Any], folder: Path) -> dict[str, Any]:
    """Write `metrics.json`, `repetitions.csv` and figures, and for a study `report.html`."""
    from ccn_tasks.evaluation.crossfit import cross_fitting
    from ccn_tasks.pipeline import run_metrics

    in_order = [judged[at] for at in sorted(judged)]
    with scratch.folder(folder) as private:
        (unfinished := private / "unfinished").mkdir()
        if study := plan.study:
            outer = [judged[at] for at in sorted(judged) if at < splits.FOLDS]
            evaluation = cross_fitting.assemble(data.sample, study.goal(data.sample.arms), outer, study.subgroups)
            metrics = run_metrics.write_study(unfinished, data.sample, evaluation, in_order[: plan.repetitions])
        else:
            metrics = run_metrics.write_benchmark(unfinished, data.facts, in_order)
        storage.restrict(unfinished, plan.origin)
        storage.copy(unfinished, folder)
    return metrics


def evaluate(plan: Plan, data: Prepared, models: Path, folder: Path) -> dict[str, Any]:
    """Judge every repetition in turn. A flow maps a task over them instead."""
    rows = judged_rows(plan, data)
    judged = {
        at: judge(plan, at, model_path(models, at).read_bytes(), rows[at])
        for at in progress(rows, "Evaluating", len(rows))
    }
    return summarise(plan, data, judged, folder)


def export(
    plan: Plan, data: Prepared, models: Path, metrics: dict[str, Any], bundle: Location, facts: dict[str, Any]
) -> None:
    """A benchmark's bundle is repetition 0's. A study's is the final model. No test score has a say."""
    from ccn_tasks.bundle import export as exporting
    from ccn_tasks.model.fitted import Fitted

    kept = {
        name: metrics[name] for name in ("data", "model", "true_model", "policy_value", "advantage") if name in metrics
    }
    exporting.export(
        Fitted.from_bytes(model_path(models, FINAL if plan.study else 0).read_bytes()),
        bundle,
        facts={"metrics": kept or None, "prepared_hash": data.facts["table_hash"]} | facts,
        suite=plan.study.suite() if plan.study else None,
    )
    if folder := storage.local_path(bundle):
        storage.restrict(folder, plan.origin)


def cohort(plan: Plan, data: Prepared, folder: Path) -> tuple[Location, Request, Reading]:
    """What a run scores at its end: the study's cohort or own table, or the test rows of a benchmark's first draw."""
    if plan.study:
        return plan.study.cohort or plan.study.table, plan.study.request, plan.study.reading
    from ccn_tasks.datasets.truth import UTILITIES

    rows = benchmarks.held_out(data.drawn(0)).rename_axis("id").reset_index()
    columns = ["id", *benchmarks.covariates(rows), *rows.columns.intersection(["m", "v"])]
    write_table(rows[columns], folder / "cohort.csv", plan.origin)
    utility = dict(enumerate(next(iter(UTILITIES[plan.source].values()))))
    return folder / "cohort.csv", Request(utility, id="id"), Reading()


def score(plan: Plan, data: Prepared, folder: Path) -> None:
    """Gate the run's cohort with the run's bundle, and score it."""
    from ccn_tasks.bundle.scorer import load
    from ccn_tasks.cohorts.checking import check_cohort
    from ccn_tasks.cohorts.scoring import score_file

    bundle = load(folder / "bundle")
    location, request, reading = cohort(plan, data, folder)
    check_cohort(bundle, location, reading, folder / "validation" / "cohort")
    score_file(bundle, location, folder / "scores.csv", request, reading)


def guard(folder: Path, source: Location | None) -> None:
    """Make a folder of our own, and close it to the accounts that cannot read `source`."""
    folder.mkdir(parents=True, exist_ok=True)
    storage.restrict(folder, source)


def progress(results: Iterable[Any], what: str, total: int, done: int = 0) -> Iterable[Any]:
    label = f"{what} ({done} reused)" if done else what
    return tqdm(results, label, total, initial=done, unit="model", file=sys.stderr, mininterval=1)


@contextmanager
def _raw(plan: Plan) -> Iterator[Path]:
    if plan.table:
        with storage.fetched(plan.table) as path:
            yield path
        return
    with scratch.folder() as folder:
        prepared.write_raw(folder)
        yield folder / f"{plan.source}.csv"


def _draws(data: Prepared, repetitions: int) -> range:
    """Unless told, a benchmark has ten repetitions, or as many as its files hold."""
    return range(repetitions or min(10, data.facts["repetitions"]))


def _masks(sample: Sample, repetitions: int, seed: int) -> dict[int, np.ndarray]:
    """A study's test rows by repetition. The first five are the policy evaluation's folds, so they always run."""
    every = range(max(repetitions, splits.FOLDS))
    return {at: held for at in every if (held := splits.held_out(sample.key, at, seed)).any()}
