"""Identification by parallel trends, for a treatment that units start in different periods and then stay on.

The panel becomes a table of changes whose rows can be compared as those of any study are. So the model learns each
unit's distribution of change, with and without starting.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.clusters import unit_means
from ccn_tasks.data.study.encodings.encoding import AFTER
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.changes import changes
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.designs.identifications.event_study import features_of, roll_out_effects
from ccn_tasks.designs.identifications.panel import Panel, check_covariates
from ccn_tasks.designs.moving import moved
from ccn_tasks.designs.responses.observed import Target
from ccn_tasks.errors import InputError, quote
from ccn_tasks.intervals import LEAST_UNITS
from ccn_tasks.model.periods import Periods
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor

if TYPE_CHECKING:
    from ccn_tasks.model.fitted import Fitted

CONTROLS = (3, 60_000)  # `controls_each` and `spare_controls` of `changes`, for the fit and the policy's value
LEAST_FITTED = 100  # the fewest rows of each arm to train on, if the arm has that many


class ParallelTrends(Identification):
    """Identification by difference in differences for a staggered roll-out. Its sample comes from `as_changes`."""

    name = "roll-out"

    def prepared(self, sample: Sample, nuisances: object) -> Sample:
        """Return the sample with `stands_for` summing to the number of units, so that a budget counts each once."""
        return replace(sample, stands_for=sample.weight / sample.weight.sum() * sample.notes["roll_out"]["units"])

    def assumption(self, sample: Sample) -> str:
        alike = " and have the same covariates" if sample.covariates.shape[1] else ""
        return (
            f"without the treatment, each unit's outcome would have changed as those of the units did that had not yet "
            f"started{alike} (parallel trends), and no unit reacted before its start"
        )

    def for_fit(self, sample: Sample) -> Sample:
        """Return one training row per unit and arm, as a unit's rows share their noise. Small arms keep more rows.

        The row's outcome, on which the distribution network g trains, is one of the unit's changes, drawn by weight.
        The stacked learners regress the mean of all those changes.
        """
        assert sample.steadied is not None and sample.after is not None
        content = splits.content_hashes(sample.covariates, sample.arm)
        draw = splits.uniform(pd.util.hash_array(sample.y) ^ sample.key, 0)
        by_unit = pd.Series(draw).groupby([sample.key, content])
        units = np.array([by_unit.ngroup()[own].nunique() for own in sample.given])
        part = by_unit.rank(method="first") % np.ceil(LEAST_FITTED / units)[sample.arm]
        group = part.groupby([by_unit.ngroup(), part]).ngroup().to_numpy()
        drawn = pd.Series(np.log(draw + 1e-300) / sample.weight).groupby(group).idxmax().to_numpy()
        steadied = [unit_means(group, np.nan_to_num(y), sample.weight * ~np.isnan(y)) for y in sample.steadied.T]
        rows = replace(sample, steadied=np.column_stack(steadied), weight=np.bincount(group, sample.weight)[group])[
            drawn
        ]
        return replace(rows, covariates=rows.covariates_with(AFTER, 0.0))

    def regressed(self, target: Target, sample: Sample, order: np.ndarray) -> np.ndarray:
        assert sample.steadied is not None
        return target.link.target(sample.steadied[order, 0].clip(target.y.min(), target.y.max()))

    def completed(self, model: "Fitted", sample: Sample) -> "Fitted":
        """Return the model, and the ensemble it was distilled from, with `Periods` fitted for each outcome."""
        if model.paper:
            raise InputError(
                'A roll-out needs architecture="monotone", since architecture="paper" cannot model time periods.'
            )
        laws, _ = model.laws(model.encoder.cells(sample.covariates))
        reference = sample.arms.need_reference("A roll-out")
        periods = []
        for at, (y, margin) in enumerate(zip(sample.outcomes.values(), (model, *model.further), strict=True)):
            link = margin.network.student.link
            means = np.stack([link.target(law.margin(at).mean()[0]) for law in laws])
            rows = pd.DataFrame(
                {"y": link.target(y), "arm": sample.arm, "after": sample.after, "weight": sample.weight}
            )
            periods.append(Periods.fit(rows.dropna().reset_index(), means[:, ~np.isnan(y)], reference))

        def with_periods(whole: "Fitted") -> "Fitted":
            margins = zip((whole, *whole.further), periods, strict=True)
            first, *further = (replace(each, network=replace(each.network, periods=own)) for each, own in margins)
            return replace(first, further=tuple(further), teacher=whole.teacher and with_periods(whole.teacher))

        return with_periods(model)

    def can_cross_fit(self, sample: Sample) -> bool:
        """Return whether there are covariates to choose by, and enough clusters in each arm to fill every fold."""
        clusters = min(len(np.unique(sample.key[own])) for own in sample.given)
        return bool(sample.covariates.shape[1]) and clusters >= LEAST_UNITS

    def as_predicted(self, model: Predictor, test: Sample) -> Sample:
        """Return the rows with each change moved, by the model, to a period that is drawn from all the rows'.

        Only early starters are seen long after their start. Unmoved, an effect that grows with time would pass for one
        that differs between units.
        """
        assert test.after is not None
        rng = np.random.default_rng([*test.key[:1].tolist(), 2])
        drawn = rng.choice(test.after, len(test), p=test.weight / test.weight.sum())
        outcomes = np.stack(list(test.outcomes.values()))
        for arm, rows in enumerate(test.given):
            if not rows.any():
                continue
            tables = [test.covariates_with(AFTER, after)[rows] for after in (test.after, drawn)]
            laws = [model.laws(model.encoder.cells(table))[0][arm] for table in tables]
            for at, y in enumerate(outcomes):
                own, other = (Distribution(law.margin(at), model.members.share) for law in laws)
                y[rows] = moved(y[rows], own, other, rng, keep_levels=True)
        return test.with_outcomes(outcomes)

    def own_estimates(self, sample: Sample) -> dict[str, Any]:
        return dict(sample.notes["roll_out"]["effects"])


def as_changes(sample: Sample, spelling: Spelling) -> Sample:
    """Turn a panel into a sample of outcome changes, with a row for each unit in each post-treatment comparison.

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
    features = features_of(sample, panel, table)
    trend = features[table["earlier"].to_numpy(), -1:]
    rows = replace(rows, steadied=np.column_stack([_as_if_mixed(change, rows, trend) for change in outcomes]))

    effects = roll_out_effects(sample, panel, features)
    facts = {"units": len(panel.start), "last_period": int(table["after"].max()), "effects": effects}
    meaning = (
        f"The outcome is the change in {roles.outcomes[0]} since the last period before the start, and so is y in a "
        "utility. Unless the periods after the start are given, they are mixed as in the treated rows. A unit has a "
        "row for each comparison that it is in."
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
    """Return the changes less their calendar period's shock, which is estimated from the controls' mean change.

    The shock is rounded if all the changes are whole numbers, so that they stay whole.
    """
    assert rows.after is not None
    known = np.nan_to_num(change)
    weight = rows.weight * (rows.arm == rows.arms.reference) * ~np.isnan(change)
    shock = unit_means(comparison, known, weight) - unit_means(rows.after.astype(int), known, weight)
    return change - (shock.round() if (known == known.round()).all() else shock)


def _as_if_mixed(change: np.ndarray, rows: Sample, trend: np.ndarray) -> np.ndarray:
    """Return the changes adjusted to the average time since the start, so that a unit's mean is free of its timing.

    The adjustment is each period's level in each arm, and its slope on the predicted `trend`, of shape (rows, 1 or 0).
    """
    assert rows.after is not None
    is_treated = rows.arm != rows.arms.reference
    design = np.column_stack([~is_treated, is_treated, trend])
    root = np.sqrt(rows.weight * ~np.isnan(change))

    def fitted(own: np.ndarray | slice) -> np.ndarray:
        return design[own] @ np.linalg.lstsq(design[own] * root[own, None], (np.nan_to_num(change) * root)[own])[0]

    steadied = change + fitted(slice(None))
    for own in pd.Series(rows.after).groupby(rows.after).indices.values():
        steadied[own] -= fitted(own)
    return steadied
