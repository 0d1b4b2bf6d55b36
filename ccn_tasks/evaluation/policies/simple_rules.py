"""Policies that fit on a line: the user's own rules, and a tree learned for its value."""

import math
from typing import TypedDict

import numpy as np
import pandas as pd

from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference.policy import along
from ccn_tasks.evaluation.policies import trees
from ccn_tasks.evaluation.policies.tree_search import COLUMNS, Problem, best_tree
from ccn_tasks.intervals import Interval

ROUNDING = 1e-5  # of the stakes: the search sums in single precision


class BesideOurs(TypedDict):
    value: Interval
    advantage: Interval
    agreement: float
    assigned: dict[str, float]
    spent: float | None


class PolicyTree(TypedDict):
    expression: str
    rules: list[trees.Rule]
    agreement: float
    value: Interval
    value_given_up: Interval


def own_rules(pooled: Pooled) -> dict[str, BesideOurs]:
    """Return each of the user's treatment rules, by name, valued and compared with the learned policy."""
    return {name: beside_ours(pooled, arms) for name, arms in pooled.rules.items()}


def beside_ours(pooled: Pooled, arms: np.ndarray) -> BesideOurs:
    """Return the value, arm shares and spend of the policy `arms`, and our policy's advantage and agreement with it."""
    valuer = pooled.valuer
    policy = valuer.giving(arms)
    return {
        "value": valuer.interval(policy),
        "advantage": valuer.interval(valuer.giving(pooled.chosen) - policy),
        "agreement": pooled.average.share(arms == pooled.chosen),
        "assigned": valuer.shares(policy, pooled.sample.arms.names),
        "spent": along(pooled.cost_scores, arms) @ pooled.sample.counts if pooled.goal.costs else None,
    }


def learn_trees(pooled: Pooled) -> tuple[trees.Tree, list[trees.Tree]]:
    """Return the policy tree learned on all rows, and for each fold a tree learned without it, for cross-fitting.

    A tree with no split is a treat-all policy. It is used for every fold, so its value is that policy's.
    """
    tree = _learn(pooled, np.ones(len(pooled.sample), bool), pooled.drivers)
    if not tree.splits:
        return tree, [tree] * len(pooled.folds)
    return tree, [_learn(pooled, pooled.fold != at, fold.drivers) for at, fold in enumerate(pooled.folds)]


def policy_tree(pooled: Pooled) -> PolicyTree:
    """Return the policy tree, in words and as a rule expression, with the cross-fitted estimate of its value."""
    sample = pooled.sample
    table = _columns(pooled)
    tree, by_fold = learn_trees(pooled)
    printed = pooled.allowed(tree.arms(table))
    cross_fitted = pooled.allowed(along(np.stack([each.arms(table) for each in by_fold]), pooled.fold))
    compared = beside_ours(pooled, cross_fitted)
    if tree.splits:
        difference = pooled.valuer.giving(pooled.chosen) - pooled.valuer.giving(cross_fitted)
        advantage, _ = pooled.average.ranked((difference * pooled.scores).sum(0))
        compared["advantage"] = pooled.valuer.widened(advantage, difference)
    return {
        "expression": tree.expression(table, sample.arms.names),
        "rules": trees.rules(tree, table, sample.arms.names, sample.weight, pooled.held.open),
        "agreement": pooled.average.share(printed == pooled.chosen),
        "value": compared["value"],
        "value_given_up": compared["advantage"],
    }


def _columns(pooled: Pooled) -> pd.DataFrame:
    return pd.DataFrame(dict(pooled.sample.personal.items()) | dict(pooled.sample.covariates.items()))


def _learn(pooled: Pooled, rows: np.ndarray, drivers: pd.DataFrame) -> trees.Tree:
    """Learn a policy tree on these rows, from the goal's columns and the top `drivers` of a model of the same rows."""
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
