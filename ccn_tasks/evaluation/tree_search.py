"""The tree of depth 2 with the greatest total reward, by exhaustive search as in Athey and Wager's policytree."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccn_tasks.evaluation.trees import Branch, Leaf, Split, Tree, numbers

COLUMNS = 10  # the search takes time in the square of the number of splits
COARSE, FINE = 20, 80  # cuts of a column: to choose the columns, and then to place their cuts
LEAST_SHARE, LEAST_ROWS = 0.03, 10  # of a leaf
BLOCK = 8192
BISECTIONS = 12


@dataclass(frozen=True)
class Problem:
    """`rewards` and `costs` are (arms, rows), already weighted. A split must earn `price` to be worth its words."""

    rewards: np.ndarray
    price: float
    costs: np.ndarray | None = None
    budget: float = math.inf


def best_tree(table: pd.DataFrame, problem: Problem) -> Tree:
    rough = _search(table, COARSE, problem)
    used = list(dict.fromkeys(split.column for split in rough.splits))
    return _search(table[used], FINE, problem) if used else rough


def _search(table: pd.DataFrame, cuts: int, problem: Problem) -> Tree:
    columns = dict(table.items())
    splits = [split for column in columns.values() for split in _splits(column, cuts)]
    holds = np.array([np.ones(len(table), bool), *(split.holds(columns[split.column]) for split in splits)])
    counts = _cells(holds, np.ones((1, len(table))))[0]
    allowed = (counts >= max(LEAST_ROWS, LEAST_SHARE * len(table))).all(1)
    rewards = _cells(holds, problem.rewards - problem.rewards.mean(0))
    tree = _best(rewards, allowed, splits, problem.price)
    if problem.costs is None:
        return tree
    prices = problem.costs

    def is_affordable(tree: Tree) -> bool:
        return prices[tree.arms(table), np.arange(len(table))].sum() <= problem.budget

    if is_affordable(tree):
        return tree
    # Charge for costs, at the lowest rate that keeps the best tree within the budget.
    costs = _cells(holds, prices)
    typical = np.ptp(problem.rewards, axis=0).sum() / max(np.ptp(prices, axis=0).sum(), 1e-300)
    tree = Leaf(int(prices.sum(1).argmin()))
    low, high = 0.0, 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        tried = _best(rewards - typical * middle / (1 - middle) * costs, allowed, splits, problem.price)
        if is_affordable(tried):
            tree = tried
            high = middle
        else:
            low = middle
    return tree


def _cells(holds: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Sums over the four cells of every pair of splits, as (arms, first's side, second's side, first, second).

    Side 0 is where a split holds. The first row of `holds` is true everywhere.
    """
    both = np.zeros((len(amounts), len(holds), len(holds)))
    for start in range(0, holds.shape[1], BLOCK):
        part = holds[:, start : start + BLOCK].astype(np.float32)
        for arm, amount in enumerate(amounts[:, start : start + BLOCK]):
            scale = np.abs(amount).max() or 1.0
            both[arm] += scale * ((part * (amount / scale).astype(np.float32)) @ part.T).astype(np.float64)
    first, second, total = both[:, :, :1], both[:, :1], both[:, :1, :1]
    sides = [[both, first - both], [second - both, total - first - second + both]]
    return np.stack([np.stack(side, 1) for side in sides], 1)


def _best(cells: np.ndarray, allowed: np.ndarray, splits: list[Split], price: float) -> Tree:
    """Split 0 holds everywhere, and stands for no split: as the second, it leaves a leaf."""
    best = cells.max(0)
    worth = np.where(allowed, best.sum(1) - price, -np.inf)  # (first's side, first, second)
    worth[:, :, 0] = best[:, 0, :, 0]
    seconds = worth.argmax(2)
    totals = np.where(allowed[0, 0], worth.max(2).sum(0) - price, -np.inf)
    totals[0] = best[0, 0, 0, 0]
    first = int(totals.argmax())

    def child(side: int) -> Tree:
        second = seconds[side, first]
        yes, no = (Leaf(int(arm)) for arm in cells[:, side, :, first, second].argmax(0))
        return Branch(splits[second - 1], yes, no) if second and yes != no else yes

    if not first:
        return Leaf(int(cells[:, 0, 0, 0, 0].argmax()))
    return child(0) if child(0) == child(1) else Branch(splits[first - 1], child(0), child(1))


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
    """A number with few digits, from `low` up to but not including `high`."""
    if low <= 0 < high:
        return 0.0
    for digits in range(1, 17):
        for near in (low, (low + high) / 2):
            if low <= (rounded := float(f"{near:.{digits}g}")) < high:
                return rounded
    return low
