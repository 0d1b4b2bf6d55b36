"""How the change in a roll-out's outcome develops over the periods after the start.

The stacks and g learn the change in all those periods mixed. Each period then has its own level under each arm, and its
own spread. How far units differ, in their trend and in their effect, may grow or shrink in a straight line. This is a
method of our own: with the period as one more covariate, the learners take each unit's many rows for separate units.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccn_tasks.arrays import A, InferenceOps

PRIOR_SD = 0.5  # of the share by which the units' differences grow, over one standard deviation of the periods


@dataclass(frozen=True)
class Periods:
    """How each period after a roll-out's start differs from the fit to all the periods pooled (the mixture).

    `table` has a column for each period. Its rows are what the period adds to the level under each of the two arms, to
    the log noise under each, to the slope on the untreated mean, and to the slope on the effect.
    """

    table: np.ndarray
    reference: int

    @classmethod
    def fit(cls, rows: pd.DataFrame, means: np.ndarray, reference: int) -> "Periods":
        """Fit each period's adjustments to the residuals of the pooled `means`, which are (arms, rows).

        `rows` has the columns `y`, `arm`, `after` and `weight`.
        """
        weight = rows["weight"].to_numpy() / rows["weight"].mean()
        residual = rows["y"] - means[rows["arm"], np.arange(len(rows))]
        is_treated = (rows["arm"] != reference).to_numpy()
        cells = [rows["arm"], rows["after"]]

        def cell_means(values: np.ndarray | pd.Series, by: list[pd.Series]) -> pd.Series:
            return pd.Series(weight * values).groupby(by).sum() / pd.Series(weight).groupby(by).sum()

        def centred(values: np.ndarray | pd.Series) -> np.ndarray:
            return np.asarray(values - cell_means(values, cells)[list(zip(*cells, strict=True))].to_numpy())

        progress = rows["after"].to_numpy() - (middle := np.average(rows["after"], weights=weight))
        parts = np.stack([means[reference], is_treated * (means[1 - reference] - means[reference])])
        growing = np.stack([progress * centred(part) for part in parts])
        penalty = np.average(centred(residual) ** 2, weights=weight) * (progress.var() + 1e-9) / PRIOR_SD**2
        slopes = np.linalg.solve(
            (growing * weight) @ growing.T + (penalty + 1e-12) * np.eye(2), growing @ (weight * centred(residual))
        )

        left = residual - progress * (slopes @ parts)
        by_arm = cell_means(residual, cells[:1])
        levels = cell_means(left, cells).sub(by_arm, level=0)
        mixed = cell_means(residual**2, cells[:1]) - by_arm**2
        noise = cell_means(centred(left) ** 2, cells[1:]) + 1e-12
        periods = np.arange(rows["after"].max() + 1)
        table = [np.interp(periods, levels[arm].index, levels[arm]) for arm in (0, 1)]
        pooled = np.average(centred(left) ** 2, weights=weight) + 1e-12
        own = cell_means(centred(left) ** 2, cells[:1])
        for arm in (0, 1):  # a period scales both arms' noise alike, since it may have very few treated rows
            ratio = noise / pooled * ((own[arm] + pooled / 10) / (mixed[arm] + pooled / 10))
            table.append(np.interp(periods, noise.index, np.log(ratio) / 2))
        return cls(np.vstack([table, np.outer(slopes, periods - middle)]), reference)

    def __call__(self, xp: InferenceOps[A], after: A, means: A) -> list[tuple[A, A]]:
        """Return, for each arm, the mean in each row's period `after` the start and an addition to the log noise.

        `means` are for all periods pooled, as (members, arms, rows). A row whose `after` is NaN keeps those.
        """
        is_period = xp.single(xp.equal(after[None], np.arange(self.table.shape[1], dtype=float)[:, None]))
        added = xp.affine(self.table, is_period)
        waiting, started = (means[:, arm : arm + 1] for arm in (self.reference, 1 - self.reference))
        trend = added[4:5] * waiting
        moved = {
            self.reference: waiting + trend,
            1 - self.reference: started + trend + added[5:6] * (started - waiting),
        }
        return [(moved[arm] + added[arm : arm + 1], added[2 + arm : 3 + arm]) for arm in (0, 1)]
