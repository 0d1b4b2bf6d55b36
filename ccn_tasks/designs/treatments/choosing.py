"""Which kind of treatment a study has."""

from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.treatments.arms import Treatment
from ccn_tasks.designs.treatments.dose import Dose
from ccn_tasks.designs.treatments.offer import Offer
from ccn_tasks.errors import InputError, quote

_NOT_WITH_DOSE = ("entry", "received")


def treatment_for(roles: Roles) -> Treatment:
    """Return the kind of treatment that these roles describe. Raise InputError if a role conflicts with a dose."""
    if not roles.dose:
        return Offer() if roles.received else Treatment()
    for role in _NOT_WITH_DOSE:
        if getattr(roles, role):
            raise InputError(
                f"A study with a dose cannot have the role {quote(role)}. Leave out one of the two, or group the "
                "doses into arms."
            )
    return Dose()


def treatment_of(arms: Arms) -> Treatment:
    """Return the kind of treatment with which to read new rows for a model that has these arms."""
    return Dose() if arms.doses else Treatment()
