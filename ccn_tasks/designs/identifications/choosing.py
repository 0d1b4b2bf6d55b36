"""Choosing a study's identification: the one that the user stated, or else the one that its table suggests.

A new identification needs its class, its place in this file, and its name among the `DESIGNS` of the roles.
"""

import numpy as np

from ccn_tasks.data.study.clusters import arm_varies_within
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications import balance
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.identifications.earlier_outcomes import earlier_outcome
from ccn_tasks.designs.identifications.fixed_effects import DoseFixedEffects, FixedEffects, units
from ccn_tasks.designs.identifications.parallel_trends import ParallelTrends
from ccn_tasks.designs.identifications.recorded import Recorded, RecordedDensity
from ccn_tasks.designs.identifications.second_opinion import Disagreement, disagreement
from ccn_tasks.designs.identifications.trial import StratifiedTrial, Trial, stratifying
from ccn_tasks.designs.identifications.within import Blocks, WithinClusters
from ccn_tasks.designs.missing import margin
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.errors import InputError, quote

_KINDS = {
    kind.__name__: kind
    for kind in (
        Identification,
        Trial,
        StratifiedTrial,
        Recorded,
        RecordedDensity,
        ParallelTrends,
        WithinClusters,
        Blocks,
        FixedEffects,
        DoseFixedEffects,
    )
}


def identification_of(sample: Sample) -> Identification:
    """Return the identification that `identified` recorded in the sample's notes."""
    return _KINDS[sample.notes["design"]["identification"]]()


def identified(sample: Sample, assigned: Sample) -> Sample:
    """Choose the identification, and return the rows that it can compare, with the design recorded in their notes.

    `sample` holds the rows that have an outcome. `assigned` also holds those that lack one.
    """
    stated = ParallelTrends.name if sample.roles.time else sample.roles.design
    nuisances = _nuisances(sample)
    found = None
    why = ""
    if stated == "within":
        _check_within(sample)
        chosen, prepared = _within(sample, nuisances)
    elif stated == "auto" and _can_compare_within(sample):
        chosen, prepared = _within(sample, nuisances)
        found = _second_opinion(sample, chosen, prepared, nuisances)
        if not _mostly_varies_within(sample):
            chosen, prepared = Identification(), sample
        elif earlier := earlier_outcome(sample):
            chosen, prepared = Identification(), sample
            why = f", since {quote(earlier)} holds an earlier outcome, which would bias a comparison within clusters"
    else:
        chosen = _recorded_or_stated(sample)
        prepared = chosen.prepared(sample, nuisances)
    if (weighted := chosen.after_dropout(sample, assigned)) is not None:
        prepared = chosen.prepared(weighted, _nuisances(weighted))
    if stated == "randomised":
        _check_balance(assigned if sample.propensity is None else sample, chosen)

    return _noted(prepared, chosen, stated, why, found)


def as_recorded(sample: Sample) -> Sample:
    """Return follow-up rows with logged propensities, marked as having the recorded design and no rows left out."""
    left_out = {"no_treatment": 0, "no_outcome": dict.fromkeys(sample.arms.names, 0), "zero_weight": 0}
    return _noted(sample.noting(left_out=left_out, unused={}), Recorded(), Recorded.name)


def _noted(
    prepared: Sample, chosen: Identification, stated: str, why: str = "", found: Disagreement | None = None
) -> Sample:
    name = "randomised" if stated == "randomised" else chosen.name
    how = "was not stated, and is taken to be" if stated == "auto" else "is"
    design = {"name": name, "stated": stated != "auto", "identification": type(chosen).__name__}
    assumption = f"The design {how} {quote(name)}{why}: {chosen.assumption(prepared)}."
    return prepared.noting(design=design | {"assumption": assumption, "disagreement": found})


def _recorded_or_stated(sample: Sample) -> Identification:
    """Return the identification that the roles imply. In a trial, clusters with varying treatment are blocks."""
    if sample.roles.time:
        return ParallelTrends()
    if sample.propensity is not None:
        return RecordedDensity() if sample.roles.dose else Recorded()
    if sample.roles.design != "randomised":
        return Identification()
    if not (_can_compare_within(sample) and _mostly_varies_within(sample)):
        return StratifiedTrial() if stratifying(sample) else Trial()
    if sample.roles.dose:
        return DoseFixedEffects()
    return WithinClusters() if stratifying(sample) else Blocks()


def _fixed_effects(sample: Sample) -> FixedEffects:
    return DoseFixedEffects() if sample.roles.dose else FixedEffects()


def _can_compare_within(sample: Sample) -> bool:
    return sample.propensity is None and sample.units is not None and _fixed_effects(sample).can_compare(sample)


def _mostly_varies_within(sample: Sample) -> bool:
    return arm_varies_within(units(sample), sample.treatment_codes)


def _within(sample: Sample, nuisances: Nuisances) -> tuple[Identification, Sample]:
    """Return a within-cluster identification and its prepared rows: by propensities given overlap, else regression."""
    if not sample.roles.dose:
        prepared = WithinClusters().prepared(sample, nuisances)
        if WithinClusters().overlaps(prepared):
            return WithinClusters(), prepared
    return _fixed_effects(sample), _fixed_effects(sample).prepared(sample, nuisances)


def _second_opinion(
    sample: Sample, within: Identification, prepared: Sample, nuisances: Nuisances
) -> Disagreement | None:
    """Return any disagreement between the within-cluster and covariate-adjusted effects on the first outcome.

    If some rows lack that outcome, the nuisance models are refitted without those rows.
    """
    first = margin(sample, 0)
    if len(first) < len(sample):
        if not _can_compare_within(first):
            return None
        nuisances = _nuisances(first)
        within, prepared = _within(first, nuisances)
    assert isinstance(within, FixedEffects)
    return disagreement(first, within, prepared, nuisances)


def _nuisances(sample: Sample) -> Nuisances:
    """Return the nuisance models, with the cluster column left out of the covariates since its role is under test."""
    others = sample.covariates.drop(columns=sample.roles.unit or [], errors="ignore")
    return Nuisances(others if others.shape[1] else sample.covariates, sample.arm, sample.weight, sample.units)


def _check_within(sample: Sample) -> None:
    if sample.propensity is not None:
        raise InputError(
            'The design "within" estimates propensities from the clusters, so it cannot take a propensity too. '
            "Leave out either --design within or --propensity."
        )
    if sample.roles.unit is None:
        raise InputError('The design "within" compares the rows of each cluster. Name that column with --cluster.')
    if not _can_compare_within(sample):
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
    if isinstance(chosen, FixedEffects):
        family = chosen.families(sample)
        levels = [balance.Draws(treatment, by_row, [*strata, *chosen.strata(sample)])]
        if family.any():
            levels.append(balance.Draws(1.0 * (family[sample.arm] == np.unique(family)[:, None]), unit, strata))
    elif isinstance(chosen, Recorded):
        weights = chosen.inverse_weights(sample, np.nan_to_num(chosen.chances(sample)))
        # A row that was certain of its arm says nothing about balance, so its treatment residual is set to zero.
        surprises = np.where(chosen.chances(sample) < chosen.floors(sample), 0, weights - 1) * ~chosen.certain_rows(
            sample
        )
        levels = [balance.Draws(surprises, by_row if arm_varies_within(unit, sample.arm) else unit, strata)]
    else:
        levels = [balance.Draws(treatment, unit, strata)]
    balance.check(sample.covariates.drop(columns=[*allowed, sample.roles.unit], errors="ignore"), levels, unit)
