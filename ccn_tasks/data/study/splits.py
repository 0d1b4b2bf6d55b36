"""Splitting rows into folds and holdouts by hash, so that a row stays on the same side as the table grows.

Stored bundles rely on these hashes for their permanent holdout. They must never change.
"""

import hashlib
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import key, label

FOLDS = 5
PERMANENT = 2**62  # the salt of the holdout on which new bundles are judged, larger than any repetition's salt
_UNTIDY = r"[^ -~]|^[ +]| $|[.,]0+$"  # text that `label` may change


def label_keys(column: pd.Series, otherwise: Callable[[], np.ndarray] | None = None) -> np.ndarray:
    """Return a stable hash of each row's id or cluster, which is the same for 7, 7.0 and "7".

    Rows with a missing value get their keys from `otherwise()`. Without `otherwise`, they raise InputError.
    """
    codes, distinct = pd.factorize(column)
    names = [label(value) for value in distinct.tolist()]
    keys = _hashes([*names, ""])[codes]
    if not (blank := np.array([name.lower() in values.MISSING for name in names] + [True])[codes]).any():
        return keys
    if otherwise is None:
        values.refuse(column, blank, "be filled in every row")
    return np.where(blank, otherwise(), keys)


def cohort_keys(column: pd.Series, otherwise: Callable[[], np.ndarray]) -> np.ndarray:
    """Return a hash of each cohort row's id, or `otherwise()` if it is missing. It must not be used for holdouts.

    It distinguishes the same ids as `label_keys` and is several times faster, but its hashes differ.
    """
    if column.dtype.kind in "iu" or column.dtype == "str":
        text = pd.Series(pa.array(column).cast(pa.string()), dtype="str").fillna("")
        if (untidy := text.str.contains(_UNTIDY)).any():
            text[untidy] = text[untidy].map(label)
    else:
        codes, distinct = pd.factorize(column)
        text = pd.Series([*map(label, distinct.tolist()), ""], dtype="str").take(codes)
    keys = pd.util.hash_array(text.to_numpy(object), categorize=False)
    blank = text.str.lower().isin(values.MISSING).to_numpy()
    return np.where(blank, otherwise(), keys) if blank.any() else keys


def content_keys(covariates: pd.DataFrame, arm: np.ndarray) -> np.ndarray:
    """Return a key for each row that has no id: a hash of its covariates, its arm and its rank among identical rows."""
    keys = content_hashes(covariates, arm)
    return _mix(keys + pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64))


def content_hashes(covariates: pd.DataFrame, arm: np.ndarray) -> np.ndarray:
    """Return a hash of each row's covariates and arm."""
    keys = arm.astype(np.uint64)
    for _, column in covariates.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            bits = _hashes([*map(key, column.cat.categories), ""])[column.cat.codes]
        else:
            numbers = column if column.dtype.kind == "f" else values.days(column, values.Spelling())
            with np.errstate(over="ignore"):  # single precision ignores the last digits, which formats may drop
                bits = (np.nan_to_num(np.asarray(numbers), nan=-1e38) + 0.0).astype(np.float32).view(np.uint32)
        keys = _mix(keys ^ bits)
    return keys


def position_keys(index: pd.Index, cells: dict[str, np.ndarray]) -> np.ndarray:
    """Return a key for each cohort row with no id: a hash of its index and cells, so cohorts get different draws."""
    keys = pd.util.hash_array(index.to_numpy())
    for column in cells.values():
        keys = _mix(keys ^ np.nan_to_num(column.astype(np.float64), nan=-1e300).view(np.uint64))
    return keys


def uniform(keys: np.ndarray, salt: int) -> np.ndarray:
    """Return a pseudo-random number in [0, 1) for each key, which depends only on the key and the salt."""
    return (_mix(keys ^ _mix(np.array([salt], np.uint64))) >> np.uint64(11)) / 2.0**53


def held_out(keys: np.ndarray, repetition: int, seed: int = 0) -> np.ndarray:
    """Return a mask of the fifth of the keys that this repetition holds out. Repetitions 0-4, 5-9, ... form 5 folds."""
    return (FOLDS * uniform(keys, seed << 20 | repetition // FOLDS)).astype(int) == repetition % FOLDS


def permanent_holdout(keys: np.ndarray) -> np.ndarray:
    """Return a mask of the fixed fifth of the keys on which no bundle in a store is ever trained."""
    return uniform(keys, PERMANENT) < 1 / FOLDS


def folds(keys: np.ndarray, strata: np.ndarray, count: int, salt: int) -> np.ndarray:
    """Return each row's fold, of `count` stratified folds with equally many keys. Rows with one key share a fold."""
    distinct, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    fold = np.empty(len(distinct), np.int64)
    fold[np.lexsort((uniform(distinct, salt), strata[first]))] = np.arange(len(distinct)) % count
    return fold[inverse]


def _hashes(names: list[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names), "<u8")


def _mix(x: np.ndarray) -> np.ndarray:
    """Return 64-bit integers scrambled by the mixing function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
