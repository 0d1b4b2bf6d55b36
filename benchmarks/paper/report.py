"""The paper's tables and figures, from the runs and beside the published figures."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.markdown import grid
from benchmarks.paper.runs import Form
from ccn_tasks.datasets import paper_figures
from ccn_tasks.evaluation.report.drawing import colour, panels, render
from ccn_tasks.storage import read_json, write_text

ARCHITECTURES = ("monotone", "paper")
TITLES = {"ccn": "CCN", "no-wass": "FCCN, no Wass-loss", "no-assign": "FCCN, no Assign-loss", "fccn": "FCCN"}
COMPARED = ("ccn", "fccn")
COLUMNS = {
    "ihdp": {
        "PEHE": "pehe",
        "LL": "ll",
        "AUC, linear": "auc_linear",
        "AUC, threshold": "auc_threshold",
        "accuracy, linear": "accuracy_linear",
        "accuracy, above average": "accuracy_average",
    },
    "edu": {"PEHE": "pehe", "LL": "ll", "AUC": "auc_personal", "in the 90% interval": "coverage_90"},
}
PUBLISHED = {
    "ihdp": {
        "published: FCCN": {"LL": "-1.62 ± 0.02", "accuracy, linear": "0.886", "accuracy, above average": "0.877"},
        "published: policytree": {"accuracy, linear": "0.769", "accuracy, above average": "0.576"},
        "published: the true model": {"LL": "-1.41"},
    },
    "edu": {},
}


def write(form: Form) -> None:
    """Write `report/README.md` and its pictures, and print the tables."""
    folder = form.folder / "report"
    parts = ["# Collaborating Causal Networks", "Each figure is a mean over repetitions, ± one standard error."]
    for benchmark in COLUMNS:
        parts += [f"## {benchmark.upper()}", _about(form, benchmark), grid(_comparison(form, benchmark))]
    parts += ["## Without each loss", grid(_ablation(form))]
    print("\n\n".join(parts), f"The report is in {folder.absolute()}.", sep="\n\n")

    pictures = dict(_pictures(form))
    parts += ["## Figures", *(f"![{name}]({name}.png)" for name in pictures)]
    write_text(folder / "README.md", "\n\n".join(parts) + "\n")
    for name, draw in pictures.items():
        (folder / f"{name}.png").write_bytes(render(draw, "png"))


def _metrics(form: Form, *names: str) -> dict[str, Any]:
    return read_json(form.run(*names) / "metrics.json")


def _about(form: Form, benchmark: str) -> str:
    run = _metrics(form, benchmark, "paper", "fccn")
    steps = form.sizes[benchmark]["steps"]
    return (
        f"{run['repetitions']} repetitions, on {run['data']} data. The paper's architecture trains for {steps:,} steps."
    )


def _cell(figure: dict[str, float | None]) -> str:
    if figure["mean"] is None:
        return ""
    return f"{figure['mean']:.3f}" + (f" ± {figure['se']:.3f}" if figure["se"] else "")


def _comparison(form: Form, benchmark: str) -> Iterator[dict[str, str]]:
    columns = COLUMNS[benchmark]
    runs = {f"{TITLES[m]}, {a}": _metrics(form, benchmark, a, m) for a, m in product(ARCHITECTURES, COMPARED)}
    rows = [(name, run, "model") for name, run in runs.items()]
    for name, run, model in [*rows, ("the true model", rows[0][1], "true_model")]:
        row = {"method": name} | {title: _cell(run[model][key]) for title, key in columns.items()}
        band = run.get(f"{model}_dropped_band")
        yield row | ({"LL in the dropped band": _cell(band["ll"])} if band else {})
    for name, figures in PUBLISHED[benchmark].items():
        yield {"method": name} | dict.fromkeys(columns, "") | figures


def _ablation(form: Form) -> Iterator[dict[str, str]]:
    for architecture, method in product(ARCHITECTURES, TITLES):
        row = {"architecture": architecture, "method": TITLES[method]}
        for benchmark, title in product(COLUMNS, ("PEHE", "LL")):
            figures = _metrics(form, benchmark, architecture, method)["model"]
            row[f"{benchmark.upper()}: {title}"] = _cell(figures[COLUMNS[benchmark][title]])
        yield row


def _pictures(form: Form) -> Iterator[tuple[str, Any]]:
    kinds = [("ihdp", "cdfs", paper_figures.draw_cdfs), ("edu", "cdfs", paper_figures.draw_cdfs)]
    for benchmark, kind, draw in [*kinds, ("edu", "widths", paper_figures.draw_widths)]:
        for architecture, method in product(ARCHITECTURES, COMPARED):
            data = _metrics(form, benchmark, architecture, method)["data"]
            title = f"{TITLES[method]}, {architecture}, on {benchmark.upper()} ({data} data)"
            table = pd.read_csv(form.run(benchmark, architecture, method) / f"{kind}.csv")
            yield f"{benchmark}-{kind}-{architecture}-{method}", partial(draw, table=table, title=title)
    yield "ll-by-rows", partial(_draw_curves, form=form)


def _draw_curves(figure: Figure, form: Form) -> None:
    (axes,) = panels(figure, 1, height=4, width=7)
    for architecture, style in zip(ARCHITECTURES, ("-o", "--s"), strict=True):
        points = pd.read_csv(form.run("curve", architecture).with_suffix(".csv"))
        for at, method in enumerate(COMPARED):
            means = points[points["method"] == method].groupby("rows")["ll"].mean()
            axes.plot(means, style, color=colour(at), label=f"{TITLES[method]}, {architecture}")
    axes.axhline(points["true_ll"].mean(), color="grey", linestyle=":", label="the true model")
    data = _metrics(form, "edu", "paper", "fccn")["data"]
    axes.set(title=f"LL against the number of rows, on EDU ({data} data)", xlabel="training rows", ylabel="LL")
    axes.set_xscale("log")
    axes.set_xticks(means.index, [f"{rows:,}" for rows in means.index])
    axes.minorticks_off()
    axes.legend()
