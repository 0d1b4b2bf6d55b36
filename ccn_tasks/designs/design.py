"""The three choices together. The fit and the evaluation call their methods, and need not ask which they have."""

from typing import NamedTuple

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.choosing import identification_of
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.designs.responses.observed import Response
from ccn_tasks.designs.treatments.arms import Treatment
from ccn_tasks.designs.treatments.choosing import treatment_for


class Design(NamedTuple):
    """What was given, what was seen of the first outcome, and why the arms can be compared."""

    treatment: Treatment
    response: Response
    identification: Identification

    @classmethod
    def of(cls, sample: Sample) -> "Design":
        """The design that `make_sample` settled on."""
        return cls(treatment_for(sample.roles), response_of(sample), identification_of(sample))

    @property
    def estimands(self) -> tuple[str, ...]:
        """The names of the estimands that an evaluation adds for this design."""
        return self.treatment.estimands + self.response.estimands
