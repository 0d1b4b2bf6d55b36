"""An arm that is an offer, or an instrument: it moves who takes the treatment. Take-up is the last outcome."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.treatments import take_up
from ccn_tasks.designs.treatments.arms import Treatment

if TYPE_CHECKING:
    from ccn_tasks.model.fitted import Fitted
    from ccn_tasks.model.run import Run
    from ccn_tasks.model.trained import Trained


class Offer(Treatment):
    """The offer is compared as any arm is, under any identification. Effects on compliers follow from that."""

    estimands = ("compliers",)

    def check(self, sample: Sample, table: pd.DataFrame) -> list[str]:
        if (bad := ~np.isin(sample.taken, (0, 1)) & ~np.isnan(sample.taken)).any():
            requirement = "be 1 where the treatment was taken and 0 where it was not"
            values.refuse(table[sample.roles.received], bad, requirement)
        take_up.check(sample)
        return []

    def settled(self, margins: "list[Trained]", sample: Sample) -> "list[Trained]":
        from ccn_tasks.designs.treatments.offer_fit import with_certainties

        return [*margins[:-1], with_certainties(margins[-1], take_up.certain_take_up(sample))]

    def completed(self, margins: "list[Trained]", sample: Sample, run: "Run") -> "list[Fitted]":
        from ccn_tasks.designs.treatments.offer_fit import with_compliers

        *outcomes, taking = margins
        return [*(with_compliers(trained, taking, sample, run) for trained in outcomes), taking.model]
