"""Identification by parallel trends, for a treatment that units start in different periods and then stay on.

The panel becomes a table of changes whose rows can be compared as those of any study are. So the model learns each
unit's distribution of change, with and without starting.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.clusters import unit_means
from ccn_tasks.data.study.encodings.encoding import AFTER
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.changes import changes
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.identifications.event_study import roll_out_effects
from ccn_tasks.designs.identifications.panel import Panel, check_covariates
from ccn_tasks.errors import InputError, quote
from ccn_tasks.intervals import LEAST_UNITS

CONTROLS = (3, 30_000)  # for the fit, as `changes` takes them


class ParallelTrends(Identification):
    """Its sample is the one that `as_changes` gives."""

    name = "roll-out"

    def prepared(self, sample: Sample, nuisances: object) -> Sample:
        """A budget counts each unit once, however many comparisons it is in."""
        return replace(sample, stands_for=sample.weight / sample.weight.sum() * sample.notes["roll_out"]["units"])

    def assumption(self, sample: Sample) -> str:
        alike = " and have the same covariates" if sample.covariates.shape[1] else ""
        return (
            f"without the treatment, each unit's outcome would have changed as those of the units did that had not yet "
            f"started{alike} (parallel trends), and no unit reacted before its start"
        )

    def for_fit(self, sample: Sample) -> Sample:
        """Each row comes twice: with its periods since the start as a covariate, and with that covariate missing.

        The model can then speak of any one period, and also of all of them mixed as the treated rows have them.
        """
        assert sample.after is not None
        if sample.covariates.shape[1] and not np.ptp(sample.after):
            return sample
        twice = sample[np.tile(np.arange(len(sample)), 2)]
        after = np.append(sample.after, np.full(len(sample), np.nan))
        return replace(twice, covariates=twice.covariates.assign(**{AFTER: after}))

    def can_cross_fit(self, sample: Sample) -> bool:
        """Choosing among units needs covariates, and enough clusters in each arm for every fold to have some."""
        clusters = min(len(np.unique(sample.key[own])) for own in sample.given)
        return bool(sample.covariates.shape[1]) and clusters >= LEAST_UNITS

    def own_estimates(self, sample: Sample) -> dict[str, Any]:
        return dict(sample.notes["roll_out"]["effects"])


def as_changes(sample: Sample, spelling: Spelling) -> Sample:
    """From a panel's rows, a row for each unit in each comparison from the start on.

    Its outcomes are changes, and its other columns are those of the last period before the start. The controls are
    weighted so that every comparison has the same share of treated rows.
    """
    panel = Panel.of(sample, spelling)
    table = changes(sample, panel, *CONTROLS).query("after >= 0")
    roles = sample.roles
    if not len(table):
        raise InputError(
            f"A roll-out needs a unit that is seen in the period before it starts {quote(roles.treatment)} and in a "
            "later one, beside two units that have not started by then, but there is none. The treatment must be off "
            "in a unit's rows before its start, and on from then on."
        )
    check_covariates(sample, panel)
    is_treated = table["is_treated"].to_numpy()
    comparison = table["comparison"].to_numpy()
    rows = sample[table["earlier"].to_numpy()]
    later = sample[table["later"].to_numpy()]
    treated_share = unit_means(comparison, 1.0 * is_treated, rows.weight)
    odds = treated_share / (1 - treated_share)
    control_weight = rows.weight * odds * (rows.weight @ ~is_treated) / (rows.weight @ is_treated)
    rows = replace(rows, arm=later.arm, weight=np.where(is_treated, rows.weight, control_weight))
    rows = replace(rows, after=table["after"].to_numpy(float))
    outcomes = [_in_average_period(later.outcomes[at] - y, rows, comparison) for at, y in rows.outcomes.items()]

    facts = {"units": len(panel.start), "last_period": int(table["after"].max())}
    facts |= {"effects": roll_out_effects(sample, panel)}
    meaning = (
        f"The outcome is the change in {roles.outcomes[0]} since the last period before the start, and so is y in a "
        "utility. Unless the periods after the start are given, they are mixed as in the treated rows."
    )
    left_out = sample.notes["left_out"] | {"no_outcome": dict.fromkeys(sample.arms.names, 0)}
    rows = rows.with_outcomes(np.stack(outcomes)).noting(roll_out=facts, left_out=left_out).explained(meaning)
    if lost := int((sample.arm != sample.arms.reference).sum() - is_treated.sum()):
        words = (
            "A treated row counts only if it has an outcome, its unit has one in the period before the start, and two "
            f"units are still waiting. Treated rows left out for that reason: {lost:,}"
        )
        return rows.noting(not_covered=[words])
    return rows


def _in_average_period(change: np.ndarray, rows: Sample, comparison: np.ndarray) -> np.ndarray:
    """The changes, less whatever moved all units in their own calendar periods more than in the average one.

    Whole numbers are moved by whole numbers, so that they stay so.
    """
    assert rows.after is not None
    known = np.nan_to_num(change)
    weight = rows.weight * (rows.arm == rows.arms.reference) * ~np.isnan(change)
    shock = unit_means(comparison, known, weight) - unit_means(rows.after.astype(int), known, weight)
    return change - (shock.round() if (known == known.round()).all() else shock)
