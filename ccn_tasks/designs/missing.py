"""Dropping the rows that lack an outcome, and reweighting the rest to represent them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.dropout import weigh_dropout


def having(sample: Sample, outcomes: Collection[int]) -> Sample:
    """Return the rows that have all the outcomes at these positions, reweighted to represent the dropped rows too."""
    known = sample.has(outcomes)
    if known.all():
        return sample
    kept = standing_for_all(sample, known, sample.counts.sum())
    left_out = sample.notes["left_out"]
    lost = np.bincount(sample.arm[~known], minlength=len(sample.arms)).tolist()
    by_arm = {name: left_out["no_outcome"][name] + count for name, count in zip(sample.arms.names, lost, strict=True)}
    return replace(kept, weight=kept.weight / kept.weight.mean()).noting(left_out=left_out | {"no_outcome": by_arm})


def margin(sample: Sample, outcome: int) -> Sample:
    """Return a sample of the one outcome at this position, with only the rows that have it, reweighted for dropout."""
    return sample if sample.further is None else having(alone(sample, outcome), [0])


def alone(sample: Sample, outcome: int) -> Sample:
    """Return the sample with only the outcome at this position, keeping rows where it is missing.

    Only the first outcome can be a censored time, so the censoring fields are cleared for any other.
    """
    roles = replace(sample.roles, outcome=sample.roles.outcomes[outcome], received=None)
    if outcome:
        sample = replace(sample, event=None, horizon=None, cause=None, ended=None)
        roles = replace(roles, event=None, horizon=None, cause=None, censored=None)
    steadied = None if sample.steadied is None else sample.steadied[:, [outcome]]
    return replace(sample, y=sample.outcomes[outcome], further=None, steadied=steadied, roles=roles)


def response_weights(sample: Sample, outcome: int) -> np.ndarray:
    """Return each row's inverse probability weight for having the outcome at this position, or zero if it lacks it."""
    known = sample.has([outcome])
    weight = 1.0 * known
    if not known.all():
        raised, _ = weigh_dropout(sample.covariates, sample.arm, known, sample.weight, sample.units)
        weight[known] = raised / sample.weight[known]
    return weight


def standing_for_all(assigned: Sample, has_outcome: np.ndarray, table_rows: float) -> Sample:
    """Return the rows that have an outcome, with inverse probability weights that make up for those that do not."""
    sample = assigned
    people = assigned.counts[has_outcome]
    if not has_outcome.all():
        weight, unheard = weigh_dropout(assigned.covariates, assigned.arm, has_outcome, assigned.weight, assigned.units)
        sample = assigned[has_outcome]
        people = people * weight / sample.weight
        sample = replace(sample, weight=weight)
        if sample.units is None:
            sample = replace(sample, key=splits.content_keys(sample.covariates, sample.treatment_codes))
        if any(unheard):
            sample = sample.noting(unheard=dict(zip(sample.arms.names, unheard, strict=True)))
    return counting_as(sample, people, table_rows)


def counting_as(sample: Sample, people: np.ndarray, table_rows: float) -> Sample:
    """Return the sample with `stands_for` proportional to `people` and summing to `table_rows`.

    A budget is for the whole table, so dropped rows must still count. A sample that lost no rows is left unchanged.
    """
    if len(sample) >= table_rows:
        return sample
    total = np.sort(people).sum()  # sorted, so that it does not depend on the order of the rows
    return replace(sample, stands_for=people * table_rows / total)
