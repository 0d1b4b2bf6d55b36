"""Working out an outcome's support from the training rows."""

from dataclasses import replace

import numpy as np

from ccn_tasks.outcome.support import MAX_ATOMS, ON_LATTICE, Support
from ccn_tasks.regression.censored import censored_normal, mean_beyond
from ccn_tasks.regression.rows import Rows
from ccn_tasks.regression.trees import boost

LEAST_HEAP = 0.02  # the share of rows that a value inside the range needs for a point mass
LOOKED_AT, MANY_ROWS = 20_000, 2500
WIDE_LOGS = 0.9  # an sd of the log beyond which small outcomes would be lost beside large ones
LEAST_LOG_NOISE = 0.15  # the median error of boosted trees, as a share of the outcome
FARTHEST = (2.0, 30.0)  # the limits on where a lognormal tail is cut, as multiples of the largest outcome


def choose_support(rows: Rows, kind: str = "auto") -> tuple[Support, Support]:
    """Return the support to train with, and the support to predict with.

    The first rests only on the shape of the data, so that training is the same in any units. The second adds
    what the numbers themselves suggest (no negatives, a share, whole numbers), which moves next to no mass.
    """
    y = rows.y
    values, counts = np.unique(y, return_counts=True)
    if kind == "real":
        plain = Support(*_centre_and_scale(y))
        return plain, plain
    step = _coarse_lattice(values)
    atoms = _atoms(values, counts, step)
    # A rating has few values, and its shape is uneven or walled in at the top. A count fades away smoothly.
    rating = (
        (any(atom != values[0] for atom in atoms) or _edge(y, step, sign=1) is not None) if step else counts.min() >= 3
    )
    if kind == "auto" and (len(values) == 2 or (len(values) <= MAX_ATOMS and rating)):
        discrete = Support(float(y.mean()), float(y.std()), atoms=tuple(values.tolist()), body=False)
        return discrete, discrete
    free = np.ones(len(y), bool) if step else ~np.isin(y, atoms)
    if len(np.unique(y[free])) < 3:
        free[:] = True
    body = y[free]

    low = float(values[0]) if values[0] in atoms else _edge(-body, step, sign=-1)
    high = float(values[-1]) if values[-1] in atoms and values[-1] != 0 else _edge(body, step, sign=1)
    if kind != "auto":
        low, high = 0.0, None
    if values[-1] == 0:
        high = 0.0
    shifted = body + (step or 0.0) / 2
    log = bool(values[0] >= 0 and shifted.min() > 0 and high is None and _log_fits(replace(rows[free], y=shifted)))
    if log:
        low = low if low in atoms else 0.0
    elif values[0] >= 0 and low is not None:
        low = max(low, 0.0)
    fitted = body[body > 0] if log else body
    training = Support(*_centre_and_scale(np.log(fitted) if log else fitted), log, low, high, step, atoms)
    return training, _by_the_numbers(training, y)


def choose_time_support(rows: Rows) -> tuple[Support, Rows]:
    """The support to train a censored time with, which has no end, and the rows with a guess at each censored one.

    The guess ignores the covariates, so it can weaken a pattern for the classical fits, but never make one up.
    """
    assert rows.censored is not None
    seen = np.isnan(rows.censored)
    step = _coarse_lattice(np.unique(rows.y))
    at_once = seen & (rows.y == 0)
    atoms = (0.0,) if at_once.sum() >= max(5, 0.005 * len(rows)) else ()
    times = np.maximum(rows.y, rows.y[rows.y > 0].min() / 2)
    body = ~at_once if atoms else np.ones(len(rows), bool)
    centre, scale = censored_normal(np.log(times[body])[:LOOKED_AT], seen[body][:LOOKED_AT])
    y = np.where(seen, rows.y if atoms or step else times, np.exp(mean_beyond(np.log(times), centre, scale)))
    return Support(centre, scale, log=True, low=0.0, step=step, atoms=atoms), replace(rows, y=y)


def _coarse_lattice(values: np.ndarray) -> float | None:
    step = _lattice(values)
    return step if step and np.subtract(*np.quantile(values, [0.75, 0.25])) <= 60 * step else None


def _centre_and_scale(z: np.ndarray) -> tuple[float, float]:
    inner = np.clip(z, *np.quantile(z, [0.01, 0.99]))
    return float(inner.mean()), float(inner.std() or z.std() or 1.0)


def _lattice(values: np.ndarray) -> float | None:
    """The step that all values are multiples of, if there is one."""
    gap, largest = np.diff(values).min(), np.abs(values).max()
    for rough in (gap, gap / 2, gap / 3) if largest < 1e7 * gap else ():
        step = float(f"{largest / round(largest / rough):.15g}")
        if (np.abs(values - (values / step).round() * step) <= ON_LATTICE / 2 * np.abs(values)).all():
            return step
    return None


def _atoms(values: np.ndarray, counts: np.ndarray, step: float | None) -> tuple[float, ...]:
    """Values that recur far more often than their neighbours, and zero where it is the floor or the ceiling."""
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
    """A bound at the top of `y` (times `sign`), if the density stops there instead of fading."""
    top = np.sort(y)[::-1]
    if step:
        return sign * float(top[0]) if (top == top[0]).sum() >= max(10, 0.03 * len(top)) else None
    k = int(np.clip(len(top) // 25, 15, 100))
    if len(top) < 10 * k or top[0] - top[k] > 0.55 * (top[k] - top[4 * k]):
        return None
    return sign * float(top[0] + 2 * (top[0] - top[k]) / k)


def _log_fits(rows: Rows) -> bool:
    """Whether the noise is nearer normal on the log scale, and large enough for that to matter.

    A large table's baseline can follow any level and spread within a modest range, and
    an effect that adds is then simpler without the log.
    """
    rows = rows[:LOOKED_AT]
    if not _nearer_normal_in_logs(rows.y, rows.x.astype(np.float64), rows.arm):
        return False
    if len(rows) < MANY_ROWS or np.log(rows.y).std() > WIDE_LOGS:
        return True
    rows = rows[: 2 * MANY_ROWS]
    left = (
        np.log(rows.y)
        - boost(rows, rows.x, np.log(rows.y), objective="l2", num_leaves=16, learning_rate=0.3).scores[:, 0]
    )
    return bool(np.median(np.abs(left)) > LEAST_LOG_NOISE)


def _nearer_normal_in_logs(y: np.ndarray, x: np.ndarray, arm: np.ndarray) -> bool:
    """Given a rough model of the outcome's level and spread."""
    gain = -np.log(y).sum()  # the Jacobian
    for rows in (arm == a for a in np.unique(arm)):
        centred = x[rows] - x[rows].mean(0)
        gram = centred.T @ centred + np.eye(x.shape[1]) * (1 + x.shape[1] / 5)
        index = centred @ np.linalg.solve(gram, centred.T @ np.log(y[rows]))
        curved = rows.sum() > 4 * x.shape[1] + 20 and index.std() > 0
        basis = np.vander(index / index.std(), 5) if curved else np.ones((rows.sum(), 1))
        for sign, z in ((1, np.log(y[rows])), (-1, y[rows])):
            squares = (z - basis @ np.linalg.lstsq(basis, z)[0]) ** 2 + 1e-9 * z.var() + 1e-300
            trend = basis[:, -2:] @ np.linalg.lstsq(basis[:, -2:], np.log(squares))[0]
            gain -= sign * 0.5 * (trend + np.log(np.mean(squares / np.exp(trend)))).sum()
    return gain > 0.02 * len(y)


def _by_the_numbers(support: Support, y: np.ndarray) -> Support:
    least, most = float(y.min()), float(y.max())
    low, high, step = support.low, support.high, support.step
    if least >= 0 and (low is None or (low not in support.atoms and not step and low < 0.01 * most)):
        low = 0.0
    if most <= 0 and high is None:
        high = 0.0
    q10, q90 = np.quantile(y, [0.1, 0.9])
    light_tail = most - q90 < 2 * (q90 - q10)
    for ceiling, reach in ((1.0, 0.3), (100.0, 0.8)):  # a share, a percentage
        spans = 0 <= least < 0.3 * ceiling or ceiling == 1 >= least >= 0
        near = high is None or (high not in support.atoms and not step and high > 0.99 * ceiling)
        if spans and light_tail and near and reach * ceiling < most <= ceiling:
            high = ceiling
    if support.log and high is None:
        # The lighter the tail so far, the nearer the cut, or a rare, wide component could carry the mean off.
        high = most * float(np.clip(most / np.quantile(y[y > 0], 0.9), *FARTHEST))
    if step is None and (y == y.round()).all() and np.abs(y).max() < 1e7:
        step = 1.0
    if step:
        low = None if low is None else float(np.floor(low / step + 0.5) * step)
        high = None if high is None else float(np.floor(high / step + 0.5) * step)
    return replace(support, low=low, high=high, step=step)
