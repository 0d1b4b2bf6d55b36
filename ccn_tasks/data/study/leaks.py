"""Detecting leakage: covariates that nearly determine the outcome or the treatment, or were measured after it."""

from typing import NoReturn

import numpy as np
import pandas as pd

from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.clusters import varies_within
from ccn_tasks.errors import InputError, listing, quote

MOST_ROWS = 30_000
NEAR_COPY = 0.997  # share of variance explained that counts as a leak; a real baseline measurement can reach 0.99
NEAR_CERTAIN = 0.93  # the same, for a binary target such as an arm or "the outcome is zero"
LEAST_FLAGGED = 8  # rows that a binary target needs in each class, to be tested
LEAST_SHARE = 0.03  # of other arms' rows, that must have a value which the untreated arm never has
LUCK = 1e-9  # the p-value below which that pattern counts as a leak
EXACT = 1e-10  # the share of an outcome's variance that an exact linear function may leave unexplained
ROUNDED = 3e-4  # the same, for a plain sum or difference whose terms were rounded
LEAST_SPARE_ROWS = 10


def check_outcome(covariates: pd.DataFrame, y: np.ndarray, outcome: str) -> None:
    """Raise InputError if a single covariate almost perfectly predicts the outcome, which suggests leakage."""
    distinct, counts = np.unique(y, return_counts=True)
    flags = [y == distinct[counts.argmax()]] if counts.max() > 0.1 * len(y) else []
    _check(covariates, y, flags, f"the outcome {quote(outcome)}")


def check_identity(covariates: pd.DataFrame, y: np.ndarray, outcome: str) -> None:
    """Raise InputError if the outcome is an exact linear function or product of covariates, such as after - before.

    A close fit is not enough, since real covariates can explain 99.9% of an outcome.
    """
    numbers = covariates.select_dtypes("number").iloc[:MOST_ROWS]
    numbers = numbers.loc[:, numbers.notna().mean() > 0.9]
    x = np.column_stack([numbers.to_numpy(np.float64), y[:MOST_ROWS]])
    x = x[np.isfinite(x).all(1)][: 2000 + 3 * x.shape[1]]
    if not numbers.shape[1] or len(x) < x.shape[1] + LEAST_SPARE_ROWS:
        return
    positive = (x > 0).all(0)
    scales = [(x, numbers.columns)]
    if positive[-1] and positive[:-1].any():
        scales.append((np.log(x[:, positive]), numbers.columns[positive[:-1]]))
    for values, names in scales:
        if len(parts := names[_identity(values[:, :-1], values[:, -1])]):
            raise InputError(
                f"Covariates must be known before the treatment, but the outcome {quote(outcome)} can be worked out "
                f"exactly from {listing(parts)}. Leave out whichever came later with --ignore, or keep it with --allow "
                "(in a study file or in Python: ignore, allow)."
            )


def _identity(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of x of which y is an exact linear function, or a rounded sum or difference."""
    x = x - x.mean(0)
    y = y - y.mean()
    spread = np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)  # a rare flag can be constant in the rows that are checked
    gram = (x.T @ x) / np.outer(spread, spread)
    slopes = np.linalg.solve(gram + 1e-10 * len(y) * np.eye(len(gram)), y @ x / spread) / spread
    used = np.abs(slopes) * spread > 0.01 * y.std()
    signs = np.sign(slopes) * used
    return used & (np.var(y - x @ slopes) < EXACT * y.var() or np.var(y - x @ signs) < ROUNDED * y.var())


def check_event(covariates: pd.DataFrame, event: np.ndarray, name: str) -> None:
    """Raise InputError if a single covariate almost perfectly predicts whether the event was observed."""
    _check(covariates, None, [event], f"the event {quote(name)}")


def check_treatment(covariates: pd.DataFrame, arm: np.ndarray, units: np.ndarray | None, treatment: str) -> None:
    """Raise InputError if a single covariate almost perfectly predicts the arm.

    If whole clusters (`units`) got an arm, each cluster counts once, since any fact about it goes with one arm.
    """
    rows = _assignments(arm, units)
    arms = np.unique(arm)[int(arm.max() == 1) :]
    advice = " If a person or a site has several rows, name it with --cluster." if units is None else ""
    flags = [arm[rows] == each for each in arms]
    clusters = None if units is None else units[rows]
    _check(covariates.iloc[rows], None, flags, f"the treatment {quote(treatment)}", advice, clusters)


def check_follows(covariates: pd.DataFrame, arm: np.ndarray, units: np.ndarray | None, arms: Arms) -> None:
    """Raise InputError for a covariate that is constant in the untreated arm but varies in the others.

    Such a column, like whether an e-mail was opened, was probably measured after the treatment.
    """
    rows = _assignments(arm, units)
    for untreated in range(len(arms)) if arms.reference is None else [arms.reference]:
        own = arm[rows] == untreated
        for name, column in covariates.iloc[rows].items():
            codes = pd.factorize(column)[0]
            others = codes[~own] != codes[own][0]
            if np.ptp(codes[own]) or others.mean() < LEAST_SHARE:
                continue
            if min((1 - others.sum() / len(rows)) ** own.sum(), (1 - own.mean()) ** others.sum()) < LUCK:
                _refuse(
                    name, f"varies only outside the arm {quote(arms.names[untreated])}, as if it followed the treatment"
                )


def _assignments(arm: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    """Return the positions of independently assigned rows: one per cluster if each has a single arm, and else all."""
    if units is not None:
        _, first, inverse = np.unique(units, return_index=True, return_inverse=True)
        if (arm[first][inverse] == arm).all():
            return first
    return np.arange(len(arm))


def _check(
    covariates: pd.DataFrame,
    y: np.ndarray | None,
    flags: list[np.ndarray],
    what: str,
    advice: str = "",
    clusters: np.ndarray | None = None,
) -> None:
    rows = np.random.default_rng(0).permutation(len(covariates))[:MOST_ROWS]
    count = len(rows)
    flags = [flag[rows] for flag in flags if LEAST_FLAGGED <= flag[rows].sum() <= count - LEAST_FLAGGED]
    ranks = [] if y is None else [pd.Series(y[rows]).rank().to_numpy()]
    if not ranks + flags:
        return
    targets = np.column_stack(ranks + flags)
    targets = (targets - targets.mean(0)) / np.maximum(targets.std(0), 1e-12)
    limits = np.array([NEAR_COPY] * len(ranks) + [NEAR_CERTAIN] * len(flags))

    for name, column in covariates.iloc[rows].items():
        codes = pd.factorize(column, sort=True)[0] + 1  # zero where missing
        sizes, sums = _totals(codes, targets)
        is_number = not isinstance(column.dtype, pd.CategoricalDtype)
        explained = np.zeros(len(limits))
        if np.count_nonzero(sizes) <= count / 4:
            if is_number and clusters is not None:
                explained = _explained_by_levels(*_totals(_recurring(codes, clusters[rows]), targets))
            else:
                explained = _explained_by_levels(sizes, sums)
        if is_number and len(sizes) > 2:
            below = sizes.cumsum()[:-1, None]
            by_cut = sums.cumsum(0)[:-1] ** 2 / np.maximum(below * (count - below), 1)
            explained = np.maximum(explained, by_cut.max(0))
            filled = codes > 0
            order = (sizes.cumsum() - sizes / 2)[codes]
            if ranks and filled.mean() > 0.5 and np.ptp(ranks[0][filled]) and np.ptp(order[filled]):
                explained[0] = max(explained[0], np.corrcoef(order[filled], ranks[0][filled])[0, 1] ** 2)
        if (explained >= limits).any():
            _refuse(name, f"all but gives away {what}", advice)


def _totals(codes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each code's number of rows, and its sum of each target."""
    return np.bincount(codes), np.column_stack([np.bincount(codes, target) for target in targets.T])


def _explained_by_levels(sizes: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Return the adjusted R squared of each standardised target, from its `_totals` by level."""
    count = sizes.sum()
    left = 1 - (sums**2 / np.maximum(sizes, 1)[:, None]).sum(0) / count
    return 1 - left * (count - 1) / (count - np.count_nonzero(sizes))


def _recurring(codes: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return the codes, with those that only one cluster has merged into one.

    A teacher's salary may single out one class, and so its arm, but it says nothing about the classes of other schools.
    """
    is_shared = varies_within(pd.factorize(codes)[0], clusters)
    return np.where(is_shared, codes + 1, 0)


def _refuse(name: object, why: str, advice: str = "") -> NoReturn:
    raise InputError(
        f"Covariates must be known before the treatment and must not determine it, but column {quote(name)} {why}. "
        f"Leave it out with --ignore, or keep it with --allow (in a study file or in Python: ignore, allow).{advice}"
    )
