"""A roll-out as a table of changes, as in Callaway and Sant'Anna (2021).

A *cohort* is the units that start in one period. A *comparison* sets a cohort beside the units that have not yet
started, in one period. From the start on, each unit's change is measured from the last period before the start. Before
that, it is measured from one period to the next.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.panel import UNKNOWN, Panel

LEAST_CONTROLS = 2  # in a comparison. One alone would show nothing of its own noise


def changes(sample: Sample, panel: Panel, controls_each: int, spare_controls: int) -> pd.DataFrame:
    """Return a table with one row for each unit in each comparison of a cohort with units not yet treated.

    Its columns are `cohort`, `after` (the periods since the start), `comparison`, `is_treated`, and `earlier` and
    `later`, which are positions in the sample. So that the table grows no faster than the panel, a comparison has a
    random sample of its controls: `controls_each` for each treated unit, and its part of the `spare_controls`.
    """
    cohorts = np.setdiff1d(panel.start, [UNKNOWN, panel.periods])
    spare = spare_controls // max(len(cohorts) * (panel.periods - 1), 1)
    parts = [part for cohort in cohorts for part in _of_cohort(sample, panel, cohort, controls_each, spare)]
    if not parts:
        return pd.DataFrame({"after": []})
    table = pd.concat(parts, ignore_index=True)
    return table.assign(comparison=table.groupby(["cohort", "after"]).ngroup())


def _of_cohort(sample: Sample, panel: Panel, cohort: int, controls_each: int, spare: int) -> Iterator[pd.DataFrame]:
    order = np.argsort(splits.uniform(sample.key[panel.first_rows], int(cohort)), kind="stable")
    row = panel.row[order]
    in_cohort = panel.start[order] == cohort
    has_outcome = (row >= 0) & ~np.isnan(sample.y[row])
    is_waiting = (sample.arm[row] == sample.arms.reference) & ~in_cohort[:, None]
    for period in range(1, panel.periods):
        base = min(period, cohort) - 1
        has_change = has_outcome[:, period] & has_outcome[:, base]
        treated = np.flatnonzero(has_change & in_cohort)
        controls = np.flatnonzero(has_change & is_waiting[:, period])[: controls_each * len(treated) + spare]
        if len(treated) and len(controls) >= LEAST_CONTROLS:
            units = np.append(treated, controls)
            rows = {"is_treated": in_cohort[units], "earlier": row[units, base], "later": row[units, period]}
            yield pd.DataFrame({"cohort": cohort, "after": period - cohort} | rows)
