"""Evaluating each repetition's model on the rows that it was not trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ccn_tasks import scratch, storage
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.pipeline.evaluators import evaluator
from ccn_tasks.pipeline.plans import Plan
from ccn_tasks.pipeline.prepared import Prepared, model_path
from ccn_tasks.processes import progress


def evaluate(plan: Plan, data: Prepared, models: Path, folder: Path) -> dict[str, Any]:
    """Evaluate every repetition in turn, and return the metrics. A flow maps a task over them instead."""
    tables = data.evaluation_rows(plan.repetitions, plan.settings.seed)
    results = {
        repetition: evaluate_model(plan, repetition, model_path(models, repetition).read_bytes(), rows)
        for repetition, rows in progress(tables.items(), "Evaluating", len(tables))
    }
    return summarise(plan, data, results, folder)


def check(plan: Plan, data: Prepared) -> None:
    """Raise InputError before any training if the run could not be evaluated or scored afterwards."""
    evaluator(plan).check(data)


def evaluate_model(plan: Plan, repetition: int, model: bytes, rows: Any) -> Any:
    """Evaluate one repetition's serialised model, for `summarise`. `rows` is its `Prepared.evaluation_rows` entry."""
    return evaluator(plan).evaluate(repetition, Fitted.from_bytes(model), rows)


def summarise(plan: Plan, data: Prepared, results: Mapping[int, Any], folder: Path) -> dict[str, Any]:
    """Write `metrics.json`, `repetitions.csv` and figures, and for a study `report.html`. Returns the metrics."""
    with scratch.folder(folder) as private:
        unfinished = private / "unfinished"
        unfinished.mkdir()
        metrics = evaluator(plan).write(data, dict(sorted(results.items())), unfinished)
        storage.restrict(unfinished, plan.table)
        storage.copy(unfinished, folder)
    return metrics
