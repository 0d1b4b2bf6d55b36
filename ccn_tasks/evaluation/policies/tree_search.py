"""The policy tree of depth 2 with the greatest total reward, by exhaustive search as in Athey and Wager (2021)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from ccn_tasks.evaluation.policies.trees import Branch, Leaf, Split, Tree, numbers

COLUMNS = 10  # the search takes time in the square of the number of splits
COARSE = 20  # cuts of a column, to choose the columns
FINE = 80  # and then to place their cuts
LEAST_SHARE = 0.03  # of the rows, in a leaf
LEAST_ROWS = 10  # in a leaf
BLOCK = 8192
STEPS = 400  # into which a budget is cut


@dataclass(frozen=True)
class Problem:
    """What a policy tree maximises: weighted `rewards`, as (arms, rows), less `price` for each split.

    If there are `costs`, which are also (arms, rows) and weighted, their total must be within `budget`.
    """

    rewards: np.ndarray
    price: float
    costs: np.ndarray | None = None
    budget: float = math.inf


def best_tree(table: pd.DataFrame, problem: Problem) -> Tree:
    """Return the best tree of depth 2, by searching coarse cuts of all columns and then fine cuts of those chosen."""
    rough = _search(table, COARSE, problem)
    used = list(dict.fromkeys(split.column for split in rough.splits))
    return _search(table[used], FINE, problem) if used else rough


def _search(table: pd.DataFrame, cuts: int, problem: Problem) -> Tree:
    columns = dict(table.items())
    splits = [split for column in columns.values() for split in _splits(column, cuts)]
    holds = np.array([np.ones(len(table), bool), *(split.holds(columns[split.column]) for split in splits)])
    counts = _cells(holds, np.ones((1, len(table))))[0]
    # What each second split is charged, as (first's side, first, second). Split 0 stands for none, and is free.
    charges = np.where((counts >= max(LEAST_ROWS, LEAST_SHARE * len(table))).all(1), problem.price, np.inf)
    charges[:, :, 0] = 0
    rewards = _cells(holds, problem.rewards - problem.rewards.mean(0))
    if problem.costs is None:
        steps = np.zeros_like(rewards)
        first = int(((rewards.max(0).sum(1) - charges).max(2).sum(0) - charges[0, 0]).argmax())
        allowances = (0, 0)
    else:
        least = problem.costs.min(0)
        extra = problem.costs - least
        step = max(problem.budget - least.sum(), 1e-12 * extra.sum(), 1e-300) / STEPS
        steps = _cells(holds, extra) / step
        first, allowances = _first_within_budget(rewards, steps, charges)

    def child(side: int) -> Tree:
        worth = _pairs(rewards[:, side, :, first]) - charges[side, first]
        worth[_whole(_pairs(steps[:, side, :, first])) > allowances[side]] = -np.inf
        yes, no, second = map(int, np.unravel_index(worth.argmax(), worth.shape))
        return Branch(splits[second - 1], Leaf(yes), Leaf(no)) if second and yes != no else Leaf(yes)

    return Branch(splits[first - 1], child(0), child(1)) if first and child(0) != child(1) else child(0)


def _first_within_budget(rewards: np.ndarray, steps: np.ndarray, charges: np.ndarray) -> tuple[int, tuple[int, int]]:
    """Return the best first split, and the steps of the budget that each of its sides gets (a two-item knapsack)."""
    count = charges.shape[1]
    best = np.full((2, count, STEPS + 2), -np.inf)  # by side, first split and steps spent
    starts = np.arange(2 * count).reshape(2, count, 1) * (STEPS + 2)
    for yes, no in product(range(len(rewards)), repeat=2):
        places = starts + _whole(steps[yes, :, 0] + steps[no, :, 1])
        np.maximum.at(best.reshape(-1), places.ravel(), (rewards[yes, :, 0] + rewards[no, :, 1] - charges).ravel())
    within = np.maximum.accumulate(best[:, :, : STEPS + 1], axis=2)
    totals = within[0] + within[1, :, ::-1] - charges[0, 0, :, None]
    first, spent = map(int, np.unravel_index(totals.argmax(), totals.shape))
    return first, (spent, STEPS - spent)


def _pairs(cells: np.ndarray) -> np.ndarray:
    """Return totals for each pair of arms on a split's two sides: from (arms, 2, splits) to (arms, arms, splits)."""
    return cells[:, None, 0] + cells[None, :, 1]


def _whole(steps: np.ndarray) -> np.ndarray:
    """Round budget steps up to integers, so that no tree overspends. Anything over the budget becomes STEPS + 1."""
    return np.ceil(np.clip(steps - 1e-3, 0, STEPS + 1)).astype(int)


def _cells(holds: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Sum `amounts` over the four cells of each pair of splits, as (arms, first side, second side, first, second).

    Side 0 is where a split holds. The first row of `holds` is true everywhere.
    """
    both = np.zeros((len(amounts), len(holds), len(holds)))
    for start in range(0, holds.shape[1], BLOCK):
        part = holds[:, start : start + BLOCK].astype(np.float32)
        for arm, amount in enumerate(amounts[:, start : start + BLOCK]):
            scale = np.abs(amount).max() or 1.0
            both[arm] += scale * ((part * (amount / scale).astype(np.float32)) @ part.T).astype(np.float64)
    first = both[:, :, :1]
    second = both[:, :1]
    total = both[:, :1, :1]
    sides = [[both, first - both], [second - both, total - first - second + both]]
    return np.stack([np.stack(side, 1) for side in sides], 1)


def _splits(column: pd.Series, cuts: int) -> Iterator[Split]:
    name = str(column.name)
    if has_gaps := column.isna().any():
        yield Split(name, "missing")
    if isinstance(column.dtype, pd.CategoricalDtype):
        yield from (Split(name, "==", level) for level in column.value_counts().index[:cuts])
        return
    known = np.sort(numbers(column.dropna()))
    distinct = np.unique(known)
    lows = distinct if len(distinct) <= cuts else np.unique(known[np.arange(1, cuts) * len(known) // cuts])
    for at in np.searchsorted(distinct, lows):
        if at + 1 < len(distinct):
            edge = _roundest(float(distinct[at]), float(distinct[at + 1]))
            yield Split(name, ">", edge)
            if has_gaps:  # the missing may belong on either side
                yield Split(name, "<=", edge)


def _roundest(low: float, high: float) -> float:
    """Return a number with few significant digits that is at least `low` and less than `high`."""
    if low <= 0 < high:
        return 0.0
    for digits in range(1, 17):
        for near in (low, (low + high) / 2):
            if low <= (rounded := float(f"{near:.{digits}g}")) < high:
                return rounded
    return low
