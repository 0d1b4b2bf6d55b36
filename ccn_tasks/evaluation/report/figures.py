"""The pictures in the report. Each function draws from the metrics."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ccn_tasks.evaluation.estimates.means import Interval
from ccn_tasks.evaluation.report.drawing import BLUE, GREY, ORANGE, colour, panels, short

Metrics = dict[str, Any]


def _forest(figure: Figure, rows: list[tuple[str, Interval]], label: str) -> None:
    (axes,) = panels(figure, 1, height=0.8 + 0.27 * len(rows))
    for at, (_, interval) in enumerate(rows):
        axes.plot([interval["low"], interval["high"]], [at, at], color=BLUE)
        axes.plot(interval["estimate"], at, "o", color=BLUE)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set(
        yticks=range(len(rows)),
        yticklabels=[short(name, 60) for name, _ in rows],
        ylim=(len(rows) - 0.5, -0.5),
        xlabel=label,
    )


def _everyone(metrics: Metrics, arm: str) -> str:
    return f"everyone {'eligible ' if metrics['study']['open_to'][arm] < 1 else ''}on {arm}"


def advantages(figure: Figure, metrics: Metrics) -> None:
    """A forest plot of the policy's advantage over each other policy."""
    rows = [(f"over {_everyone(metrics, name)}", lead) for name, lead in metrics["advantage_over"].items()]
    rows += [(f"over the rule {name}", rule["advantage"]) for name, rule in metrics["rules"].items()]
    rows.append(("over current practice", metrics["advantage_over_current_practice"]))
    _forest(figure, rows, "the policy's advantage, in utility per person")


def effects(figure: Figure, metrics: Metrics) -> None:
    """A forest plot of the average treatment effects."""
    study = metrics["study"]
    label = f"average effect on {short(study['outcome'])}, against {short(study['reference'])}"
    _forest(figure, list(metrics["average_effect"].items()), label)


def distributions(figure: Figure, metrics: Metrics) -> None:
    """The CDF of the outcome across the population, under each policy."""
    every = metrics["distributions"]
    lines: list[tuple[str, Metrics, Metrics]] = [
        (_everyone(metrics, name), each, {"color": colour(at)})
        for at, (name, each) in enumerate(every["treat_all"].items())
    ]
    lines += [
        (f"rule {name}", each, {"color": colour(at % 20), "linestyle": "--"})
        for at, (name, each) in enumerate(every["rules"].items(), len(lines))
    ]
    lines.append(("current practice", every["current_practice"], {"color": GREY, "linestyle": ":"}))
    lines.append(("our policy", every["policy"], {"color": "black", "linewidth": 2}))
    (axes,) = panels(figure, 1, height=max(3.2, 0.22 * len(lines)))
    for label, each, style in lines:
        axes.step(every["outcomes"], each["cdf"], where="post", label=short(label), **({"linewidth": 1.2} | style))
    axes.set(xlabel=short(metrics["study"]["outcome"]), ylabel="share of people with at most this outcome")
    figure.legend(loc="outside right upper")


def pit(figure: Figure, metrics: Metrics) -> None:
    """Each arm's histogram of the probability integral transform, which is flat if the model is calibrated."""
    arms = metrics["calibration"]["arms"]
    for at, (axes, (name, arm)) in enumerate(zip(panels(figure, len(arms)), arms.items(), strict=True)):
        noise = 2 * np.sqrt(0.09 / arm["rows"])
        axes.axhspan(max(0.1 - noise, 0), 0.1 + noise, color=GREY, alpha=0.35, zorder=2, linewidth=0)
        axes.bar(np.arange(10) / 10, arm["pit_histogram"], 0.095, align="edge", color=colour(at))
        axes.set(title=short(name), xlabel="PIT", ylabel="share of rows" if at == 0 else None)


def propensities(figure: Figure, metrics: Metrics) -> None:
    """Each arm's propensities, among the rows that got it and those that did not."""
    arms = metrics["overlap"]["arms"]
    for at, (axes, (name, arm)) in enumerate(zip(panels(figure, len(arms)), arms.items(), strict=True)):
        own, others = (np.divide(arm[key], np.sum(arm[key])) for key in ("histogram", "histogram_of_others"))
        axes.stairs(own, np.linspace(0, 1, 21), fill=True, color=colour(at), alpha=0.7, label="got it")
        axes.stairs(others, np.linspace(0, 1, 21), color="black", label="did not")
        axes.set(title=short(name), xlabel="chance of this arm", ylabel="share of rows" if at == 0 else None)
    figure.axes[0].legend()


def balance(figure: Figure, metrics: Metrics) -> None:
    """A Love plot: standardised differences between the arms, before and after weighting."""
    rows = metrics["overlap"]["balance"][:15]
    (axes,) = panels(figure, 1, height=0.9 + 0.22 * len(rows))
    for key, shade in (("before", ORANGE), ("after", BLUE)):
        axes.plot([row[key] for row in rows], range(len(rows)), "o", color=shade, label=f"{key} weighting")
    axes.axvline(0.1, color=GREY, linestyle=":")
    axes.set(
        yticks=range(len(rows)), yticklabels=[short(row["covariate"]) for row in rows], ylim=(len(rows) - 0.5, -0.5)
    )
    axes.set(xlabel="widest standardised difference between two arms", xlim=(0, None))
    axes.legend()


def spending(figure: Figure, metrics: Metrics) -> None:
    """The Qini curve: gain against spend, by the policy's ranking and at random."""
    curve = metrics["budget"]["curve"]
    study = metrics["study"]
    labels = {"outcome_gain": f"gain in {short(study['outcome'])} per person"}
    if set(study["utility"].values()) != {"y"}:
        labels["gain"] = "gain in utility per person"
    spend = [point["spend"] for point in curve]
    for axes, (key, label) in zip(panels(figure, len(labels), height=3), labels.items(), strict=True):
        estimate, low, high = ([point[key][end] for point in curve] for end in ("estimate", "low", "high"))
        axes.fill_between(spend, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(spend, estimate, color=BLUE, label="by the policy's ranking")
        axes.plot([0, spend[-1]], [0, estimate[-1]], "--", color=GREY, label="at random")
        if study["budget"] is not None and study["budget"] / metrics["budget"]["rows"] <= spend[-1]:
            axes.axvline(study["budget"] / metrics["budget"]["rows"], color=ORANGE, label="the budget")
        axes.set(xlabel="spend per person", ylabel=label)
        axes.legend()


def sensitivity(figure: Figure, metrics: Metrics) -> None:
    """The worst-case advantage, against the strength of a hidden confounder."""
    (axes,) = panels(figure, 1, height=2.8)
    curve = metrics["sensitivity"]["curve"]
    strength, estimate, low = ([point[key] for point in curve] for key in ("strength", "estimate", "low"))
    axes.plot(strength, estimate, color=BLUE, label="worst case")
    axes.fill_between(strength, low, estimate, color=BLUE, alpha=0.2, linewidth=0, label="down to its 95% limit")
    axes.axhline(0, color=GREY, linewidth=1)
    axes.set(xscale="log", xlabel="how many times a hidden confounder changes the odds of an arm", ylabel="advantage")
    axes.set_xticks(strength, [f"{value:g}" for value in strength])
    axes.minorticks_off()
    axes.legend()


def drivers(figure: Figure, metrics: Metrics) -> None:
    """The permutation importance of the top covariates."""
    rows = metrics["drivers"][:12]
    left, right = panels(figure, 2, height=0.8 + 0.24 * len(rows))
    for axes, key, label in (
        (left, "shift", "change in the gain between arms"),
        (right, "changed", "share of choices changed"),
    ):
        axes.barh(range(len(rows)), [row[key] for row in rows], color=BLUE)
        axes.locator_params(axis="x", nbins=5)
        axes.set(xlabel=label, yticks=[], ylim=(len(rows) - 0.5, -0.5), xlim=(0, None))
    left.set_yticks(range(len(rows)), [short(row["covariate"]) for row in rows])


def people(figure: Figure, metrics: Metrics) -> None:
    """A few people's CDFs under each arm."""
    for axes, person in zip(panels(figure, len(metrics["people"]), height=2.9), metrics["people"], strict=True):
        lines = [axes.plot(person["grid"], cdf, color=colour(at))[0] for at, cdf in enumerate(person["cdfs"].values())]
        axes.set(title=f"Row {short(person['row'])}", xlabel=short(metrics["study"]["outcome"]))
    figure.axes[0].set_ylabel("chance of at most this outcome")
    figure.legend(lines, [" " + short(name) for name in person["cdfs"]], loc="outside lower center", ncols=5)
