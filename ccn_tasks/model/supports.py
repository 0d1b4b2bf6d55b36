"""Working out an outcome's support from the training rows."""

from dataclasses import replace

import numpy as np

from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.outcome.support import MAX_ATOMS, ON_LATTICE, Support

LEAST_CROWD = 8  # how many values must lie just under 1 or 100, with none above, for that to be a ceiling
LEAST_HEAP = 0.02  # the share of rows that a value inside the range needs for a point mass
LOOKED_AT = 20_000
FARTHEST = (2.0, 30.0)  # the limits on where a lognormal tail is cut, as multiples of the largest outcome


def check_kind(y: np.ndarray, kind: str, name: str) -> None:
    """Raise `InputError` if a "positive" or "count" outcome has a negative value, or a "count" has a fraction."""
    if kind in ("positive", "count") and (y < 0).any():
        raise InputError(f"A {kind} outcome cannot be negative, but {quote(name)} is negative in some rows.")
    if kind == "count" and (y != y.round()).any():
        raise InputError(f"A count must be a whole number, but {quote(name)} has a fractional value in some rows.")


def choose_support(rows: Rows, kind: str = "auto", *, is_rating: bool = False) -> tuple[Support, Support]:
    """Return the support to train with, and the support to predict with.

    The first rests only on the shape of the data, so that training is the same in any units. The second adds
    what the numbers themselves suggest (no negatives, a round ceiling, whole numbers), which moves next to no mass.
    """
    y = rows.y
    values, counts = np.unique(y, return_counts=True)
    if kind == "real":
        plain = Support(*_centre_and_scale(y))
        return plain, plain
    step = coarse_lattice(values)
    atoms = _atoms(values, counts, step)
    # A rating has few values, and its shape is uneven or walled in at the top. A count fades away smoothly.
    rating = (
        (any(atom != values[0] for atom in atoms) or _edge(y, step, sign=1) is not None) if step else counts.min() >= 3
    )
    if kind == "auto" and (len(values) == 2 or (len(values) <= MAX_ATOMS and (rating or is_rating))):
        discrete = Support(float(y.mean()), float(y.std()), atoms=tuple(values.tolist()), body=False)
        return discrete, discrete
    free = np.ones(len(y), bool) if step else ~np.isin(y, atoms)
    if len(np.unique(y[free])) < 3:
        free[:] = True
    body = y[free]

    low = float(values[0]) if values[0] in atoms else _edge(-body, step, sign=-1)
    high = float(values[-1]) if values[-1] in atoms and values[-1] != 0 else _edge(body, step, sign=1)
    if kind != "auto":
        low = 0.0
        high = None
    if values[-1] == 0:
        high = 0.0
    shifted = body + (step or 0.0) / 2
    log = bool(
        values[0] >= 0 and shifted.min() > 0 and high is None and _nearer_normal_in_logs(replace(rows[free], y=shifted))
    )
    if log:
        low = low if low in atoms else 0.0
        # The lighter the tail so far, the nearer the cut, or a rare, wide component could carry the mean off.
        high = float(values[-1] * np.clip(values[-1] / np.quantile(y[y > 0], 0.9), *FARTHEST))
        high = step * round(high / step) if step else high
    elif values[0] >= 0 and low is not None:
        low = max(low, 0.0)
    fitted = body[body > 0] if log else body
    training = Support(*_centre_and_scale(np.log(fitted) if log else fitted), log, low, high, step, atoms)
    return training, _by_the_numbers(training, y)


def coarse_lattice(values: np.ndarray) -> float | None:
    step = _lattice(values)
    return step if step and np.subtract(*np.quantile(values, [0.75, 0.25])) <= 60 * step else None


def _centre_and_scale(z: np.ndarray) -> tuple[float, float]:
    inner = np.clip(z, *np.quantile(z, [0.01, 0.99]))
    return float(inner.mean()), float(inner.std() or z.std() or 1.0)


def _lattice(values: np.ndarray) -> float | None:
    """The step that all values are multiples of, if there is one."""
    gap = np.diff(values).min()
    largest = np.abs(values).max()
    for rough in (gap, gap / 2, gap / 3) if largest < 1e7 * gap else ():
        step = float(f"{largest / round(largest / rough):.15g}")
        if (np.abs(values - (values / step).round() * step) <= ON_LATTICE / 2 * np.abs(values)).all():
            return step
    return None


def _atoms(values: np.ndarray, counts: np.ndarray, step: float | None) -> tuple[float, ...]:
    """Return the values to treat as point masses: those far commoner than their neighbours, and zero at an end."""
    padded = np.concatenate([[0], counts, [0]])
    neighbours = np.maximum(padded[:-2], padded[2:])
    common = counts >= max(5, 0.005 * counts.sum())
    heaped = (counts >= LEAST_HEAP * counts.sum()) | (values == 0)
    spike = common & heaped & (counts > 3 * neighbours + 3 * np.sqrt(neighbours))
    for end in (0, -1):
        piled = common[end] and counts[end] > 1.5 * neighbours[end] + 2 * np.sqrt(neighbours[end])
        spike[end] |= piled or (values[end] == 0 and (step is None or common[end]))
    chosen = np.flatnonzero(spike)
    chosen = chosen[np.argsort(-counts[chosen], kind="stable")][:MAX_ATOMS]
    return tuple(np.sort(values[chosen]).tolist())


def _edge(y: np.ndarray, step: float | None, sign: int) -> float | None:
    """Return `sign` times an upper bound for `y` if its density stops abruptly at the top, or None if it fades."""
    top = np.sort(y)[::-1]
    if step:
        return sign * float(top[0]) if (top == top[0]).sum() >= max(10, 0.03 * len(top)) else None
    k = int(np.clip(len(top) // 25, 15, 100))
    if len(top) < 10 * k or top[0] - top[k] > 0.55 * (top[k] - top[4 * k]):
        return None
    return sign * float(top[0] + 2 * (top[0] - top[k]) / k)


def _nearer_normal_in_logs(rows: Rows) -> bool:
    """Whether the noise is nearer normal on the log scale, given a rough model of the outcome's level and spread."""
    y = rows.y[:LOOKED_AT]
    x = rows.x[:LOOKED_AT].astype(np.float64)
    arm = rows.arm[:LOOKED_AT]
    gain = -np.log(y).sum()  # the Jacobian
    for own in (arm == a for a in np.unique(arm)):
        centred = x[own] - x[own].mean(0)
        gram = centred.T @ centred + np.eye(x.shape[1]) * (1 + x.shape[1] / 5)
        index = centred @ np.linalg.solve(gram, centred.T @ np.log(y[own]))
        curved = own.sum() > 4 * x.shape[1] + 20 and index.std() > 0
        basis = np.vander(index / index.std(), 5) if curved else np.ones((own.sum(), 1))
        for sign, z in ((1, np.log(y[own])), (-1, y[own])):
            squares = (z - basis @ np.linalg.lstsq(basis, z)[0]) ** 2 + 1e-9 * z.var() + 1e-300
            trend = basis[:, -2:] @ np.linalg.lstsq(basis[:, -2:], np.log(squares))[0]
            gain -= sign * 0.5 * (trend + np.log(np.mean(squares / np.exp(trend)))).sum()
    return gain > 0.02 * len(y)


def _by_the_numbers(support: Support, y: np.ndarray) -> Support:
    least = float(y.min())
    most = float(y.max())
    low = support.low
    high = support.high
    step = support.step
    if least >= 0 and (low is None or (low not in support.atoms and not step and low < 0.01 * most)):
        low = 0.0
    if most <= 0 and high is None:
        high = 0.0
    if high not in support.atoms and not step and not support.log and least >= 0:
        # Only where values crowd up to it: those that merely lie under 1 or 100 may be metres or kilograms.
        ceilings = [top for top in (1.0, 100.0) if most <= top and (y > 0.95 * top).sum() >= LEAST_CROWD]
        high = min(ceilings, default=high)
    if step is None and (y == y.round()).all() and np.abs(y).max() < 1e7:
        step = 1.0
    if step:
        low = None if low is None else float(np.floor(low / step + 0.5) * step)
        high = None if high is None else float(np.floor(high / step + 0.5) * step)
    return replace(support, low=low, high=high, step=step)
