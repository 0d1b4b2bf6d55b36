"""Which kind of response a study's first outcome has. Any further outcome is observed exactly."""

from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.responses.censored import Censored
from ccn_tasks.designs.responses.competing import CompetingRisks
from ccn_tasks.designs.responses.late_entry import LateEntry
from ccn_tasks.designs.responses.observed import Response
from ccn_tasks.errors import InputError


def response_for(roles: Roles) -> Response:
    """Return the kind of response that these roles describe. Raise InputError if the roles conflict."""
    if not roles.event:
        for role, words in {"entry": "An entry", "horizon": "A horizon", "cause": "A cause"}.items():
            if getattr(roles, role) is not None:
                raise InputError(
                    f"{words} is for a time to an event, but no event column is named. Name one with --event."
                )
        return Response()
    if roles.cause is not None:
        if roles.entry:
            raise InputError("A study with competing causes cannot have an entry time. Leave out --cause or --entry.")
        return CompetingRisks()
    if roles.censored is not None:
        raise InputError(
            "The label of a censored time (--censored) is for competing causes. Name the one of interest with --cause, "
            "or leave out --censored."
        )
    if roles.entry and len(roles.outcomes) > 1:
        raise InputError(
            "A study with an entry can have only its time as an outcome, since any other is missing for all who had "
            "the event before they could enter."
        )
    return LateEntry() if roles.entry else Censored()


def response_of(sample: Sample) -> Response:
    """Return the kind of response of a sample that has been read. Entry times that are all zero count as no entry."""
    if sample.event is None:
        return Response()
    if sample.cause is not None:
        return CompetingRisks()
    return Censored() if sample.entry is None else LateEntry()
