"""The stages of a training run, as plain functions from files to files. DVC and Prefect both call these."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np
from tqdm import tqdm

from ccn_tasks import storage
from ccn_tasks.data import benchmarks, prepared, splits, suites, validation
from ccn_tasks.data.prepared import Prepared
from ccn_tasks.data.reading import Reading, open_table
from ccn_tasks.data.values import Spelling
from ccn_tasks.data.writing import write_table
from ccn_tasks.decision.scores import Request
from ccn_tasks.errors import InputError
from ccn_tasks.settings import Settings
from ccn_tasks.storage import Location
from ccn_tasks.study import Study, read_study

if TYPE_CHECKING:
    from ccn_tasks.model.fitted import Fitted

Job = Callable[[], Any]
Run = Callable[[list[Job]], Iterable[tuple[int, Any]]]  # yields each job's position and result, as it finishes
FINAL = "final"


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

    def count(self, data: Prepared) -> int:
        """Unless told, a benchmark has ten repetitions, or as many as its files hold."""
        return self.repetitions or min(10, data.facts["repetitions"])


def in_processes(jobs: list[Job]) -> Iterator[tuple[int, Any]]:
    from joblib import Parallel, cpu_count, delayed

    pool = Parallel(max(1, min(len(jobs), cpu_count())), return_as="generator_unordered", max_nbytes=None)
    return pool(delayed(_numbered)(at, job) for at, job in enumerate(jobs))


def validate(plan: Plan, report: Path) -> None:
    """Gate the raw table. `report` gets the Data Docs and any offending rows."""
    if study := plan.study:
        roles = {role: getattr(study, role) for role in ("treatment", "outcome", "id", "cluster", "weight")}
        with open_table(study.table, study.reading, study.roles.named) as table:
            validation.validate(table.read(), suites.shipped("study_raw", **roles), table.spelling, report / "raw")
        return
    with _raw(plan) as raw:
        if not prepared.is_official(plan.source, raw):  # official files are already prepared, and are gated as such
            cells, spelling = prepared.read_raw(plan.source, raw)
            validation.validate(cells, suites.shipped(f"{plan.source}_raw"), spelling, report / "raw")


def prepare(plan: Plan, folder: Path, report: Path) -> Prepared:
    """Type a study's rows, or draw a benchmark's repetitions. Then gate the result."""
    if plan.study:
        data = Prepared.of_study(plan.study.sample(), folder)
    else:
        with _raw(plan) as raw:
            data = Prepared.of_benchmark(plan.source, raw, folder, plan.repetitions or 10, plan.first_seed)
    suite = suites.shipped("study_prepared" if plan.study else "benchmark_prepared")
    validation.validate(data.table, suite, Spelling(), report / "prepared")
    return data


def train(plan: Plan, data: Prepared, models: Path, run: Run = in_processes) -> list[Path]:
    """Train each repetition that `models` does not already hold for this data, these settings and this code."""
    from ccn_tasks.evaluation.cross_fitting import check
    from ccn_tasks.model.fitting import fit

    if study := plan.study:
        check(data.sample, study.goal(data.sample.arms), study.subgroups)
        study.request.goal(data.sample.arms)
        study.suite()
        samples: dict[Any, Any] = {FINAL: data.sample} | {
            at: data.sample[~held] for at, held in _masks(plan, data).items()
        }
    else:
        samples = {at: data.training_sample(at) for at in range(plan.count(data))}
    stamps = {name: storage.fingerprint(name, data.facts, asdict(plan.settings), _code()) for name in samples}
    wanted = [name for name in samples if _stamp(_model_path(models, name)) != stamps[name]]
    results = run([partial(fit, samples[name], plan.settings) for name in wanted])
    for at, model in progress(results, "Training", len(samples), len(samples) - len(wanted)):
        model.save(_model_path(models, wanted[at]), stamps[wanted[at]])
    return [_model_path(models, name) for name in samples]


def evaluate(plan: Plan, data: Prepared, models: Path, folder: Path, run: Run | None = None) -> dict[str, Any]:
    """Write `metrics.json`, `repetitions.csv` and figures, and for a study `report.html`."""
    from ccn_tasks.evaluation import cross_fitting, repetitions

    def in_order(jobs: list[Job]) -> list[Any]:
        results = run(jobs) if run else enumerate(job() for job in jobs)
        return [result for _, result in sorted(progress(results, "Evaluating", len(jobs)), key=lambda pair: pair[0])]

    if not plan.study:
        draws = range(plan.count(data))
        judge = partial(repetitions.judge_draw, plan.source)
        jobs: list[Job] = [partial(judge, _model(models, at), data.drawn(at), at == 0) for at in draws]
        return repetitions.write_benchmark(folder, data.facts, in_order(jobs))
    goal, masks = plan.study.goal(data.sample.arms), _masks(plan, data)
    jobs = [
        partial(cross_fitting.judge_fold, _model(models, at), data.sample, held, goal) for at, held in masks.items()
    ]
    folds = dict(zip(masks, in_order(jobs), strict=True))
    outer = [fold for at, fold in folds.items() if at < splits.FOLDS]
    evaluation = cross_fitting.assemble(data.sample, goal, outer, plan.study.subgroups)
    return repetitions.write_study(folder, data.sample, evaluation, list(folds.values())[: plan.repetitions])


def export(
    plan: Plan, data: Prepared, models: Path, metrics: dict[str, Any], bundle: Location, versions: Any = None
) -> None:
    """A benchmark's bundle is repetition 0's. A study's is the model fitted on all rows. No test score has a say."""
    from ccn_tasks.bundle import export as exporting

    kept = {
        name: metrics[name] for name in ("data", "model", "true_model", "policy_value", "advantage") if name in metrics
    }
    facts = {"metrics": kept, "prepared_hash": data.facts["table_hash"], "dvc": versions}
    exporting.export(
        _model(models, FINAL if plan.study else 0),
        bundle,
        facts=facts,
        suite=plan.study.suite() if plan.study else None,
    )


def cohort(plan: Plan, data: Prepared, folder: Path) -> tuple[Location, Request, Reading]:
    """What a run scores at its end: the study's cohort or own table, or the test rows of a benchmark's first draw."""
    if plan.study:
        return plan.study.cohort or plan.study.table, plan.study.request, plan.study.reading
    from ccn_tasks.evaluation.truth import UTILITIES

    rows = benchmarks.held_out(data.drawn(0)).rename_axis("id").reset_index()
    write_table(
        rows[["id", *benchmarks.covariates(rows), *rows.columns.intersection(["m", "v"])]], folder / "cohort.csv"
    )
    return (
        folder / "cohort.csv",
        Request(dict(enumerate(next(iter(UTILITIES[plan.source].values())))), id="id"),
        Reading(),
    )


def progress(results: Iterable[Any], what: str, total: int, done: int = 0) -> Iterable[Any]:
    label = f"{what} ({done} reused)" if done else what
    return tqdm(results, label, total, initial=done, unit="model", file=sys.stderr, mininterval=1)


@contextmanager
def _raw(plan: Plan) -> Iterator[Path]:
    if plan.table:
        with storage.fetched(plan.table) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        prepared.write_raw(Path(folder))
        yield Path(folder, f"{plan.source}.csv")


def _masks(plan: Plan, data: Prepared) -> dict[int, np.ndarray]:
    """A study's test rows by repetition. The first five are the policy evaluation's folds, so they always run."""
    every = range(max(plan.repetitions, splits.FOLDS))
    return {at: held for at in every if (held := splits.held_out(data.sample.key, at, plan.settings.seed)).any()}


def _model_path(models: Path, name: int | str) -> Path:
    return models / f"{name:0>3}.npz"


def _model(models: Path, name: int | str) -> "Fitted":
    from ccn_tasks.model.fitted import Fitted

    return Fitted.load(_model_path(models, name))


def _stamp(path: Path) -> str | None:
    """What a stored model was trained from, if it is there and whole."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return None if stored.zip.testzip() else str(stored["stamp"])
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None


@cache
def _code() -> str:
    sources = sorted(
        path
        for part in ("data", "model", "outcome", "regression")
        for path in Path(__file__).with_name(part).glob("*.py")
    )
    return storage.fingerprint(
        list(map(storage.digest, sources)), list(map(version, ("torch", "numpy", "scikit-learn")))
    )


def _numbered(at: int, job: Job) -> tuple[int, Any]:
    return at, job()
