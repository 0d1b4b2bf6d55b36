"""How a run is evaluated: a benchmark against its known truth, and a study by cross-fitting."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.data.files.writing import write_table
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.datasets import paper_figures, truth
from ccn_tasks.datasets.benchmarks import held_out
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.designs.missing import having
from ccn_tasks.evaluation.assembling import assemble, check, evaluate_fold
from ccn_tasks.evaluation.crossfit.folds import Fold
from ccn_tasks.evaluation.crossfit.measures import Forecasts
from ccn_tasks.evaluation.inference.calibration import between
from ccn_tasks.evaluation.report import figures
from ccn_tasks.evaluation.report.drawing import render
from ccn_tasks.evaluation.report.names import naming, unnamed_reference
from ccn_tasks.intervals import Averager
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.outcome.predictor import check_after
from ccn_tasks.pipeline.plans import Plan, StudyPlan
from ccn_tasks.pipeline.prepared import PreparedBenchmark, PreparedStudy

_FIGURES = {"advantage": figures.advantages, "calibration": figures.pit, "event_study": figures.event_study}


class Evaluator(Protocol):
    """The steps of an evaluation. `data` is the plan's prepared table."""

    def check(self, data: Any) -> None:
        """Raise InputError, before training, if the data could not be evaluated or scored afterwards."""

    def evaluate(self, repetition: int, model: Fitted, rows: Any) -> Any:
        """Evaluate one repetition's model on its test rows, and return the result. This may run on another machine."""

    def write(self, data: Any, results: dict[int, Any], folder: Path) -> dict[str, Any]:
        """Write the metrics and figures for the results, which are sorted by repetition, and return the metrics."""


def evaluator(plan: Plan) -> Evaluator:
    """Return the evaluator for a plan: a `StudyEvaluator` for a study, and otherwise a `BenchmarkEvaluator`."""
    return StudyEvaluator(plan) if isinstance(plan, StudyPlan) else BenchmarkEvaluator(plan.source)


@dataclass(frozen=True)
class StudyEvaluator:
    """Evaluates a study's predictions on each repetition, and its policy on the first five, as cross-fitting folds."""

    plan: StudyPlan

    def check(self, data: PreparedStudy) -> None:
        study = self.plan.study
        check(data.sample, study.goal(data.sample), study.subgroups)
        naming(data.sample, study.title, study.label)
        study.request.goal(Vocabulary.of_sample(data.sample), study.policy)
        check_after(data.sample.notes, study.after)
        study.suite()
        for note in unnamed_reference(data.sample):
            print(f"Note: {note}", file=sys.stderr)

    def evaluate(self, repetition: int, model: Fitted, rows: Sample) -> Fold:
        is_test = splits.held_out(rows.key, repetition, self.plan.settings.seed)
        return evaluate_fold(model, rows, is_test, self.plan.study.goal(rows))

    def write(self, data: PreparedStudy, results: dict[int, Fold], folder: Path) -> dict[str, Any]:
        study = self.plan.study
        folds = [fold for repetition, fold in results.items() if repetition < splits.FOLDS]
        goal = study.goal(data.sample)
        evaluation = assemble(data.sample, goal, folds, study.subgroups)
        evaluation = evaluation.with_study(naming(data.sample, study.title, study.label))
        judged = having(data.sample, goal.outcomes)
        rows = [_fold_metrics(judged, fold) for fold in list(results.values())[: self.plan.repetitions]]
        metrics = evaluation.metrics | {"repetitions": len(rows), "model": truth.summarise(rows)}
        for key, draw in _FIGURES.items():
            if metrics[key]:
                _write_figure(folder, draw.__name__, partial(draw, metrics=metrics))
        _write_repetitions(folder, rows)
        replace(evaluation, metrics=metrics).save(folder)
        return metrics


class DrawResult(NamedTuple):
    """The metrics and figure data from evaluating one simulated data set (draw) of a benchmark."""

    metrics: dict[str, dict[str, float]]  # for "model" and "true_model", and for each on EDU's dropped band
    tables: dict[str, pd.DataFrame]  # for the figures, of the first draw only


@dataclass(frozen=True)
class BenchmarkEvaluator:
    """Computes the paper's metrics on each draw, for the model and for the true distributions."""

    benchmark: str

    def check(self, data: PreparedBenchmark) -> None:
        """Do nothing, since a benchmark has no options that could prevent its evaluation."""

    def evaluate(self, repetition: int, model: Fitted, rows: pd.DataFrame) -> DrawResult:
        result = DrawResult({}, {})
        for flag, suffix in (("test", ""), ("band", "_dropped_band")):
            if flag not in rows or not rows[flag].any():
                continue
            test = held_out(rows, flag)
            outcomes = list(model.predict(test[model.encoder.names]).values())
            estimated = truth.model_metrics(self.benchmark, outcomes, test)
            true = truth.true_model_metrics(self.benchmark, test)
            result.metrics["model" + suffix] = estimated | {"ll_gap": true["ll"] - estimated["ll"]}
            result.metrics["true_model" + suffix] = true
            if repetition == 0 and flag == "test":
                result.tables["cdfs"] = paper_figures.cdf_table(self.benchmark, outcomes, test)
                result.tables["widths"] = paper_figures.width_table(self.benchmark, outcomes, test)
        return result

    def write(self, data: PreparedBenchmark, results: dict[int, DrawResult], folder: Path) -> dict[str, Any]:
        kind = data.facts["data"]
        metrics = {"benchmark": self.benchmark, "data": kind, "repetitions": len(results)}
        for name in results[0].metrics:
            metrics[name] = truth.summarise([result.metrics[name] for result in results.values()])
        title = f"{self.benchmark.upper()} ({kind} data)"
        for name, draw in (("cdfs", paper_figures.draw_cdfs), ("widths", paper_figures.draw_widths)):
            _write_figure(folder, name, partial(draw, table=results[0].tables[name], title=title))
        _write_repetitions(folder, [{"data": kind} | result.metrics["model"] for result in results.values()])
        storage.write_json(folder / "metrics.json", metrics)
        return metrics


def metrics_table(metrics: dict[str, Any]) -> list[dict[str, str]]:
    """Return a table row for each metric: its mean and standard error as text, beside the true model's if known."""

    def as_text(value: dict[str, float] | None) -> str:
        if not value or pd.isna(value["mean"]):
            return ""
        return f"{value['mean']:.3f}" + ("" if pd.isna(value["se"]) else f" +- {value['se']:.3f}")

    columns = [column for column in ("model", "true_model", "model_dropped_band") if column in metrics]
    return [
        {"metric": name} | {column: as_text(metrics[column].get(name)) for column in columns}
        for name in metrics["model"]
    ]


def _fold_metrics(sample: Sample, fold: Fold) -> dict[str, float]:
    average = Averager.of(sample.weight[fold.rows], sample.key[fold.rows])
    by_row = {
        "crps": fold[Forecasts].crps,
        "baseline_crps": fold.plain[0],
        "ll": fold[Forecasts].log_score,
        "baseline_ll": fold.plain[1],
        "coverage_90": between(fold[Forecasts].pit, 0.05, 0.95),
    }
    return {name: average.mean(scores) for name, scores in by_row.items()}


def _write_figure(folder: Path, name: str, draw: Callable[[Any], None]) -> None:
    with storage.atomic_file(folder / "figures" / f"{name}.png") as unfinished:
        unfinished.write_bytes(render(draw, "png"))


def _write_repetitions(folder: Path, rows: list[dict[str, Any]]) -> None:
    write_table(pd.DataFrame(rows).rename_axis("repetition").reset_index(), folder / "repetitions.csv")
