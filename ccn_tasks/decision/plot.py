"""A plot of one person's distributions."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ccn_tasks.arrays import NUMPY
from ccn_tasks.decision.expressions.columns import Columns, levels_of
from ccn_tasks.decision.expressions.criteria import Criterion
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.goal import Goal
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor

POINTS = 300
MOST_BARS = 40
TAIL = 0.005
FAN = (0.9, 0.5)  # the coverage of the fan chart's central intervals


def draw(model: Predictor, person: pd.DataFrame, utility: Any, threshold: Any, ax: Axes | None, shown: int) -> Axes:
    """Plot one person's distribution under each arm, as `Answers.plot` describes. `shown` is the outcome's index."""
    outcomes = list(model.predict(person).values())
    columns = Columns(person, levels=levels_of(model.encoder))
    goal = Goal.of(Vocabulary.of_model(model), utility).within(model.support.horizon)
    utilities = goal.expectations(outcomes, columns)[:, 0]
    pairs = zip(goal.utilities, outcomes, strict=True)
    marks = [each.landmarks(outcome.law, columns, shown) for each, outcome in pairs]
    outcomes = [outcome.margin(shown) for outcome in outcomes]
    shared = set.intersection(*map(set, marks))
    if threshold is not None:
        shared.add(threshold := _threshold(threshold, columns))
    ends = [*(outcome.law.quantile(level)[0, 0] for outcome in outcomes for level in (TAIL, 1 - TAIL)), *shared]
    ax = ax or _new_axes()
    for at, (name, outcome) in enumerate(zip(model.arms.names, outcomes, strict=True)):
        label = f"{name}: mean {_short(outcome.mean()[0])}"
        if threshold is not None:
            label += f", {1 - outcome.cdf(threshold)[0]:.0%} above {_short(threshold)}"
        if utility is not None:
            label += f", utility {_short(utilities[at])}"
        _distribution(ax, outcome, min(ends), max(ends), at, len(outcomes), label)
        for mark in set(marks[at]) - shared:
            ax.axvline(mark, color=f"C{at}", linestyle="--", linewidth=1)
    for mark in shared:
        ax.axvline(mark, color="black", linestyle="--", linewidth=1)
    horizon = model.supports[shown].horizon
    cut = "" if horizon is None else f" (each mean is up to {horizon:.15g}, and the stems there hold all later times)"
    ax.set_xlabel(model.outcomes[shown] + cut, parse_math=False)
    ax.set_ylim(bottom=0)
    return _with_legend(ax)


def draw_fan(model: Predictor, person: pd.DataFrame, utility: Any, threshold: Any, ax: Axes | None, shown: int) -> Axes:
    """Plot one person's mean outcome and central intervals against the dose. The arguments are those of `draw`."""
    doses = np.array(model.arms.values)
    laws, supported = model.laws(model.encoder.cells(person))
    outcomes = [Distribution(law, model.members.share) for law in laws]
    columns = Columns(person, levels=levels_of(model.encoder))
    utilities = Goal.of(Vocabulary.of_model(model), utility).expectations(outcomes, columns)[:, 0]
    best = np.where(model.arms.choosable(NUMPY, supported, np.ones_like(supported))[:, 0], utilities, -np.inf).argmax()
    outcomes = [outcome.margin(shown) for outcome in outcomes]
    means = np.concatenate([outcome.mean() for outcome in outcomes])
    ax = ax or _new_axes()
    for at, share in enumerate(FAN):
        low, high = np.hstack([outcome.quantile([[0.5 - share / 2], [0.5 + share / 2]]) for outcome in outcomes])
        ax.fill_between(doses, low, high, color="C0", alpha=0.15 * (1 + at), linewidth=0, label=f"middle {share:.0%}")
    ax.plot(doses, means, color="C0", label="mean")
    if (thin := ~supported[:, 0]).any():
        ax.plot(doses[thin], means[thin], "x", color="grey", label="unsupported")
    if utility is not None:
        ax.axvline(
            doses[best], color="C1", label=f"best dose {model.arms.names[best]}: utility {_short(utilities[best])}"
        )
    if threshold is not None:
        ax.axhline(_threshold(threshold, columns), color="black", linestyle="--", linewidth=1)
    ax.set_xlabel(model.study["roles"]["treatment"], parse_math=False)
    ax.set_ylabel(model.outcomes[shown], parse_math=False)
    return _with_legend(ax)


def _new_axes() -> Axes:
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(7, 3.5), layout="constrained")[1]


def _with_legend(ax: Axes) -> Axes:
    for text in ax.legend(frameon=False).get_texts():
        text.set_parse_math(False)  # a user's "$" is a dollar sign
    return ax


def _threshold(given: Any, columns: Columns) -> float:
    criterion = Criterion(given)
    value = np.nan if criterion.has_y else float(np.squeeze(criterion.sure(None, columns)))
    if not np.isfinite(value):
        raise InputError(f"A threshold must be a number that is known for this person, but {quote(given)} is not.")
    return value


def _distribution(ax: Axes, outcome: Distribution, low: float, high: float, arm: int, arms: int, label: str) -> None:
    """Plot one arm's distribution: bars for a few discrete values, and else a density with stems for point masses."""
    support = outcome.support
    colour = f"C{arm}"
    points = None
    if not support.body and len(support.atoms) <= MOST_BARS:
        points = np.array(support.atoms)
    elif support.step and high - low <= POINTS * support.step:
        points = support.on_lattice(np.arange(np.floor(low / support.step), np.ceil(high / support.step) + 1))
    if points is not None:
        masses = (outcome.cdf(points[:, None]) - outcome.cdf_below(points[:, None]))[:, 0]
        width = 0.8 * np.diff(points).min(initial=np.ptp(points) or 1.0) / arms
        ax.bar(points + width * (arm - (arms - 1) / 2), masses, width, color=colour, label=label)
        ax.set_ylabel("probability")
        return
    edges = np.linspace(low, high, POINTS if support.body else MOST_BARS)
    below = outcome.law.probability_below(edges[:, None]) if support.body else outcome.cdf(edges[:, None])
    middles = (edges[1:] + edges[:-1]) / 2
    density = np.diff(below[:, 0]) / np.maximum(np.diff(edges), 1e-300)
    ax.plot(middles, density, color=colour, label=label)
    ax.fill_between(middles, density, color=colour, alpha=0.15)
    ax.set_ylabel("density")
    for at, atom in enumerate(support.atoms if support.body else ()):
        # The body of a count is rounded, and some of it lands on the same value.
        mass = (outcome.cdf(atom) - outcome.cdf_below(atom))[0] if support.step else outcome.law.mass[0, at, 0]
        if mass >= TAIL:
            # A mass has no density, so its height is a share of the axes.
            ax.plot(
                [atom, atom], [0, mass], color=colour, marker="o", markevery=[1], transform=ax.get_xaxis_transform()
            )
            place: Any = {
                "xycoords": ax.get_xaxis_transform(),
                "xytext": (6 + 28 * arm, 0),
                "textcoords": "offset points",
            }
            ax.annotate(f"{mass:.0%}", (atom, mass), color=colour, va="center", **place)


def _short(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"
