"""From a table and the roles of its columns to a sample: typing the columns, and every check on them."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.columns import is_named_as_id
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.options import Reading
from ccn_tasks.data.files.reading import open_table
from ccn_tasks.data.study import clusters, copies, counts, follow_up, late_entry, splits
from ccn_tasks.data.study.arms import MIN_ROWS, Arms, check_sizes, find_arms
from ccn_tasks.data.study.checks import event_flags, leaks, spells, take_up
from ccn_tasks.data.study.covariates import choose_covariates, personal_columns
from ccn_tasks.data.study.doses import far_warnings, find_doses, read_doses
from ccn_tasks.data.study.encodings.categories import without_personal_levels
from ccn_tasks.data.study.propensities import known_propensities
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample, alone, as_hashed, standing_for_all
from ccn_tasks.errors import InputError, quote
from ccn_tasks.storage import Location, digest


def read_sample(location: Location, roles: Roles, reading: Reading, personal: Collection[str] = ()) -> Sample:
    """As `make_sample`, from a file. The notes gain the file's hash, and any labels that it gives its columns."""
    with open_table(location, reading, [*roles.named, *roles.covariates]) as table:
        table.take_as_id(roles.id)
        sample = make_sample(table.read(), roles, table.spelling, personal)
        notes: dict[str, Any] = {"hash": digest(table.path)}
        used = [*sample.roles.named, *sample.covariates]
        if labels := {name: table.labels[name] for name in used if table.labels.get(name)}:
            notes["labels"] = labels
        return replace(sample, notes=sample.notes | notes)


def make_sample(
    table: pd.DataFrame,
    roles: Roles,
    spelling: Spelling | None = None,
    personal: Collection[str] = (),
    *,
    every_number: bool = False,
) -> Sample:
    """Check a table against its roles, and type its columns.

    `personal` names the columns that expressions use. A utility that is a function may ask for `every_number`.
    """
    spelling = spelling or Spelling.of(table)
    roles = roles.resolved(Header(table.columns).find)
    if roles.count:
        table, roles = counts.one_row_each(table, roles, spelling)
    outcomes, event = _outcomes(table, roles, spelling)
    entry = None
    if roles.entry:
        outcomes[0], entry = late_entry.read_entries(table[roles.entry], outcomes[0], spelling)
    has_outcome = ~np.isnan(outcomes).all(0)
    arms, arm, dose = _treatment(table[roles.treatment], roles, spelling, has_outcome)
    weight = _weights(table, roles, spelling, (arm >= 0) & has_outcome)
    left_out = _count_left_out(arms, arm, has_outcome, weight)
    table_rows = len(table)

    assigned = (arm >= 0) & (weight > 0)
    table = _select(table, assigned)
    arm = arm[assigned]
    dose = None if dose is None else dose[assigned]
    y = outcomes[0, assigned]
    weight = weight[assigned]
    has_outcome = has_outcome[assigned]
    kept = _select(table, has_outcome)
    check_sizes(arms, arm[has_outcome], kept.index, roles.treatment)

    if event is not None:
        timed = ~np.isnan(y)
        with_times = _select(table, timed)
        spells.check(with_times, roles, spelling, arm[timed], y[timed], event[assigned][timed])
        if entry is None:
            spells.check_entry(with_times, roles, spelling, y[timed])
    propensity, propensity_columns = known_propensities(kept, roles.propensity, arms, arm[has_outcome], spelling)
    covariates, unused, warnings = choose_covariates(table, roles, spelling, propensity_columns)
    if entry is not None:
        warnings += late_entry.blank_warnings(table[roles.entry], entry[assigned])
    if dose is not None:
        warnings += far_warnings(kept[roles.treatment], dose[has_outcome])
    roles, covariates, keys, found = _with_clusters(table, roles, covariates, arm, as_hashed(arm, dose), y)
    warnings += found
    _pool_personal_levels(table, roles, covariates, arm)
    sample = Sample(
        covariates=covariates,
        arm=arm,
        y=y,
        weight=weight,
        key=keys,
        propensity=None,
        personal=table[[]],
        arms=arms,
        roles=roles,
        notes={"left_out": left_out, "unused": unused},
        event=None if event is None else event[assigned],
        further=outcomes[1:, assigned].T if len(outcomes) > 1 else None,
        dose=dose,
        entry=entry[assigned] if entry is not None and entry[assigned][has_outcome].any() else None,
    )
    sample = _with_copies_together(standing_for_all(sample, has_outcome, table_rows))
    sample = replace(
        sample,
        weight=sample.weight / sample.weight.mean(),
        propensity=propensity,
        personal=personal_columns(kept, personal, roles, spelling, every_number=every_number),
    )
    if roles.received:
        take_up.check(sample)
    sample.check_sizes(MIN_ROWS)

    if sample.event is not None:
        sample = _with_horizon(sample, sample.event)
        warnings += follow_up.check_coding(sample.y, sample.event, roles.event)
    for at in sample.outcomes:
        warnings += _check_outcome(sample, at, kept)
    _check_assignment(copies.without_copies(sample))
    gaps = {name: int(np.isnan(sample.outcomes[at]).sum()) for at, name in enumerate(roles.outcomes)}
    notes = {"missing": {name: count for name, count in gaps.items() if count}, "doubts": warnings}
    return replace(sample, notes=sample.notes | {name: note for name, note in notes.items() if note})


def _select(table: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Copies nothing if every row is selected."""
    return table if rows.all() else table[rows]


def _treatment(
    column: pd.Series, roles: Roles, spelling: Spelling, has_outcome: np.ndarray
) -> tuple[Arms, np.ndarray, np.ndarray | None]:
    """The arms, each row's arm or -1, and its dose if the treatment is an amount."""
    if not roles.dose:
        arms = find_arms(column, roles.reference)
        return arms, arms.codes(column), None
    dose = read_doses(column, spelling)
    doses = find_doses(dose[has_outcome], roles.treatment, roles.reference)
    arms = Arms.of_doses(doses, doses.groups)
    return arms, arms.nearest(dose), dose


def _outcomes(table: pd.DataFrame, roles: Roles, spelling: Spelling) -> tuple[np.ndarray, np.ndarray | None]:
    """The outcomes as (outcomes, rows), NaN where missing. If the first is a time, also whether each event was seen."""
    names = roles.outcomes
    outcomes = np.stack([values.numbers(table[name], spelling) for name in names])
    event = None
    if roles.event:
        if len(names) > 1 and names[0] not in roles.allow:
            event_flags.check_time_is_first(outcomes[0], names)
        outcomes[0], event = follow_up.read_times(table[names[0]], table[roles.event], spelling)
    elif roles.horizon is not None:
        raise InputError("A horizon is for a time to an event, but no event column is named.")
    for name, y in zip(names, outcomes, strict=True):
        values.check_size(table[name], y)
    if roles.received and (bad := ~np.isin(outcomes[-1], (0, 1)) & ~np.isnan(outcomes[-1])).any():
        values.refuse(table[roles.received], bad, "be 1 where the treatment was taken and 0 where it was not")
    return outcomes, event


def _weights(table: pd.DataFrame, roles: Roles, spelling: Spelling, used: np.ndarray) -> np.ndarray:
    if roles.weight is None:
        return np.ones(len(table))
    weight = values.numbers(table[roles.weight], spelling)
    if (bad := used & ~(weight >= 0)).any():
        values.refuse(table[roles.weight], bad, "hold a weight of zero or more")
    if not roles.count and used.any():
        counts.check_weights(_select(table, used), roles, weight[used])
    return weight


def _count_left_out(arms: Arms, arm: np.ndarray, has_outcome: np.ndarray, weight: np.ndarray) -> dict[str, Any]:
    return {
        "no_treatment": int((arm < 0).sum()),
        "no_outcome": {name: int(((arm == at) & ~has_outcome).sum()) for at, name in enumerate(arms.names)},
        "zero_weight": int(((arm >= 0) & has_outcome & (weight == 0)).sum()),
    }


def _with_clusters(
    table: pd.DataFrame, roles: Roles, covariates: pd.DataFrame, arm: np.ndarray, hashed: np.ndarray, y: np.ndarray
) -> tuple[Roles, pd.DataFrame, np.ndarray, list[str]]:
    """The roles, the covariates and each row's key, once any unnamed cluster is found. Also a warning of that."""
    suspects = _may_name_clusters(table, roles, covariates)
    if cluster := clusters.find_cluster(suspects, arm):
        roles = replace(roles, cluster=cluster)
        if _only_names_units(covariates, roles, arm):
            covariates = covariates.drop(columns=cluster)
        warning = (
            f"Column {quote(cluster)} is taken as the cluster, since rows that share a value of it belong together. If "
            "they do not, allow it"
        )
        return roles, covariates, _keys(table, roles, covariates, hashed), [warning]
    if not roles.propensity and (pair := clusters.find_pair(suspects, arm, y)):
        warning = (
            f"Rows that share both {quote(pair[0])} and {quote(pair[1])} nearly always share an arm, so they are taken "
            "as a cluster. If they are not one, allow either column"
        )
        keys = splits.content_hashes(covariates[pair], np.zeros_like(arm))
        return replace(roles, cluster=" and ".join(pair)), covariates, keys, [warning]
    return roles, covariates, _keys(table, roles, covariates, hashed), []


def _may_name_clusters(table: pd.DataFrame, roles: Roles, covariates: pd.DataFrame) -> pd.DataFrame:
    """The covariates among which to look for a cluster. There are none if the roles say which rows belong together."""
    if roles.cluster or roles.count or (roles.id and table[roles.id].duplicated().any()):
        return covariates[[]]
    return covariates.drop(columns=list(roles.allow), errors="ignore")


def _only_names_units(covariates: pd.DataFrame, roles: Roles, arm: np.ndarray) -> bool:
    """Whether a cluster that was found among the covariates should leave them: it is an id, or it fixes the arm."""
    if roles.cluster in roles.covariates or covariates.shape[1] == 1:
        return False
    column = covariates[roles.cluster]
    return is_named_as_id(column) or not clusters.arm_varies_within(clusters.unit_codes(column), arm)


def _keys(table: pd.DataFrame, roles: Roles, covariates: pd.DataFrame, arm: np.ndarray) -> np.ndarray:
    """A hash of each row's cluster, or else its id, or else its covariates and arm."""
    by_content = partial(splits.content_keys, covariates, arm)
    unit = roles.cluster or roles.id
    return splits.label_keys(table[unit], by_content) if unit else by_content()


def _pool_personal_levels(table: pd.DataFrame, roles: Roles, covariates: pd.DataFrame, arm: np.ndarray) -> None:
    """Where people have several rows, pool the levels that could name one of them. This changes `covariates`."""
    if roles.id and table[roles.id].duplicated().any():
        ids = splits.label_keys(table[roles.id], partial(splits.content_keys, covariates, arm))
        for name in covariates.select_dtypes("category"):
            covariates[name] = without_personal_levels(covariates[name], ids)


def _with_copies_together(sample: Sample) -> Sample:
    """Copies of a row get one key, so that they share a side of every split. A cluster's key serves as it is."""
    if sample.roles.cluster or sample.roles.count:  # a count says that they are different people
        return sample
    outcome = sample.y if sample.further is None else pd.util.hash_pandas_object(pd.DataFrame(sample.outcomes), False)
    original = copies.originals(sample.covariates, sample.arm, np.asarray(outcome))
    if original is None:
        return sample
    key = pd.Series(sample.key).groupby(original).transform("min").to_numpy()
    return replace(sample, key=key, notes=sample.notes | {"copies": len(sample) - len(np.unique(original))})


def _with_horizon(sample: Sample, event: np.ndarray) -> Sample:
    timed = sample.has([0])
    event = event[timed]
    roles = sample.roles
    horizon = follow_up.choose_horizon(sample.y[timed], event, sample.arm[timed], roles.horizon, roles.outcomes[0])
    facts = {"horizon": horizon, "events": int(event.sum()), "censored": int((~event).sum())}
    if sample.entry is not None:
        late_entry.check_arms(sample.y, event, sample.entry, sample.arm, sample.arms)
        facts |= {"first_entry": float(sample.entry.min()), "late": int((sample.entry > 0).sum())}
    return replace(sample, horizon=horizon, notes=sample.notes | {"follow_up": facts})


def _check_outcome(sample: Sample, outcome: int, table: pd.DataFrame) -> list[str]:
    """Refuse covariates that give it away. Returns a warning if it may be a censored time whose flag was not named."""
    roles = sample.roles
    name = roles.outcomes[outcome]
    known = sample.has([outcome])
    own = alone(sample, outcome) if known.all() else alone(sample, outcome)[known]
    warnings = []
    if own.event is None:
        no_flags = set(roles.named) - set(roles.outcomes) | {name, *roles.allow}
        warnings = event_flags.check(
            _select(table.drop(columns=list(no_flags), errors="ignore"), known), own.y, name, roles.ignore
        )
    own = copies.without_copies(own)
    suspects = _suspects(own)
    leaks.check_outcome(suspects, own.y, name)
    leaks.check_identity(suspects, own.y, name)
    if roles.event and own.event is not None:
        leaks.check_event(suspects, own.event, roles.event)
    return warnings


def _suspects(sample: Sample) -> pd.DataFrame:
    return sample.covariates.drop(columns=list(sample.roles.allow), errors="ignore")


def _check_assignment(sample: Sample) -> None:
    roles = sample.roles
    suspects = _suspects(sample)
    # A logged policy may follow one covariate closely. Its recorded propensities show what overlap is left.
    if sample.propensity is None:
        leaks.check_treatment(suspects, sample.arm, sample.units, roles.treatment)
    leaks.check_follows(suspects, sample.arm, sample.units, sample.arms)
