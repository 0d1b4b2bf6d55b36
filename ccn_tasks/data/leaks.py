"""Refusing covariates that all but give away the outcome or the treatment."""

import numpy as np
import pandas as pd

from ccn_tasks.errors import InputError, quote

MOST_ROWS = 30_000
NEAR_COPY = 0.997  # share of variance; a baseline measurement can honestly reach 0.99
NEAR_CERTAIN = 0.93  # for a yes-or-no target, such as an arm or "the outcome is zero"


def check(covariates: pd.DataFrame, arm: np.ndarray, y: np.ndarray, treatment: str | None, outcome: str) -> None:
    rows = np.random.default_rng(0).permutation(len(y))[:MOST_ROWS]
    arm, y = arm[rows], y[rows]
    distinct, counts = np.unique(y, return_counts=True)
    arms = np.unique(arm)
    flags = [(arm == a, f"the treatment {quote(treatment)}") for a in arms[len(arms) == 2 :] if treatment]
    if counts.max() > 0.1 * len(y):
        flags.append((y == distinct[counts.argmax()], f"the outcome {quote(outcome)}"))
    flags = [(flag, what) for flag, what in flags if 8 <= flag.sum() <= len(y) - 8]
    ranks = pd.Series(y).rank().to_numpy()
    targets = np.column_stack([ranks, *(flag for flag, _ in flags)])
    targets = (targets - targets.mean(0)) / np.maximum(targets.std(0), 1e-12)
    limits = np.array([NEAR_COPY] + [NEAR_CERTAIN] * len(flags))
    whats = [f"the outcome {quote(outcome)}", *(what for _, what in flags)]

    for name, column in covariates.iloc[rows].items():
        codes = pd.factorize(column, sort=True)[0] + 1  # zero where missing
        sizes = np.bincount(codes)
        sums = np.column_stack([np.bincount(codes, target) for target in targets.T])
        explained = np.zeros(len(limits))
        if (levels := np.count_nonzero(sizes)) <= len(y) / 4:
            left = 1 - (sums**2 / np.maximum(sizes, 1)[:, None]).sum(0) / len(y)
            explained = 1 - left * (len(y) - 1) / (len(y) - levels)
        if not isinstance(column.dtype, pd.CategoricalDtype) and len(sizes) > 2:
            below = sizes.cumsum()[:-1, None]
            by_cut = sums.cumsum(0)[:-1] ** 2 / np.maximum(below * (len(y) - below), 1)
            explained = np.maximum(explained, by_cut.max(0))
            filled, order = codes > 0, (sizes.cumsum() - sizes / 2)[codes]
            if filled.mean() > 0.5 and np.ptp(ranks[filled]):
                explained[0] = max(explained[0], np.corrcoef(order[filled], ranks[filled])[0, 1] ** 2)
        if (explained >= limits).any():
            raise InputError(
                f"Covariates must be known before the treatment and leave it open, but column {quote(name)} all but "
                f"gives away {whats[int(np.argmax(explained >= limits))]}. Leave it out with --ignore, or keep it "
                "with --allow (in a study file or in Python: ignore, allow)."
            )
