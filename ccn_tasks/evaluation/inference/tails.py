"""How far a hidden confounder could move the mean of one row's distribution. `sensitivity` has the model."""

import numpy as np

STRENGTHS = np.array([1.0, 1.1, 1.25, 1.5, 2.0, 3.0, 5.0, 10.0])
SIGNS = (-1, 1)  # the lower bound, then the upper
NODES = 12  # for each component


def tilt(values: np.ndarray, cut: np.ndarray, strength: float, sign: int) -> np.ndarray:
    """Values on the adversary's side of the cut count `strength` times as much, and the rest that much less."""
    return cut + (values - cut) * np.where(sign * (values - cut) > 0, strength, 1 / strength)


def tilted_masses(masses: np.ndarray, order: np.ndarray, strength: float, sign: int) -> np.ndarray:
    """The adversary's distribution, from masses as (nodes, 1) and each row's `order` of them, worst first."""
    order = order if sign < 0 else order[::-1]
    reached = masses[order, 0].cumsum(0)
    tilted = np.empty(order.shape)
    in_order = np.diff(np.minimum(strength * reached, 1 - (1 - reached) / strength), axis=0, prepend=0)
    np.put_along_axis(tilted, order, in_order, 0)
    return tilted


def tails(values: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """The cut and the tilted mean, as (signs, 2, strengths, rows), from a discrete distribution as (nodes, rows).

    Both are measured from the mean, so that single precision holds them.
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
