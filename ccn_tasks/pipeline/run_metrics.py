"""Judging a training run's repetitions, and writing its metrics and figures."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ccn_tasks import storage
from ccn_tasks.data.files.writing import write_table
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.datasets import paper_figures, truth
from ccn_tasks.datasets.benchmarks import held_out
from ccn_tasks.evaluation.crossfit.folds import Fold
from ccn_tasks.evaluation.estimates.calibration import between
from ccn_tasks.evaluation.estimates.means import Averager
from ccn_tasks.evaluation.report import figures
from ccn_tasks.evaluation.report.drawing import render
from ccn_tasks.evaluation.report.page import Evaluation
from ccn_tasks.model.fitted import Fitted


class Judged(NamedTuple):
    metrics: dict[str, dict[str, float]]  # for "model", "true_model", and EDU's dropped band
    tables: dict[str, pd.DataFrame]


def judge_draw(benchmark: str, model: Fitted, drawn: pd.DataFrame, with_figures: bool) -> Judged:
    found = Judged({}, {})
    for flag, suffix in (("test", ""), ("band", "_dropped_band")):
        if flag in drawn and drawn[flag].any():
            rows = held_out(drawn, flag)
            outcomes = list(model.predict(rows[model.encoder.names]).values())
            ours, true = truth.model_metrics(benchmark, outcomes, rows), truth.true_model_metrics(benchmark, rows)
            found.metrics["model" + suffix] = ours | {"ll_gap": true["ll"] - ours["ll"]}
            found.metrics["true_model" + suffix] = true
            if with_figures and flag == "test":
                found.tables["cdfs"] = paper_figures.cdf_table(benchmark, outcomes, rows)
                found.tables["widths"] = paper_figures.width_table(benchmark, outcomes, rows)
    return found


def write_benchmark(folder: Path, facts: dict[str, Any], judged: list[Judged]) -> dict[str, Any]:
    title = f"{facts['benchmark'].upper()} ({facts['data']} data)"
    metrics = {"benchmark": facts["benchmark"], "data": facts["data"], "repetitions": len(judged)}
    metrics |= {name: truth.summarise([each.metrics[name] for each in judged]) for name in judged[0].metrics}
    pictures = {
        name: partial(draw, table=judged[0].tables[name], title=title)
        for name, draw in (("cdfs", paper_figures.draw_cdfs), ("widths", paper_figures.draw_widths))
    }
    _write(folder, pictures, [{"data": facts["data"]} | each.metrics["model"] for each in judged])
    storage.write_json(folder / "metrics.json", metrics)
    return metrics


def write_study(folder: Path, sample: Sample, evaluation: Evaluation, folds: list[Fold]) -> dict[str, Any]:
    rows = []
    for fold in folds:
        average, held = Averager.of(sample.weight[fold.rows], sample.key[fold.rows]), fold.held
        scores = {"crps": held.crps, "baseline_crps": fold.plain[0], "ll": held.log_score, "baseline_ll": fold.plain[1]}
        rows.append(
            {name: average.mean(v) for name, v in (scores | {"coverage_90": between(held.pit, 0.05, 0.95)}).items()}
        )
    metrics = evaluation.metrics | {"repetitions": len(rows), "model": truth.summarise(rows)}
    _write(folder, {name: partial(getattr(figures, name), found=metrics) for name in ("advantages", "pit")}, rows)
    replace(evaluation, metrics=metrics).save(folder)
    return metrics


def _write(folder: Path, pictures: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    for name, draw in pictures.items():
        with storage.atomic_file(folder / "figures" / f"{name}.png") as scratch:
            scratch.write_bytes(render(draw, "png"))
    write_table(pd.DataFrame(rows).rename_axis("repetition").reset_index(), folder / "repetitions.csv")


def headline(metrics: dict[str, Any]) -> list[dict[str, str]]:
    """The metrics as rows of a table: each mean and its standard error, beside the true model's where that is known."""

    def spelt(value: dict[str, float] | None) -> str:
        if not value or pd.isna(value["mean"]):
            return ""
        return f"{value['mean']:.3f}" + ("" if pd.isna(value["se"]) else f" +- {value['se']:.3f}")

    sides = [side for side in ("model", "true_model", "model_dropped_band") if side in metrics]
    return [{"metric": name} | {side: spelt(metrics[side].get(name)) for side in sides} for name in metrics["model"]]
