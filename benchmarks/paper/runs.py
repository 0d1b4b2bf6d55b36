"""Drawing the benchmarks, and fitting and scoring each method on them."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.data.files.writing import write_table
from ccn_tasks.datasets import benchmarks, truth
from ccn_tasks.fitting.fit import fit
from ccn_tasks.pipeline.evaluators import BenchmarkEvaluator, DrawResult
from ccn_tasks.pipeline.plans import make_plan
from ccn_tasks.pipeline.prepared import PreparedBenchmark
from ccn_tasks.processes import in_processes
from ccn_tasks.settings import Settings
from ccn_tasks.storage import write_json

METHODS = {"ccn": {"method": "CCN"}, "fccn": {}, "no-wass": {"alpha": 0.0}, "no-assign": {"beta": 0.0}}
PUBLISHED_BETA = {"ihdp": 1e-5, "edu": 1e-4}


class Form(NamedTuple):
    """The full or the quick form of the experiments, as params.yaml gives it."""

    folder: Path
    tables: dict[str, str | None]
    sizes: dict[str, dict[str, Any]]

    def draws(self, benchmark: str) -> PreparedBenchmark:
        return PreparedBenchmark(self.folder / "draws" / benchmark)

    def run(self, *names: str) -> Path:
        return self.folder / "runs" / "-".join(names)


def draw(form: Form, benchmark: str) -> None:
    plan = make_plan(benchmark, table=form.tables[benchmark], repetitions=form.sizes[benchmark]["repetitions"])
    plan.write_prepared(form.draws(benchmark).folder)


def fit_all(form: Form, benchmark: str, architecture: str, method: str) -> None:
    """Write one method's metrics over the repetitions, and the tables of the first one's figures."""
    draws = form.draws(benchmark)
    settings = _settings(benchmark, architecture, method, form.sizes[benchmark]["steps"])
    jobs = [partial(_score, benchmark, at, draws.draw(at), settings) for at in range(draws.facts["repetitions"])]
    results = dict(in_processes(jobs))
    folder = form.run(benchmark, architecture, method)
    summary = {name: truth.summarise([each.metrics[name] for each in results.values()]) for name in results[0].metrics}
    write_json(folder / "metrics.json", summary | {"data": draws.facts["data"], "repetitions": len(results)})
    for name, table in results[0].tables.items():
        write_table(table, folder / f"{name}.csv")


def curve(form: Form, architecture: str) -> None:
    """Write the LL on EDU's test rows, for CCN and FCCN trained on ever more of its rows."""
    sizes = form.sizes["curve"]
    draws = form.draws("edu")
    cases = [(m, rows, at) for m in ("fccn", "ccn") for rows in sizes["rows"] for at in range(sizes["repetitions"])]
    jobs = [
        partial(_score, "edu", at, _cut(draws.draw(at), rows), _settings("edu", architecture, method, sizes["steps"]))
        for method, rows, at in cases
    ]
    points = [
        (*cases[job], result.metrics["model"]["ll"], result.metrics["true_model"]["ll"])
        for job, result in sorted(in_processes(jobs))
    ]
    table = pd.DataFrame(points, columns=["method", "rows", "repetition", "ll", "true_ll"])
    write_table(table, form.run("curve", architecture).with_suffix(".csv"))


def _settings(benchmark: str, architecture: str, method: str, steps: int) -> Settings:
    """The paper's architecture has its published settings, and ours has its defaults."""
    published = {"steps": steps, "beta": PUBLISHED_BETA[benchmark]} if architecture == "paper" else {}
    return Settings(architecture=architecture, **published | METHODS[method])


def _score(benchmark: str, repetition: int, drawn: pd.DataFrame, settings: Settings) -> DrawResult:
    return BenchmarkEvaluator(benchmark).evaluate(repetition, fit(benchmarks.training_sample(drawn), settings), drawn)


def _cut(drawn: pd.DataFrame, rows: int) -> pd.DataFrame:
    """The test rows, and this many of the training rows. Each size holds the rows of the smaller ones."""
    training = np.random.default_rng(0).permutation(drawn.index[~drawn["test"] & ~drawn["band"]])
    return drawn[drawn["test"] | drawn.index.isin(training[:rows])]
