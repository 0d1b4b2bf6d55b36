"""For poor overlap: the covariates that cause it, and the effects among the people who do overlap."""

from typing import TypedDict

import numpy as np
import pandas as pd

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates.subgroups import LEAST_ROWS, LEAST_UNITS
from ccn_tasks.evaluation.policies import trees
from ccn_tasks.evaluation.policies.tree_search import COLUMNS, Problem, best_tree
from ccn_tasks.intervals import Interval

MOST_CAUSES = 3


class TrimmedEffect(Interval):
    rows: int
    share: float
    groups: list[trees.Rule]


class Trimming(TypedDict):
    causes: list[str]
    trimmed_effects: dict[str, TrimmedEffect]


def trimmed(pooled: Pooled) -> Trimming:
    """Return the covariates behind poor overlap, and the effects trimmed to overlap. Both are empty if all overlap."""
    reachable = pooled.reachable
    if reachable.all():
        return {"causes": [], "trimmed_effects": {}}
    effects = {
        name: _among(pooled, at, reachable[at] & reachable[pooled.base]) for name, at in pooled.contrasts.items()
    }
    return {
        "causes": _causes(pooled.sample.covariates, pooled.propensities[~reachable.all(1)]),
        "trimmed_effects": {name: effect for name, effect in effects.items() if effect},
    }


def groups_with(pooled: Pooled, flag: np.ndarray, name: str) -> list[trees.Rule]:
    """Fit a shallow tree to `flag`, and return as rules, labelled `name`, the leaves where most people are flagged."""
    if not flag.any():
        return []
    covariates = pooled.sample.covariates
    problem = Problem(np.stack([~flag, flag]) * pooled.average.weight, price=0.05 * np.mean(flag))
    table = covariates[_explained(covariates, flag[None]).index[:COLUMNS]]
    leaves = trees.rules(best_tree(table, problem), table, ["", name], pooled.sample.weight)
    return [rule for rule in leaves if rule["then"] == name]


def _among(pooled: Pooled, arm: int, rows: np.ndarray) -> TrimmedEffect | None:
    """Return an arm's effect among the overlapping `rows` (Crump et al., 2009), or None if they are too few."""
    had = [rows & (pooled.sample.arm == each) for each in (arm, pooled.base)]
    if min(map(np.sum, had)) < LEAST_ROWS or min(pooled.average[own].units for own in had) < LEAST_UNITS:
        return None
    valuer = pooled.outcome_valuers[0][rows]
    effect = valuer.interval(valuer.everyone(arm) - valuer.everyone(pooled.base))
    groups = groups_with(pooled, rows, "overlap")
    return {**effect, "rows": int(rows.sum()), "share": pooled.average.share(rows), "groups": groups}


def _causes(covariates: pd.DataFrame, propensities: np.ndarray) -> list[str]:
    """Return up to three covariates: the one that best explains the propensities, and any over half as good."""
    explained = _explained(covariates, propensities)
    return list(explained.index[explained > max(explained.iloc[0] / 2, 0)][:MOST_CAUSES])


def _explained(covariates: pd.DataFrame, targets: np.ndarray) -> pd.Series:
    """Return the variance of `targets` that each covariate's categories or deciles explain, largest first."""
    centred = targets - targets.mean(1, keepdims=True)

    def beyond_chance(column: pd.Series) -> float:
        if not isinstance(column.dtype, pd.CategoricalDtype):
            column = np.ceil(10 * column.rank(pct=True))
        group = pd.factorize(column, use_na_sentinel=False)[0]
        sizes = np.bincount(group)
        between = sum((np.bincount(group, target) ** 2 / sizes).sum() for target in centred)
        return float(between - (len(sizes) - 1) * centred.var(1).sum())

    return covariates.apply(beyond_chance).sort_values(ascending=False, kind="stable")
