"""The best linear projection of each effect: least squares on AIPW scores (Semenova and Chernozhukov, 2021)."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse

from ccn_tasks.data.cells import values
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.intervals import Averager, Tested

INTERCEPT = "(intercept)"
MOST_TERMS = 40
ROWS_PER_TERM = 8  # of the smallest arm
UNITS_PER_TERM = 3  # clusters
LEAST_APART = 5  # the fewest rows of each arm in which a term must differ from its median


def project(pooled: Pooled) -> dict[str, dict[str, Tested]]:
    """Return the coefficients of each arm's best linear projection of the effect on the covariates.

    If there is no room for every covariate, the user's subgroup columns go in first, and then the most important.
    """
    average = pooled.average
    terms = _terms(pooled, list(dict.fromkeys([*pooled.subgroups, *pooled.drivers.index])))
    x = np.column_stack(list(terms.values()))
    root = np.sqrt(average.weight)
    basis, triangle = np.linalg.qr(x * root[:, None])
    projections: dict[str, dict[str, Tested]] = {}
    for name, at in pooled.contrasts.items():
        scores = root * (pooled.outcome_scores[at] - pooled.outcome_scores[pooled.base])
        fitted = basis.T @ scores
        coefficients = np.linalg.solve(triangle, fitted)
        moves = np.linalg.solve(triangle, _moves(basis, scores - basis @ fitted, average).T)
        projections[name] = {
            term: {**average.around(estimate, error), "p": average.p_either_way(estimate, error)}
            for term, estimate, error in zip(terms, coefficients, np.linalg.norm(moves, axis=1), strict=True)
        }
    return projections


def _moves(basis: np.ndarray, residuals: np.ndarray, average: Averager) -> np.ndarray:
    """Return how far leaving out each unit would move the coefficients (the jackknife), as (units, terms).

    The jackknife divides by one less the unit's leverage, which is a matrix. Its value in the direction of the move
    stands in for it. That is exact for single rows (HC3), and needs no system of equations for each unit.
    """
    by_unit = sparse.csr_array((np.ones(len(basis)), (average.unit, np.arange(len(basis)))))
    pulls = by_unit @ (basis * residuals[:, None])
    along = np.einsum("rt,rt->r", basis, pulls[average.unit])
    leverage = by_unit @ along**2 / np.maximum((pulls**2).sum(1), 1e-300)
    return pulls / np.maximum(1 - leverage, 1e-6)[:, None] * np.sqrt(1 - 1 / average.units)


def _terms(pooled: Pooled, names: list[str]) -> dict[str, np.ndarray]:
    """Return the regression terms of these covariates: as many as the sample size allows, without collinear ones."""
    sample = pooled.sample
    room = min(MOST_TERMS, np.bincount(sample.arm).min() // ROWS_PER_TERM, pooled.average.units // UNITS_PER_TERM)
    terms = {INTERCEPT: np.ones(len(sample))}
    basis = np.empty((0, len(sample)))
    for name in names:
        for term, column in terms_of(sample.covariates[name]):
            apart = np.bincount(sample.arm, column != np.median(column))
            rest = column - column.mean()
            rest -= (basis @ rest) @ basis
            if apart.min() >= LEAST_APART and rest.std() > 1e-4 * column.std():
                terms[term] = column
                basis = np.vstack([basis, rest / np.linalg.norm(rest)])
            if len(basis) >= room:
                return terms
    return terms


def terms_of(column: pd.Series) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a column's named regression terms: its number (a date in days) or category dummies, and a missing flag."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        for level in column.value_counts().index[1:MOST_TERMS]:
            yield f"{column.name} = {level}", (column == level).to_numpy(float)
    elif column.notna().any():
        numbers = values.quantities(column, values.Spelling())
        yield str(column.name), np.nan_to_num(numbers, nan=np.nanmean(numbers))
    yield f"{column.name} is missing", column.isna().to_numpy(float)
