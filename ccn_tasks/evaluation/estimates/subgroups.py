"""Effects within the groups of a column, and a test that they differ."""

from typing import TypedDict

import numpy as np
import pandas as pd
from scipy import special

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import effects
from ccn_tasks.evaluation.inference.policy import show
from ccn_tasks.intervals import Interval

MOST_GROUPS = 6
LEAST_ROWS = 20
LEAST_UNITS = 4
DRIVERS = 3  # columns to show where the user names none


class Subgroup(TypedDict):
    column: str
    group: str
    rows: int
    rows_by_arm: dict[str, int]
    effects: dict[str, Interval]
    utility_effects: dict[str, Interval]
    assigned: dict[str, float]


class SubgroupTest(TypedDict):
    column: str
    asked: bool
    p: float | None


class Subgroups(TypedDict):
    subgroup_effects: list[Subgroup]
    subgroup_tests: list[SubgroupTest]


def subgroups(pooled: Pooled) -> Subgroups:
    """Return the effects in each group of the user's subgroup columns, and a test per column that they differ.

    If the user named none, the most important covariates are used, and the p-values are Bonferroni-corrected for every
    covariate that they were picked from.
    """
    covariates = pooled.sample.covariates
    named = pooled.subgroups
    tried = 1 if named or covariates.shape[1] <= DRIVERS else covariates.shape[1]
    rows = []
    tests: list[SubgroupTest] = []
    for column in named or pooled.drivers.index[:DRIVERS]:
        groups = {name: own for name, own in _groups(covariates[column]).items() if _is_enough(pooled, own)}
        rows += [_describe(pooled, column, name, own) for name, own in groups.items()]
        p = _p_differ(pooled, list(groups.values()))
        tests.append({"column": column, "asked": bool(named), "p": p if p is None else min(1.0, tried * p)})
    return {"subgroup_effects": rows, "subgroup_tests": tests}


def _is_enough(pooled: Pooled, rows: np.ndarray) -> bool:
    in_each_arm = np.bincount(pooled.sample.arm[rows], minlength=len(pooled.sample.arms)).all()
    return bool(rows.sum() >= LEAST_ROWS and in_each_arm and pooled.average[rows].units >= LEAST_UNITS)


def _describe(pooled: Pooled, column: str, group: str, rows: np.ndarray) -> Subgroup:
    names = pooled.sample.arms.names
    valuer = pooled.valuer[rows]
    offers = [valuer.giving(arms[rows]) for arms in pooled.treat_all]
    gains = {name: valuer.interval(offers[at] - offers[pooled.base]) for name, at in pooled.contrasts.items()}
    return {
        "column": column,
        "group": group,
        "rows": int(rows.sum()),
        "rows_by_arm": dict(zip(names, np.bincount(pooled.sample.arm[rows]), strict=True)),
        "effects": effects.on_average(pooled, pooled.outcome_valuers[0][rows]),
        "utility_effects": gains,
        "assigned": valuer.shares(valuer.giving(pooled.chosen[rows]), names),
    }


def _p_differ(pooled: Pooled, groups: list[np.ndarray]) -> float | None:
    """Return the p-value of Hotelling's test that the groups have equal utility effects, Bonferroni over the arms."""
    freedom = len(groups) - 1
    units = min((pooled.average[rows].units for rows in groups), default=0)
    if not 0 < freedom < units:
        return None
    least = 1.0
    for at in pooled.contrasts.values():
        gains = pooled.offer_scores[at] - pooled.offer_scores[pooled.base]
        means, moves = map(np.array, zip(*(_mean_within(pooled, gains, rows) for rows in groups), strict=True))
        gaps = means[1:] - means[0]
        gap_moves = moves[1:] - moves[0]
        first, *unseen = (_unseen_variance(pooled, at, rows) for rows in groups)
        covariance = gap_moves @ gap_moves.T + first + np.diag(unseen)
        wald = gaps @ np.linalg.pinv(covariance, hermitian=True) @ gaps
        ratio = max(wald, 0) * (units - freedom) / (freedom * (units - 1))
        least = min(least, float(special.fdtrc(freedom, units - freedom, ratio)))
    return min(1.0, len(pooled.contrasts) * least)


def _unseen_variance(pooled: Pooled, arm: int, rows: np.ndarray) -> float:
    """Return the extra variance, hidden by poor overlap, of these rows' mean gain from offering an arm."""
    valuer = pooled.valuer[rows]
    difference = valuer.giving(pooled.treat_all[arm, rows]) - valuer.giving(pooled.treat_all[pooled.base, rows])
    return valuer.average.error(np.zeros(rows.sum()), (difference**2 * valuer.unseen).sum(0)) ** 2


def _mean_within(pooled: Pooled, gains: np.ndarray, rows: np.ndarray) -> tuple[float, np.ndarray]:
    """Return a group's mean gain, and the influence on it of each cluster in the sample. Clusters may span groups."""
    within = pooled.average[rows]
    moves = np.zeros(pooled.average.units)
    moves[np.unique(pooled.average.unit[rows])] = within.moves(gains[rows])
    return within.mean(gains[rows]), moves


def _groups(column: pd.Series) -> dict[str, np.ndarray]:
    """Return a row mask for each of a column's commonest values, or for each tertile, and one for missing values."""
    if isinstance(column.dtype, pd.CategoricalDtype) or column.nunique() <= MOST_GROUPS:
        common = column.value_counts().index[:MOST_GROUPS].sort_values()
        groups = {show(value): (column == value).to_numpy() for value in common}
    else:
        low, high = column.quantile([1 / 3, 2 / 3], interpolation="lower")
        groups = {
            f"up to {show(low)}": (column <= low).to_numpy(),
            f"over {show(low)}, up to {show(high)}": ((column > low) & (column <= high)).to_numpy(),
            f"over {show(high)}": (column > high).to_numpy(),
        }
    return groups | {"missing": column.isna().to_numpy()}
