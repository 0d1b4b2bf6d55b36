"""The weights that rows train with."""

from dataclasses import replace

import numpy as np

from ccn_tasks.regression.rows import Rows

MOST_RATIO = 20.0


def unconfounded(rows: Rows, known: np.ndarray) -> Rows:
    """Weighted by the fitted propensity over the known one, which is (rows, arms).

    The known one may rest on columns that the model lacks. Under these weights the arm depends on the covariates alone,
    and where it did so anyway they are near one.
    """
    assert rows.e is not None
    at = np.arange(len(rows)), rows.arm
    ratio = np.minimum(rows.e[at] / np.maximum(known[at], 1e-9), MOST_RATIO)
    return replace(rows, weight=rows.weight * ratio, known=known)


def in_evidence_units(rows: Rows, target: np.ndarray) -> Rows:
    """Scaled so that a weighted loss is in nats: its curvature then equals the variance of its slope.

    Uneven weights usually leave less evidence than there are rows. Weights that undo a sampling of common outcomes
    leave more, since the rare ones, which say the most, were all kept.
    """
    squares = (target - np.average(target, weights=rows.weight)) ** 2
    return replace(rows, weight=rows.weight * (rows.weight @ squares) / (rows.weight**2 @ squares))
