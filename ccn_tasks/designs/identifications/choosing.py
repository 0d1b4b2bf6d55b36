"""Which identification a study has: the one that the user stated, or else the one that its table suggests.

A new identification needs its class, its place in this file, and its name among the `DESIGNS` of the roles.
"""

from typing import Any

import numpy as np

from ccn_tasks.data.study.clusters import arm_varies_within
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications import balance
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.identifications.earlier_outcomes import earlier_outcome
from ccn_tasks.designs.identifications.recorded import Recorded, recorded
from ccn_tasks.designs.identifications.second_opinion import disagreement
from ccn_tasks.designs.identifications.trial import StratifiedTrial, Trial, stratifying
from ccn_tasks.designs.identifications.within import Blocks, DoseWithinClusters, WithinClusters, WithinStrata, units
from ccn_tasks.designs.missing import margin
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.errors import InputError, quote

_KINDS = {
    kind.__name__: kind
    for kind in (Identification, Trial, StratifiedTrial, Recorded, WithinClusters, Blocks, DoseWithinClusters)
}


def identification_of(sample: Sample) -> Identification:
    """The one that `identified` chose."""
    return _KINDS[sample.notes["design"]["identification"]]()


def identified(sample: Sample, assigned: Sample) -> Sample:
    """The rows that can be compared, with the design among their notes. `assigned` also has those with no outcome."""
    stated = sample.roles.design
    nuisances = _nuisances(sample)
    within = DoseWithinClusters() if sample.roles.dose else WithinClusters()
    can_compare_within = sample.propensity is None and sample.units is not None and within.can_compare(sample)
    varies_within = can_compare_within and arm_varies_within(units(sample), sample.treatment_codes)
    notes: dict[str, Any] = {"disagreement": None}
    why = ""

    chosen: Identification
    if stated == "within":
        _check_within(sample, can_compare_within)
        chosen = within
    elif sample.propensity is not None:
        chosen = Recorded()
    elif stated == "randomised":
        chosen = _trial(sample, within if varies_within else None)
    elif stated == "observational" or not varies_within:
        chosen = Identification()
    elif earlier := earlier_outcome(sample):
        chosen = Identification()
        why = f", since {quote(earlier)} holds an earlier outcome, which would bias a comparison within clusters"
    else:
        chosen = within

    if stated == "randomised":
        _check_balance(assigned if sample.propensity is None else sample, chosen)
    if stated == "auto" and can_compare_within:
        first = margin(sample, 0)
        if within.can_compare(first):
            own = nuisances if len(first) == len(sample) else _nuisances(first)
            notes["disagreement"] = disagreement(first, within, own)

    prepared = chosen.prepared(sample, nuisances)
    name = "randomised" if stated == "randomised" else chosen.name
    how = "was not stated, and is taken to be" if stated == "auto" else "is"
    notes |= {"name": name, "stated": stated != "auto", "identification": type(chosen).__name__}
    notes["assumption"] = f"The design {how} {quote(name)}{why}: {chosen.assumption(prepared)}."
    return prepared.noting(design=notes)


def _nuisances(sample: Sample) -> Nuisances:
    """The cluster is no covariate here, since what it adds is the very thing in question."""
    others = sample.covariates.drop(columns=sample.roles.unit or [], errors="ignore")
    return Nuisances(others if others.shape[1] else sample.covariates, sample.arm, sample.weight, sample.units)


def _trial(sample: Sample, within: WithinStrata | None) -> Identification:
    """`within` is given if the treatment varies within clusters, which are then the trial's blocks."""
    if within is None:
        return StratifiedTrial() if stratifying(sample) else Trial()
    return Blocks() if isinstance(within, WithinClusters) and not stratifying(sample) else within


def _check_within(sample: Sample, can_compare: bool) -> None:
    if sample.propensity is not None:
        raise InputError(
            'The design "within" works out each row\'s chances from its cluster, so it cannot take a propensity too. '
            "Leave out one of the two."
        )
    if sample.roles.unit is None:
        raise InputError('The design "within" compares the rows of each cluster. Name that column with --cluster.')
    if not can_compare:
        raise InputError(
            f'The design "within" needs the treatment to vary within {quote(sample.roles.unit)}, but it does so in too '
            "few rows, or in none. If whole clusters got a treatment, use --design randomised or observational."
        )


def _check_balance(sample: Sample, chosen: Identification) -> None:
    allowed = stratifying(sample)
    strata = [balance.as_strata(sample.covariates[name]) for name in allowed]
    treatment = treatment_for(sample.roles).regressors(sample)
    by_row = np.arange(len(sample))
    unit = units(sample)
    if isinstance(chosen, WithinStrata):
        family = chosen.families(sample)
        levels = [balance.Draws(treatment, by_row, [*strata, *chosen.strata(sample)])]
        if family.any():
            levels.append(balance.Draws(1.0 * (family[sample.arm] == np.unique(family)[:, None]), unit, strata))
    elif isinstance(chosen, Recorded):
        weights = chosen.inverse_weights(sample, np.nan_to_num(recorded(sample)))
        # Rows that were sure of their arm show nothing, and would make up no share of the others.
        surprises = np.where(recorded(sample) < chosen.floors(sample), 0, weights - 1) * ~chosen.certain_rows(sample)
        levels = [balance.Draws(surprises, by_row if arm_varies_within(unit, sample.arm) else unit, strata)]
    else:
        levels = [balance.Draws(treatment, unit, strata)]
    balance.check(sample.covariates.drop(columns=[*allowed, sample.roles.unit], errors="ignore"), levels)
