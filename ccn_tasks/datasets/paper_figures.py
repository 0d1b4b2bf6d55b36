"""The paper's two figures: the outcome CDFs of individual people, and the widths of the 90% intervals."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ccn_tasks.datasets.truth import true_outcomes
from ccn_tasks.evaluation.report.drawing import colour, panels
from ccn_tasks.outcome.distributions import Distribution

PEOPLE = 4


def cdf_table(benchmark: str, outcomes: list[Distribution], truth: pd.DataFrame) -> pd.DataFrame:
    """Return a long table of the true and estimated outcome CDFs under each arm, for the first `PEOPLE` test rows."""
    parts = []
    for arm, true in enumerate(true_outcomes(benchmark, truth.iloc[:PEOPLE])):
        grid = np.linspace(true.mean() - 4 * true.std(), true.mean() + 4 * true.std(), 80)
        for source, cdf in (("true", true.cdf(grid)), ("estimated", outcomes[arm][:PEOPLE].cdf(grid))):
            person = np.repeat(np.arange(1, PEOPLE + 1), len(grid))
            parts.append(
                pd.DataFrame(
                    {"person": person, "arm": arm, "source": source, "y": grid.T.ravel(), "cdf": cdf.T.ravel()}
                )
            )
    return pd.concat(parts)


def width_table(benchmark: str, outcomes: list[Distribution], truth: pd.DataFrame) -> pd.DataFrame:
    """Return the true and estimated widths of each test row's 90% interval, grouped by arm and, for EDU, by m."""
    parts = []
    for arm, (true, outcome) in enumerate(zip(true_outcomes(benchmark, truth), outcomes, strict=True)):
        group = [f"arm {arm}, m = {m:g}" for m in truth["m"]] if benchmark == "edu" else f"arm {arm}"
        widths = {"true": true.ppf(0.95) - true.ppf(0.05), "estimated": outcome.quantile(0.95) - outcome.quantile(0.05)}
        parts.append(pd.DataFrame({"group": group} | widths))
    return pd.concat(parts)


def draw_cdfs(figure: Figure, table: pd.DataFrame, title: str) -> None:
    """Draw the true and estimated CDFs from `cdf_table` on `figure`, with a panel for each person."""
    for axes, (person, curves) in zip(
        panels(figure, PEOPLE, 4, height=2.9, width=9), table.groupby("person"), strict=True
    ):
        for (arm, source), curve in curves.groupby(["arm", "source"]):
            style = "--" if source == "true" else "-"
            axes.plot(curve["y"], curve["cdf"], style, color=colour(arm), label=f"arm {arm}, {source}")
        axes.set(title=f"Person {person}", xlabel="outcome")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"True and estimated CDFs: {title}")


def draw_widths(figure: Figure, table: pd.DataFrame, title: str) -> None:
    """Draw the result of `width_table`: a box plot of each group's estimated widths, with the true width marked."""
    (axes,) = panels(figure, 1, height=3.5, width=9)
    groups = table.groupby("group")
    axes.boxplot([rows["estimated"] for _, rows in groups], tick_labels=list(groups.groups), showfliers=False)
    axes.plot(np.arange(1, len(groups) + 1), groups["true"].mean(), "D", color=colour(0), label="true")
    axes.set(title=f"Estimated widths of the 90% intervals: {title}", ylabel="width", ylim=(0, None))
    axes.legend()
