"""An arm that is an offer, or an instrument: it moves who takes the treatment. Take-up is the last outcome."""

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.treatments import take_up
from ccn_tasks.designs.treatments.arms import Treatment


class Offer(Treatment):
    """The offer is compared as any arm is, under any identification. Effects on compliers follow from that."""

    estimands = ("compliers",)

    def check(self, sample: Sample) -> None:
        take_up.check(sample)
