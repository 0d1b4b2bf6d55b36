"""An arm that is an offer, or an instrument: it moves who takes the treatment. Take-up is the last outcome."""

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.treatments import take_up
from ccn_tasks.designs.treatments.arms import Treatment


class Offer(Treatment):
    """The offer is compared as any arm is, under any identification. Effects on compliers follow from that."""

    estimands = ("compliers",)

    def check(self, sample: Sample, table: pd.DataFrame) -> list[str]:
        if (bad := ~np.isin(sample.taken, (0, 1)) & ~np.isnan(sample.taken)).any():
            requirement = "be 1 where the treatment was taken and 0 where it was not"
            values.refuse(table[sample.roles.received], bad, requirement)
        take_up.check(sample)
        return []
