"""Checking whether a bundle is still compatible with a study that may have been edited since its training."""

from collections.abc import Collection
from contextlib import suppress

import pandas as pd

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header, key
from ccn_tasks.data.files.reading import open_table
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.errors import InputError, listing, quote
from ccn_tasks.study import Study


def objection(bundle: Bundle, roles: Roles, covariates: Collection[str], arms: Arms) -> str | None:
    """Return why a bundle is incompatible with a study of these roles, covariates and arms, or None if it fits."""
    for role in ("treatment", "id", "received"):
        before = bundle.study["roles"].get(role)
        now = getattr(roles, role)
        if before and not (now and Header([now]).get(before)):
            return f"its {role} is {quote(before)}, and the study's is not"
    if [Header(roles.outcomes).get(name) for name in bundle.outcomes] != roles.outcomes:
        its = "outcome is" if len(bundle.outcomes) == 1 else "outcomes are"
        return f"its {its} {listing(bundle.outcomes)}, and the study's {its.split()[1]} not"
    before = bundle.study["roles"].get("event")
    now = roles.event
    if bool(before) != bool(now) or (before and now and not Header([now]).get(before)):
        return f"its event is {quote(before)}, and the study's is not" if before else "it has no event column"
    for role in ("cause", "time"):
        if key(bundle.study["roles"].get(role) or "") != key(getattr(roles, role) or ""):
            return f"its {role} is not the study's"
    if roles.horizon not in (None, bundle.support.horizon):
        return "its horizon is not the study's"
    header = Header(covariates)
    if dropped := [name for name in bundle.encoder.names if not header.get(name)]:
        return f"it uses {listing(dropped)}, which the study does not"
    if bool(bundle.arms.doses) != roles.dose:
        return "it was not trained for a dose" if roles.dose else "it was trained for a dose, but the study has arms"
    if not roles.dose and (removed := [arm for arm in bundle.arms.values if arms.get(arm) is None]):
        return f"it can decide on {listing(removed)}, which the study does not offer"
    if roles.reference is not None and bundle.arms.get(roles.reference) != bundle.arms.reference:
        return f"its reference arm is not {quote(roles.reference)}"
    return None


def objection_of_study(bundle: Bundle, study: Study) -> str | None:
    """Return why a bundle is incompatible with a study, or None if it fits.

    The covariates and arms are read from the study's table. If that cannot be read, the roles alone decide.
    """
    roles = study.roles
    columns = bundle.encoder.names
    arms = bundle.arms
    with suppress(InputError, FileNotFoundError), open_table(study.table, study.reading, roles.named) as table:
        treatment = table.header.find(roles.treatment, "the treatment")
        columns = table.header.names
        if not roles.dose:
            given = pd.concat(batch[treatment].drop_duplicates() for batch in table.batches([treatment]))
            arms = Arms(tuple(values.labels(given)[1]), None)
    others = Header([*roles.named, *roles.ignore])
    covariates = roles.covariates or [name for name in columns if not others.get(name)]
    return objection(bundle, roles, covariates, arms)
