"""An arm that is an offer, or an instrument: it moves who takes the treatment. Take-up is the last outcome."""

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.treatments import take_up
from ccn_tasks.designs.treatments.arms import Treatment


class Offer(Treatment):
    """A treatment whose arms are offers (an instrument). They are compared as any arms, and give complier effects."""

    estimands = ("compliers",)

    def check(self, sample: Sample) -> None:
        take_up.check(sample)
