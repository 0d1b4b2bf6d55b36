"""How far a hidden confounder could move the mean of one row's distribution, in the marginal sensitivity model."""

import numpy as np

STRENGTHS = np.array([1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0])
SIGNS = (-1, 1)  # the lower bound, then the upper
NODES = 12  # for each component


def tilt(values: np.ndarray, cut: np.ndarray, strength: float, sign: int) -> np.ndarray:
    """Return `values` with the distance from `cut` times `strength` on the `sign` side, and over it on the other."""
    return cut + (values - cut) * np.where(sign * (values - cut) > 0, strength, 1 / strength)


def tilted_masses(masses: np.ndarray, order: np.ndarray, strength: float, sign: int) -> np.ndarray:
    """Return a confounder's worst-case masses, as (nodes, rows), for the lower bound if `sign` < 0, else the upper.

    `masses` is (nodes, 1). `order` sorts each row's nodes from worst to best.
    """
    order = order if sign < 0 else order[::-1]
    reached = masses[order, 0].cumsum(0)
    tilted = np.empty(order.shape)
    in_order = np.diff(np.minimum(strength * reached, 1 - (1 - reached) / strength), axis=0, prepend=0)
    np.put_along_axis(tilted, order, in_order, 0)
    return tilted


def tails(values: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Return the cut-off quantile and the worst-case mean for each bound and confounder strength.

    `values` and `masses` are a discrete distribution, as (nodes, rows). The result is (signs, 2, strengths, rows). Both
    quantities are measured from the mean, so that single precision holds them.
    """
    order = np.argsort(values.T, 1).T
    rows = np.arange(values.shape[1])
    masses = np.take_along_axis(masses, order, 0) / np.maximum(masses.sum(0), 1e-300)
    values = np.take_along_axis(values, order, 0)
    values = values - (masses * values).sum(0)
    below = masses.cumsum(0)
    moment = (masses * values).cumsum(0)
    table = np.empty((len(SIGNS), 2, len(STRENGTHS), len(rows)), np.float32)
    for side, sign in enumerate(SIGNS):
        for step, strength in enumerate(STRENGTHS):
            at = np.minimum((below < 1 / (1 + strength**-sign)).sum(0), len(values) - 1)
            cut = values[at, rows]
            under = moment[at, rows] - cut * below[at, rows]
            over = -cut - under
            table[side, :, step] = cut, under * (strength**-sign - 1) + over * (strength**sign - 1)
    return table
