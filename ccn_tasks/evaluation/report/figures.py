"""The pictures in the report. Each function draws from the metrics."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ccn_tasks.evaluation.report.drawing import BLUE, GREY, ORANGE, bulk, colour, panels, short
from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.intervals import Interval

LINE = 72  # characters that fit across a figure
_STYLES: Metrics = {
    "policy": {"color": "black", "linewidth": 2, "zorder": 1.9},
    "practice": {"color": GREY, "linestyle": ":"},
    "rule": {"linestyle": "--"},
    "treat_all": {},
}


def _forest(figure: Figure, rows: list[tuple[str, Interval]], label: str, chosen: int | None = None) -> None:
    """Draw a forest plot of named intervals, with each name above its interval and the `chosen` row highlighted."""
    (axes,) = panels(figure, 1, height=0.6 + 0.42 * len(rows))
    for at, (name, interval) in enumerate(rows):
        shade = BLUE if chosen in (None, at) else GREY
        axes.axhline(at, color=GREY, linewidth=0.5, linestyle=":", zorder=0)
        axes.plot([interval["low"], interval["high"]], [at, at], color=shade, linewidth=2.5)
        axes.plot(interval["estimate"], at, "o", color=shade, markersize=7)
        style = {"weight": "bold" if at == chosen else None, "bbox": {"color": "white", "pad": 0.5}}
        axes.text(0, at - 0.3, short(name, LINE - 6), transform=axes.get_yaxis_transform(), in_layout=False, **style)
    axes.axvline(0, color=GREY, linewidth=1, zorder=0)
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=6)
    axes.set(yticks=[], ylim=(len(rows) - 0.6, -0.7), xlabel=short(label, LINE))


def options(figure: Figure, metrics: Metrics) -> None:
    """Draw a forest plot of each policy's gain, with the recommended one highlighted."""
    names = Names(metrics["study"])
    best = metrics["recommendation"]
    every = sorted(best["options"], key=lambda option: -option["gain"]["estimate"])
    budget = metrics["study"]["budget"]
    rows = []
    for option in every:
        too_dear = budget is not None and bool(option["spent"] > budget * (1 + 1e-6))
        rows.append((names.policy(option["kind"], option["name"]) + " (over the budget)" * too_dear, option["gain"]))
    chosen = [(option["kind"], option["name"]) for option in every].index((best["kind"], best["name"]))
    _forest(figure, rows, f"{names.gain}, per {names.person}", chosen if best["clear"] else -1)


def advantages(figure: Figure, metrics: Metrics) -> None:
    """Draw a forest plot of the learned policy's advantage over each other policy."""
    names = Names(metrics["study"])
    rows = [(names.policy("treat_all", arm), lead) for arm, lead in metrics["advantage_over"].items()]
    rows += [(names.policy("at_random"), metrics["at_random"]["advantage"])] if metrics["at_random"] else []
    rows += [(names.policy("rule", name), rule["advantage"]) for name, rule in metrics["rules"].items()]
    rows.append((names.policy("practice"), metrics["advantage_over_current_practice"]))
    _forest(figure, rows, f"our policy's advantage, in utility per {names.person}")


def effects(figure: Figure, metrics: Metrics) -> None:
    """Draw a forest plot of the average treatment effects."""
    names = Names(metrics["study"])
    rows = [(names.arm(arm), effect) for arm, effect in metrics["average_effect"].items()]
    _forest(figure, rows, f"average effect on {names.averaged}")


def dose_response(figure: Figure, metrics: Metrics) -> None:
    """Draw the mean outcome against the dose with its band, and below it the quantiles unless the outcome is binary."""
    names = Names(metrics["study"])
    points = metrics["dose_response"]
    doses = [point["dose"] for point in points]
    mean, *spread = panels(figure, 1 + (len(metrics["distributions"]["outcomes"]) > 2), 1, height=2.6)
    low, high = ([point["band"][end] for point in points] for end in ("low", "high"))
    mean.fill_between(doses, low, high, color=BLUE, alpha=0.2, linewidth=0)
    mean.plot(doses, [point["mean"]["estimate"] for point in points], ".-", color=BLUE)
    mean.set(xlabel=short(names.treatment, LINE), ylabel=short(f"average {names.outcome}"))
    for axes in spread:
        levels = [level for level in points[0]["quantiles"] if all(level in each["quantiles"] for each in points)]
        for at, level in enumerate(levels):
            estimate, low, high = (
                [each["quantiles"][level][end] for each in points] for end in ("estimate", "low", "high")
            )
            axes.fill_between(doses, low, high, color=colour(at), alpha=0.15, linewidth=0)
            axes.plot(doses, estimate, ".-", color=colour(at))
        axes.set(xlabel=short(names.treatment, LINE), ylabel=short(names.outcome))
        _legend(figure, list(axes.lines), [f"quantile {level}" for level in levels])


def event_study(figure: Figure, metrics: Metrics) -> None:
    """Draw a roll-out's effect in each period before and after the start, with its simultaneous band."""
    points = metrics["event_study"]
    (axes,) = panels(figure, 1, height=2.8)
    after = list(map(int, points))
    shades = [GREY if each < 0 else BLUE for each in after]
    low, high = ([point["band"][end] for point in points.values()] for end in ("low", "high"))
    axes.vlines(after, low, high, shades)
    axes.scatter(after, [point["estimate"] for point in points.values()], 16, shades)
    axes.axhline(0, color=GREY, linewidth=1)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="periods after the start", ylabel=short(f"effect on {Names(metrics['study']).outcome}"))


def incidence(figure: Figure, metrics: Metrics) -> None:
    """Draw each competing cause's cumulative incidence under each arm, with Aalen-Johansen estimates dotted."""
    names = Names(metrics["study"])
    causes = metrics["causes"]
    for axes, (label, cause) in zip(panels(figure, len(causes), height=2.4), causes.items(), strict=True):
        times = [0, *(point["time"] for point in cause["incidence"])]
        lines = []
        for at, arm in enumerate(cause["time_lost"]["arms"]):
            ours, low, high, plain = (
                [0, *(point["arms"][arm][key] for point in cause["incidence"])]
                for key in ("estimate", "low", "high", "aalen_johansen")
            )
            axes.fill_between(times, low, high, color=colour(at), alpha=0.15, linewidth=0)
            axes.plot(times, plain, ":", color=colour(at))
            lines += axes.plot(times, ours, ".-", color=colour(at))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(title=short(f"Cause {label}", 30), xlabel=short(names.outcome, 32))
    labels = [short(names.arm(arm)) for arm in cause["time_lost"]["arms"]]
    _legend(figure, [*lines, axes.lines[0]], [*labels, "dotted: Aalen-Johansen"])


def policies(distributions: Metrics) -> Iterator[tuple[str, str | None, Metrics]]:
    """Yield the kind, name and outcome distribution of each policy in the `distributions` of metrics.json."""
    yield "policy", None, distributions["policy"]
    yield from (("treat_all", arm, each) for arm, each in distributions["treat_all"].items())
    yield from (("rule", name, each) for name, each in distributions["rules"].items())
    yield "practice", None, distributions["current_practice"]


def _curves(
    axes: Any, metrics: Metrics, values: np.ndarray, cdfs: np.ndarray, styles: list[Metrics]
) -> tuple[list, str]:
    """Draw CDFs over the bulk of the outcome, or for a time to an event, survival curves up to the horizon.

    Return the lines, and a phrase for the y-axis label, such as "no event yet".
    """
    if metrics["survival"]:
        heights, (low, high) = 1 - cdfs, (0.0, metrics["survival"]["horizon"])
        words = "none of this cause yet" if metrics["causes"] else "no event yet"
    else:
        heights, (low, high), words = cdfs, bulk(values, cdfs), "at most this"
    lines = [axes.step(values, each, where="post", **style)[0] for each, style in zip(heights, styles, strict=True)]
    if high > low:
        axes.set_xlim(low - 0.03 * (high - low), high + 0.03 * (high - low))
    axes.locator_params(axis="x", nbins=5)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0 if np.ptp(heights) > 0.1 else None))
    return lines, words


def distributions(figure: Figure, metrics: Metrics) -> None:
    """Draw the distribution of the outcome across the population, under each policy."""
    names = Names(metrics["study"])
    every = list(policies(metrics["distributions"]))
    (axes,) = panels(figure, 1, height=2.7 + 0.1 * len(every))
    styles = [{"color": colour((at - 1) % 20), "linewidth": 1.2} | _STYLES[kind] for at, (kind, *_) in enumerate(every)]
    cdfs = np.array([outcomes["cdf"] for *_, outcomes in every])
    lines, words = _curves(axes, metrics, np.array(metrics["distributions"]["outcomes"]), cdfs, styles)
    axes.set(xlabel=short(names.outcome, LINE), ylabel=f"{names.people} with {words}")
    labels = [short(names.policy(kind, name), LINE) for kind, name, _ in every]
    _legend(figure, lines, labels)


def _legend(figure: Figure, lines: list[Any], labels: list[str]) -> None:
    """Add a legend below the figure. Labels get a leading space, or Matplotlib would hide any that start with "_"."""
    columns = max(1, LINE // (8 + max(map(len, labels), default=0)))
    figure.set_figheight(figure.get_figheight() + 0.1 * -(-len(labels) // columns))
    figure.legend(lines, [f" {label}" for label in labels], loc="outside lower center", ncols=columns)


def pit(figure: Figure, metrics: Metrics) -> None:
    """Draw each arm's histogram of the probability integral transform, which is flat if the model is calibrated."""
    names = Names(metrics["study"])
    arms = metrics["calibration"]["arms"]
    for at, (axes, (name, arm)) in enumerate(zip(panels(figure, len(arms)), arms.items(), strict=True)):
        noise = 2 * np.sqrt(0.09 / arm["rows"])
        axes.axhspan(max(0.1 - noise, 0), 0.1 + noise, color=GREY, alpha=0.35, zorder=2, linewidth=0)
        axes.bar(np.arange(10) / 10, arm["pit_histogram"], 0.095, align="edge", color=colour(at))
        axes.set(title=short(names.arm(name), 30), xlabel="PIT", ylabel="share of rows" if at == 0 else None)


def propensities(figure: Figure, metrics: Metrics) -> None:
    """Draw histograms of each arm's propensity, among the rows that got the arm and those that did not."""
    names = Names(metrics["study"])
    arms = metrics["overlap"]["arms"]
    for at, (axes, (name, arm)) in enumerate(zip(panels(figure, len(arms)), arms.items(), strict=True)):
        own, others = (np.divide(arm[key], np.sum(arm[key])) for key in ("histogram", "histogram_of_others"))
        axes.stairs(own, np.linspace(0, 1, 21), fill=True, color=colour(at), alpha=0.7, label="got it")
        axes.stairs(others, np.linspace(0, 1, 21), color="black", label="did not")
        axes.set(
            title=short(names.arm(name), 30), xlabel="chance of this arm", ylabel="share of rows" if at == 0 else None
        )
    figure.axes[0].legend()


def balance(figure: Figure, metrics: Metrics) -> None:
    """Draw a Love plot: standardised differences between the arms, before and after weighting."""
    names = Names(metrics["study"])
    rows = metrics["overlap"]["balance"][:15]
    (axes,) = panels(figure, 1, height=0.9 + 0.22 * len(rows))
    for key, shade in (("before", ORANGE), ("after", BLUE)):
        axes.plot([row[key] for row in rows], range(len(rows)), "o", color=shade, label=f"{key} weighting")
    axes.axvline(0.1, color=GREY, linestyle=":")
    axes.set(
        yticks=range(len(rows)),
        yticklabels=[short(names.column(row["covariate"]), 24) for row in rows],
        ylim=(len(rows) - 0.5, -0.5),
    )
    axes.set(xlabel="widest standardised difference", xlim=(0, None))
    axes.legend()


def spending(figure: Figure, metrics: Metrics) -> None:
    """Draw the Qini curve: gain against spend, by the policy's ranking and at random."""
    curve = metrics["budget"]["curve"]
    study = metrics["study"]
    names = Names(study)
    labels = {"outcome_gain": f"change in {names.averaged}"}
    if names.utilities != {"y"}:
        labels["gain"] = "gain in utility"
    spend = [point["spend"] for point in curve]
    for axes, (key, label) in zip(panels(figure, len(labels), 1, height=2.6), labels.items(), strict=True):
        estimate, low, high = ([point[key][end] for point in curve] for end in ("estimate", "low", "high"))
        axes.fill_between(spend, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(spend, estimate, color=BLUE, label="by the policy's ranking")
        at_random = ([point[name] for point in metrics["budget"]["lottery"]] for name in ("spend", key))
        axes.plot(*at_random, "--", color=GREY, label="at random")
        if study["budget"] is not None and study["budget"] / metrics["budget"]["rows"] <= spend[-1]:
            axes.axvline(study["budget"] / metrics["budget"]["rows"], color=ORANGE, label="the budget")
        axes.set(xlabel=f"spend per {names.person}", ylabel=short(label))
        axes.legend()


def frontier(figure: Figure, metrics: Metrics, outcome: str) -> None:
    """Draw `outcome`'s mean against the first outcome's, for the frontier, each treat-all policy and our policy."""
    names = Names(metrics["study"])
    pair = [metrics["study"]["outcome"], outcome]
    (axes,) = panels(figure, 1, height=3.2)
    points = metrics["frontiers"][outcome]["points"]
    path = [[point["means"][name]["estimate"] for point in points] for name in pair]
    lines = axes.plot(*path, ".-", color=GREY)
    labels = ["The frontier"]
    across, up = (metrics["outcomes"][name] for name in pair)
    marks = {names.policy("treat_all", arm): (mean, up["treat_all"][arm]) for arm, mean in across["treat_all"].items()}
    marks[names.policy("policy")] = across["policy"], up["policy"]
    for at, (label, (x, y)) in enumerate(marks.items()):
        shade = colour(at) if at < len(marks) - 1 else "black"
        axes.plot([x["low"], x["high"]], [y["estimate"]] * 2, color=shade, linewidth=1)
        axes.plot([x["estimate"]] * 2, [y["low"], y["high"]], color=shade, linewidth=1)
        lines += axes.plot(x["estimate"], y["estimate"], "o", color=shade)
        labels.append(short(label, LINE))
    for side, (axis, set_limits) in enumerate(zip(path, (axes.set_xlim, axes.set_ylim), strict=True)):
        # One very wide interval would squeeze the frontier into a corner, so the typical one sets the margin.
        estimates = [*axis, *(mark[side]["estimate"] for mark in marks.values())]
        if margin := 0.6 * np.median([mark[side]["high"] - mark[side]["low"] for mark in marks.values()]):
            set_limits(min(estimates) - margin, max(estimates) + margin)
    axes.locator_params(axis="x", nbins=5)
    axes.set(xlabel=short(f"average {names.averaged}", LINE), ylabel=short(f"average {names.column(outcome)}"))
    _legend(figure, lines, labels)


def sensitivity(figure: Figure, metrics: Metrics) -> None:
    """Draw the policy's worst-case advantage against the strength of a hidden confounder."""
    (axes,) = panels(figure, 1, height=2.8)
    curve = metrics["sensitivity"]["curve"]
    strength, estimate, low = ([point[key] for point in curve] for key in ("strength", "estimate", "low"))
    axes.plot(strength, estimate, color=BLUE, label="worst case")
    axes.fill_between(strength, low, estimate, color=BLUE, alpha=0.2, linewidth=0, label="down to its 95% limit")
    axes.axhline(0, color=GREY, linewidth=1)
    axes.set(xscale="log", xlabel="how many times a hidden confounder changes the odds of an arm", ylabel="advantage")
    ticks = [value for value in strength if value % 0.5 == 0]
    axes.set_xticks(ticks, [f"{value:g}" for value in ticks])
    axes.minorticks_off()
    axes.legend()


def drivers(figure: Figure, metrics: Metrics) -> None:
    """Draw bar charts of the top covariates' permutation importance."""
    names = Names(metrics["study"])
    rows = metrics["drivers"][:12]
    left, right = panels(figure, 2, height=0.8 + 0.24 * len(rows))
    for axes, key, label in (
        (left, "shift", "change in the gain"),
        (right, "changed", "choices changed"),
    ):
        axes.barh(range(len(rows)), [row[key] for row in rows], color=BLUE)
        axes.locator_params(axis="x", nbins=3)
        axes.set(xlabel=label, yticks=[], ylim=(len(rows) - 0.5, -0.5), xlim=(0, None))
    left.set_yticks(range(len(rows)), [short(names.column(row["covariate"]), 24) for row in rows])


def people(figure: Figure, metrics: Metrics) -> None:
    """Draw a few example people's predicted outcome distributions under each arm."""
    names = Names(metrics["study"])
    for axes, person in zip(panels(figure, len(metrics["people"])), metrics["people"], strict=True):
        styles = [{"color": colour(at)} for at in range(len(person["cdfs"]))]
        lines, words = _curves(axes, metrics, person["grid"], np.array(list(person["cdfs"].values())), styles)
        axes.set(title=f"Row {short(person['row'], 24)}", xlabel=short(names.outcome, 32))
    figure.supylabel(f"chance of {words}", size="medium")
    _legend(figure, lines, [short(names.arm(arm)) for arm in person["cdfs"]])
