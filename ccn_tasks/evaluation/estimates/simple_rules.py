"""Policies that fit on a line: the user's own rules, and a tree learned for its value."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import trees
from ccn_tasks.evaluation.estimates.policy import along
from ccn_tasks.evaluation.estimates.tree_search import COLUMNS, Problem, best_tree

ROUNDING = 1e-5  # of the stakes: the search sums in single precision


def beside_ours(pooled: Pooled, arms: np.ndarray) -> dict[str, Any]:
    """A policy's value, and ours less its."""
    average = pooled.average
    scores = along(pooled.scores, arms)
    return {
        "value": average.interval(scores),
        "advantage": average.interval(along(pooled.scores, pooled.chosen) - scores),
        "agreement": average.share(arms == pooled.chosen),
        "assigned": {name: average.share(arms == at) for at, name in enumerate(pooled.sample.arms.names)},
        "spent": along(pooled.cost_scores, arms) @ pooled.sample.counts if pooled.goal.costs else None,
    }


def learn_trees(pooled: Pooled) -> tuple[trees.Tree, list[trees.Tree]]:
    """The tree from all rows, and the tree that stands for it in each fold, learned without that fold.

    A tree with no split is a treat-all policy. It stands for itself, and so has the value that is reported for that.
    """
    tree = _learn(pooled, np.ones(len(pooled.sample), bool), pooled.drivers)
    if not tree.splits:
        return tree, [tree] * len(pooled.folds)
    return tree, [_learn(pooled, pooled.fold != at, fold.drivers) for at, fold in enumerate(pooled.folds)]


def policy_tree(pooled: Pooled) -> dict[str, Any]:
    """The tree from all rows, in words and as a rule, with the cross-fitted estimate of its value."""
    sample = pooled.sample
    table = _columns(pooled)
    tree, by_fold = learn_trees(pooled)
    printed = pooled.allowed(tree.arms(table))
    cross_fitted = pooled.allowed(along(np.stack([each.arms(table) for each in by_fold]), pooled.fold))
    compared = beside_ours(pooled, cross_fitted)
    if tree.splits:
        compared["advantage"], _ = pooled.average.ranked(
            along(pooled.scores, pooled.chosen) - along(pooled.scores, cross_fitted)
        )
    return {
        "expression": tree.expression(table, sample.arms.names),
        "rules": trees.rules(tree, table, sample.arms.names, sample.weight, pooled.held.open),
        "agreement": pooled.average.share(printed == pooled.chosen),
        "value": compared["value"],
        "value_given_up": compared["advantage"],
    }


def unsupported_groups(pooled: Pooled) -> list[dict[str, Any]]:
    """The leaves of a tree in which most people lack support."""
    supported = pooled.held.supported
    covariates = pooled.sample.covariates
    if supported.all():
        return []
    problem = Problem(np.stack([supported, ~supported]) * pooled.average.weight, price=0.05 * np.mean(~supported))
    apart = covariates.apply(lambda column: _apartness(column, supported)).sort_values(ascending=False, kind="stable")
    table = covariates[apart.index[:COLUMNS]]
    leaves = trees.rules(best_tree(table, problem), table, ["supported", "unsupported"], pooled.sample.weight)
    return [rule for rule in leaves if rule["then"] == "unsupported"]


def _columns(pooled: Pooled) -> pd.DataFrame:
    return pd.DataFrame(dict(pooled.sample.personal.items()) | dict(pooled.sample.covariates.items()))


def _learn(pooled: Pooled, rows: np.ndarray, drivers: pd.DataFrame) -> trees.Tree:
    """On the columns that the goal names and the top drivers, which come from a model of the same rows."""
    table = _columns(pooled)
    ranked = drivers.sort_values("shift", ascending=False, kind="stable").index
    names = [name for name in dict.fromkeys([*pooled.goal.columns, *ranked]) if name in table and "`" not in name]
    average = pooled.average[rows]
    scores = pooled.offer_scores[:, rows]
    # Noise alone earns the best split about one standard error.
    noise = scores - np.take_along_axis(pooled.held.utilities, pooled.treat_all, 0)[:, rows]
    errors = [average.error(noise[at] - noise[pooled.base]) for at in pooled.contrasts.values()]
    price = max(float(np.median(errors)), ROUNDING * np.ptp(scores, axis=0).mean())
    costs = None
    budget = math.inf
    if pooled.goal.budget is not None:
        costs = np.take_along_axis(pooled.held.costs, pooled.treat_all, 0)[:, rows] * pooled.sample.counts[rows]
        budget = pooled.goal.budget * np.average(rows, weights=pooled.sample.counts)
    return best_tree(table.loc[rows, names[:COLUMNS]], Problem(scores * average.weight, price, costs, budget))


def _apartness(column: pd.Series, flag: np.ndarray) -> float:
    """How much of a flag's variance a column's categories, or its tenths, explain."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        column = np.ceil(10 * column.rank(pct=True))
    group = pd.factorize(column, use_na_sentinel=False)[0]
    return float((np.bincount(group, flag - flag.mean()) ** 2 / np.bincount(group)).sum())
