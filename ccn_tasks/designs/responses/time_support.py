"""The values that a censored time can take, and a first guess at the times that were not seen."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.normal_mixture import NormalMixture, mean_beyond
from ccn_tasks.model.supports import LOOKED_AT, coarse_lattice
from ccn_tasks.outcome.support import Support


def time_support(rows: Rows, reweighted: Callable[[Rows], Rows]) -> tuple[Support, np.ndarray]:
    """Return a log-scale support from zero with no upper limit, and the times with each censored one imputed.

    One log-normal, with no covariates, imputes them. So it can weaken a pattern for the learners, but never create one.
    `reweighted` undoes any selection of the rows other than censoring.
    """
    assert rows.censored is not None
    seen = np.isnan(rows.censored)
    step = coarse_lattice(np.unique(rows.y))
    at_once = seen & (rows.y == 0)
    atoms = (0.0,) if at_once.sum() >= max(5, 0.005 * len(rows)) else ()
    times = np.maximum(rows.y, rows.y[rows.y > 0].min() / 2)
    body = ~at_once if atoms else np.ones(len(rows), bool)
    few = reweighted(replace(rows, y=times, weight=np.ones(len(rows)))[body][:LOOKED_AT])
    assert few.censored is not None
    logs = np.log(few.y)
    normal = NormalMixture(*np.array([1.0, logs.mean(), logs.std() or 1.0])[:, None, None])
    normal = normal.refitted(logs, few.weight, steps=100, prior_rows=0.1, seen=np.isnan(few.censored))
    centre = normal.centre.item()
    scale = normal.scale.item()
    y = np.where(seen, rows.y if atoms or step else times, np.exp(mean_beyond(np.log(times), centre, scale)))
    return Support(centre, scale, log=True, low=0.0, step=step, atoms=atoms), y
