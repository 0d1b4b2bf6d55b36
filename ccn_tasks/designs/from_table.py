"""Building a sample from a table and the roles of its columns, with the columns typed and checked."""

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
from ccn_tasks.data.study import clusters, copies, counts, leaks, splits
from ccn_tasks.data.study.arms import MIN_ROWS, Arms, check_sizes
from ccn_tasks.data.study.covariates import choose_covariates, personal_columns
from ccn_tasks.data.study.encodings.categories import without_personal_levels
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications import panel
from ccn_tasks.designs.identifications.choosing import identified
from ccn_tasks.designs.identifications.parallel_trends import as_changes
from ccn_tasks.designs.identifications.propensities import known_propensities
from ccn_tasks.designs.missing import alone, standing_for_all
from ccn_tasks.designs.responses import ordered
from ccn_tasks.designs.responses.choosing import response_for, response_of
from ccn_tasks.designs.responses.observed import Response
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.errors import quote
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.storage import Location, digest


def read_sample(location: Location, roles: Roles, reading: Reading, personal: Collection[str] = ()) -> Sample:
    """Read a file and return `make_sample` of it, with the file's hash and any column labels added to its notes."""
    with open_table(location, reading, [*roles.named, *roles.covariates]) as table:
        table.take_as_id(roles.id)
        sample = make_sample(table.read(), roles, table.spelling, personal)
        notes: dict[str, Any] = {"hash": digest(table.path)}
        used = [*sample.roles.named, *sample.covariates]
        if labels := {name: table.labels[name] for name in used if table.labels.get(name)}:
            notes["labels"] = labels
        return sample.noting(**notes)


def make_sample(
    table: pd.DataFrame,
    roles: Roles,
    spelling: Spelling | None = None,
    personal: Collection[str] = (),
    *,
    every_number: bool = False,
    model: Predictor | None = None,
) -> Sample:
    """Check a table against its roles, and return it as a `Sample` with typed columns.

    `personal` names the columns that expressions use. `every_number` keeps all numeric columns as well, for a utility
    that is a Python function. If the rows are new data for a trained `model`, they are read with that model's arms,
    covariates and scores for ordered labels.
    """
    spelling = spelling or Spelling.of(table)
    roles = roles.resolved(Header(table.columns).find)
    scores = model.study.get("scores", {}) if model else ordered.find_scores(table, roles.outcomes, spelling)
    table = ordered.with_scores(table, scores)
    if roles.count:
        table, roles = counts.one_row_each(table, roles, spelling)
    response = response_for(roles)
    assigned, warnings = _with_arms(table, roles, spelling, response, model)
    if scores:
        assigned = assigned.noting(scores=scores).explained(*ordered.meanings(scores))
    if roles.time:
        panel.check_roles(assigned)
    warnings += response.check_rows(assigned, assigned.personal, spelling)
    assigned = response.covered(assigned)

    has_outcome = _has_outcome(assigned)
    kept = assigned.where(has_outcome)
    propensity, taken = known_propensities(kept.personal, roles.propensity, kept.arms, kept.arm, spelling)
    assigned, found = _with_covariates(assigned, spelling, taken, model)
    warnings += found
    if roles.time:
        assigned = as_changes(assigned, spelling)
        has_outcome = _has_outcome(assigned)
    else:
        panel.refuse_undeclared(assigned, spelling)

    sample = _with_copies_together(standing_for_all(assigned, has_outcome, len(table)))
    sample = replace(sample, weight=sample.weight / sample.weight.mean(), propensity=propensity)
    treatment_for(roles).check(sample)
    sample.check_sizes(MIN_ROWS)
    sample = response.settled(sample)
    for at in sample.outcomes:
        warnings += _check_outcome(sample, at)
    if not roles.time:  # a roll-out's units were checked, and its rows repeat them
        _check_assignment(copies.without_copies(sample))

    covered = identified(sample, assigned)
    if len(covered) < len(sample):
        covered.check_sizes(MIN_ROWS)
        covered = response.settled(covered)
    gaps = {name: int(np.isnan(covered.outcomes[at]).sum()) for at, name in enumerate(roles.outcomes)}
    notes = {"missing": {name: count for name, count in gaps.items() if count}, "doubts": warnings}
    columns = personal_columns(covered.personal, personal, roles, spelling, every_number=every_number)
    return replace(covered, personal=columns).noting(**{name: note for name, note in notes.items() if note})


def _with_arms(
    table: pd.DataFrame, roles: Roles, spelling: Spelling, response: Response, model: Predictor | None
) -> tuple[Sample, list[str]]:
    """Return a sample of the rows that have an arm and a positive weight, with no covariates yet, and any warnings.

    Until `make_sample` returns, `personal` holds all of the table's columns, so that the checks can read them.
    """
    seen = response.read(table, roles, spelling)
    outcomes = np.stack([seen.y, *(values.numbers(table[name], spelling) for name in roles.outcomes[1:])])
    for name, y in zip(roles.outcomes, outcomes, strict=True):
        values.check_size(table[name], y)
    has_outcome = ~np.isnan(outcomes).all(0)
    treatment = treatment_for(roles)
    column = table[roles.treatment]
    arms = model.arms if model and not roles.dose else treatment.find_arms(column, roles, spelling, has_outcome)
    given, warnings = treatment.screened(column, treatment.read(column, arms, spelling))
    weight = _weights(table, roles, spelling, (given.arm >= 0) & has_outcome)
    whole = Sample(
        covariates=table[[]],
        weight=weight,
        key=np.zeros(len(table), np.uint64),
        propensity=None,
        personal=table,
        arms=arms,
        roles=roles,
        notes={"left_out": _count_left_out(arms, given.arm, has_outcome, weight)},
        **given._asdict(),
        **seen._asdict(),
    )
    assigned = (given.arm >= 0) & (weight > 0)
    used = assigned & has_outcome
    check_sizes(arms, given.arm[used], table.index[used], roles.treatment)
    return whole.with_outcomes(outcomes).where(assigned), warnings


def _has_outcome(sample: Sample) -> np.ndarray:
    return np.any([sample.has([at]) for at in sample.outcomes], 0)


def _with_covariates(
    sample: Sample, spelling: Spelling, taken: Collection[str], model: Predictor | None
) -> tuple[Sample, list[str]]:
    """Return the sample with its covariates, its row keys and any detected cluster column, and a list of warnings."""
    table = sample.personal
    covariates, unused, warnings = choose_covariates(table, sample.roles, spelling, taken)
    if model:
        covariates = pd.DataFrame(model.encoder.typed(table, spelling), range(len(table))).set_axis(table.index)
        covariates = covariates.astype({column.name: "category" for column in model.encoder.categories})
    if units := {name: unit for name, unit in spelling.units.items() if unit and name in covariates}:
        sample = sample.noting(units_of_measure=units)
    roles, covariates, keys, found = _with_clusters(
        table, sample.roles, covariates, sample.arm, sample.treatment_codes, sample.y
    )
    _pool_personal_levels(table, roles, covariates, sample.arm)
    return replace(sample, covariates=covariates, key=keys, roles=roles).noting(unused=unused), warnings + found


def _weights(table: pd.DataFrame, roles: Roles, spelling: Spelling, used: np.ndarray) -> np.ndarray:
    if roles.weight is None:
        return np.ones(len(table))
    weight = values.numbers(table[roles.weight], spelling)
    if (bad := used & ~(weight >= 0)).any():
        values.refuse(table[roles.weight], bad, "hold a weight of zero or more")
    if not roles.count and used.any():
        counts.check_weights(table[used], roles, weight[used], spelling)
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
    """Look for an undeclared cluster. Return the updated roles and covariates, each row's key, and any warning."""
    suspects = _may_name_clusters(table, roles, covariates)
    if cluster := clusters.find_cluster(suspects, arm):
        roles = replace(roles, cluster=cluster)
        if _only_names_units(covariates, roles, arm):
            covariates = covariates.drop(columns=cluster)
        warning = (
            f"Column {quote(cluster)} is taken as the cluster, since rows that share a value of it belong together. If "
            "they do not, name the column with --allow (in a study file or in Python: allow)"
        )
        return roles, covariates, _keys(table, roles, covariates, hashed), [warning]
    if not roles.propensity and (pair := clusters.find_pair(suspects, arm, y)):
        warning = (
            f"Rows that share both {quote(pair[0])} and {quote(pair[1])} nearly always share an arm, so they are taken "
            "as a cluster. If they are not one, name either column with --allow (in a study file or in Python: allow)"
        )
        keys = splits.content_hashes(covariates[pair], np.zeros_like(arm))
        return replace(roles, cluster=" and ".join(pair)), covariates, keys, [warning]
    return roles, covariates, _keys(table, roles, covariates, hashed), []


def _may_name_clusters(table: pd.DataFrame, roles: Roles, covariates: pd.DataFrame) -> pd.DataFrame:
    """Return the covariates to search for an undeclared cluster: none if the roles already group the rows."""
    if roles.cluster or roles.count or (roles.id and table[roles.id].duplicated().any()):
        return covariates[[]]
    return covariates.drop(columns=list(roles.allow), errors="ignore")


def _only_names_units(covariates: pd.DataFrame, roles: Roles, arm: np.ndarray) -> bool:
    """Return whether to drop a detected cluster from the covariates: it is an id, or it determines the arm."""
    if roles.cluster in roles.covariates or covariates.shape[1] == 1:
        return False
    column = covariates[roles.cluster]
    return is_named_as_id(column) or not clusters.arm_varies_within(clusters.unit_codes(column), arm)


def _keys(table: pd.DataFrame, roles: Roles, covariates: pd.DataFrame, arm: np.ndarray) -> np.ndarray:
    """Return each row's key: a hash of its cluster, or else of its id, or else of its covariates and arm."""
    by_content = partial(splits.content_keys, covariates, arm)
    return splits.label_keys(table[roles.unit], by_content) if roles.unit else by_content()


def _pool_personal_levels(table: pd.DataFrame, roles: Roles, covariates: pd.DataFrame, arm: np.ndarray) -> None:
    """If ids repeat, pool the category levels that could identify one person. This changes `covariates` in place."""
    if roles.id and table[roles.id].duplicated().any():
        ids = splits.label_keys(table[roles.id], partial(splits.content_keys, covariates, arm))
        for name in covariates.select_dtypes("category"):
            covariates[name] = without_personal_levels(covariates[name], ids)


def _with_copies_together(sample: Sample) -> Sample:
    """Return the sample with one key for all duplicates of a row, so that no split separates them.

    A sample with a cluster or a count column is returned unchanged.
    """
    if sample.roles.cluster or sample.roles.count:  # a count says that they are different people
        return sample
    outcome = sample.y if sample.further is None else pd.util.hash_pandas_object(pd.DataFrame(sample.outcomes), False)
    original = copies.originals(sample.covariates, sample.arm, np.asarray(outcome))
    if original is None:
        return sample
    key = pd.Series(sample.key).groupby(original).transform("min").to_numpy()
    return replace(sample, key=key, notes=sample.notes | {"copies": len(sample) - len(np.unique(original))})


def _check_outcome(sample: Sample, outcome: int) -> list[str]:
    """Raise InputError if a covariate leaks this outcome, or a column shows that it was misread. Return warnings."""
    roles = sample.roles
    name = roles.outcomes[outcome]
    own = alone(sample, outcome).where(sample.has([outcome]))
    no_flags = set(roles.named) - set(roles.outcomes) | {name, *roles.allow}
    others = own.personal.drop(columns=list(no_flags), errors="ignore")
    warnings = response_of(own).check_columns(own, _suspects(own), others)
    own = copies.without_copies(own)
    leaks.check_outcome(_suspects(own), own.y, name)
    leaks.check_identity(_suspects(own), own.y, name)
    return warnings


def _suspects(sample: Sample) -> pd.DataFrame:
    return sample.covariates.drop(columns=list(sample.roles.allow), errors="ignore")


def _check_assignment(sample: Sample) -> None:
    roles = sample.roles
    suspects = _suspects(sample)
    # A logged policy may follow one covariate closely. Its recorded propensities show what overlap is left.
    if sample.propensity is None:
        leaks.check_treatment(suspects, sample.arm, sample.units, roles.treatment)
    if not roles.dose or sample.arms.values[sample.arms.reference or 0] == 0:  # no other dose is the lack of one
        leaks.check_follows(suspects, sample.arm, sample.units, sample.arms)
