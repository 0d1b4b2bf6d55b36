"""A study's treatment, response and identification in one object, whose methods the fit and the evaluation call."""

from typing import NamedTuple

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.choosing import identification_of
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.designs.responses.observed import Response
from ccn_tasks.designs.treatments.arms import Treatment
from ccn_tasks.designs.treatments.choosing import treatment_for


class Design(NamedTuple):
    """A study's kind of treatment, how its first outcome was observed, and why its arms can be compared."""

    treatment: Treatment
    response: Response
    identification: Identification

    @classmethod
    def of(cls, sample: Sample) -> "Design":
        """Return the design that `make_sample` chose for this sample."""
        return cls(treatment_for(sample.roles), response_of(sample), identification_of(sample))

    @property
    def estimands(self) -> tuple[str, ...]:
        """Return the names of the extra estimands that an evaluation computes for this design."""
        return self.treatment.estimands + self.response.estimands
