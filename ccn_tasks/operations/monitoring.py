"""Checking calibration and policy value against the real outcomes of scored cohorts, once those arrive."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks import storage
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import key
from ccn_tasks.data.files.reading import open_table
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.identifications.choosing import as_recorded
from ccn_tasks.designs.responses.choosing import response_for, response_of
from ccn_tasks.designs.responses.ordered import with_scores
from ccn_tasks.designs.treatments.choosing import treatment_of
from ccn_tasks.errors import InputError
from ccn_tasks.evaluation.assembling import check, in_halves, reported
from ccn_tasks.evaluation.crossfit import held_out
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.inference import calibration, policy
from ccn_tasks.evaluation.report.numbers import spell
from ccn_tasks.intervals import Averager
from ccn_tasks.operations.decisions import decisions, id_keys
from ccn_tasks.operations.inbox import ScoringSpec
from ccn_tasks.operations.store import Store
from ccn_tasks.storage import Location
from ccn_tasks.study import Study

MIN_ROWS = 20
COVERS = "Each interval covers the value of the decisions that this bundle recommended for these people."


def review(study: Study, outcomes: Location | None = None) -> list[dict[str, Any]]:
    """Compare scored cohorts with their real outcomes. Return a review for each bundle and utility with enough rows.

    The reviews are also written to the store. If there are outcomes but too few for any review, the list has one entry,
    whose `bundle` is None and whose `refused` says why.
    """
    if not (outcomes := outcomes or study.operations.outcomes) or not study.id:
        raise InputError("A review needs an id in the study, and a table of outcomes (operations.outcomes).")
    store = Store(study.operations.store)
    known = _read_outcomes(study, store, outcomes)
    groups: dict[tuple[str, str], list[tuple[dict[str, Any], pd.DataFrame]]] = {}
    for record, rows in _scored_rows(study, store, known):
        groups.setdefault((record["bundle"], record["utility_hash"]), []).append((record, rows))
    joined = [(parts[0][0], pd.concat([rows for _, rows in parts], ignore_index=True)) for parts in groups.values()]
    reviews = [_review(study, store, record, rows) for record, rows in joined if len(rows) >= MIN_ROWS]
    matched = sum(len(rows) for _, rows in joined)
    if len(known) and not reviews:
        refusal = f"A review needs {MIN_ROWS} outcomes of people who were scored by one bundle under one utility."
        reviews = [{"bundle": None, "rows": matched, "refused": refusal}]
    reviews = [entry | {"outcomes": len(known), "unmatched": len(known) - matched} for entry in reviews]
    storage.write_json(store.path("review.json"), reviews, source=outcomes)
    return reviews


def _read_outcomes(study: Study, store: Store, location: Location) -> pd.DataFrame:
    """Return the observed outcomes, indexed by id hash. In a roll-out, each is read from a column `change_OUTCOME`."""
    first, *further = (f"change_{name}" if study.time else name for name in study.roles.outcomes)
    with open_table(location, study.reading, [str(study.id), first, *further]) as source:
        source.take_as_id(study.id)
        table = pd.concat(source.batches())
        header = source.header
    if any(store.records("history")) and not study.time:
        table = with_scores(table, store.load(store.current()).study.get("scores", {}))
    # Those who were scored are followed from then on, so they have no late entry.
    event = study.event and header.find(study.event, "the event")
    roles = replace(study.roles, outcome=header.find(first, "the outcome"), event=event, entry=None, received=None)
    seen = response_for(roles).read(table, roles, source.spelling)
    has_outcome = ~np.isnan(seen.y)
    table = table[has_outcome]
    ids = table[header.find(str(study.id), "the id")]
    keys = splits.label_keys(ids)
    if (repeated := pd.Index(keys).duplicated()).any():
        values.refuse(ids, repeated, "name each person once")
    given = header.get(study.treatment)
    columns = {name: each[has_outcome] for name, each in seen._asdict().items() if each is not None}
    columns["given"] = table[given].array if given else None
    for name, column in zip(study.roles.outcomes[1:], further, strict=True):
        columns[f"y:{key(name)}"] = values.numbers(table[header.find(column, "an outcome")], source.spelling)
    return pd.DataFrame(columns, keys)


def _scored_rows(study: Study, store: Store, known: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Yield each scored cohort's record and its rows that have an outcome. Only a person's latest decision counts."""
    for record in sorted(store.records("scored"), key=lambda record: record["time"], reverse=True):
        if not any(record["decisions"].values()):  # an empty cohort
            continue
        spec = ScoringSpec.of(store, record)
        bundle = spec.bundle
        if (bundle.support.horizon is None) == bool(study.event):  # it is of another kind of outcome
            continue
        with open_table(store.path("cohorts", record["cohort"]), spec.reading, bundle.encoder.names) as source:
            source.take_as_id(study.id)
            cohort = source.read()
            header = source.header
        if not (id_column := header.get(str(study.id)) or header.get(bundle.id or "")):
            continue
        keys = id_keys(cohort[id_column])
        goal = _goal(spec, record)
        valued = known.reindex(columns=_columns_of(bundle)).iloc[:, goal.outcomes].notna().all(axis=1)
        matched = pd.Index(keys).isin(known.index[valued]) & ~pd.Index(keys).duplicated()
        if not matched.any():
            continue
        cluster = study.cluster and header.get(study.cluster)
        rows: dict[str, Any] = {"key": keys, "unit": splits.label_keys(cohort[cluster], keys.copy) if cluster else keys}
        rows |= {f"x:{name}": cells for name, cells in bundle.encoder.typed(cohort, source.spelling).items()}
        personal = Columns(cohort, source.spelling).typed(goal.inputs)
        rows |= {f"u:{name}": column.array for name, column in personal.items()}
        rows["explore"] = np.full(len(cohort), spec.request.explore or 0.0)
        decided = decisions(store, record, spec, keys, study.operations.scores)
        yield record, pd.DataFrame(rows)[matched].join(decided, on="key", how="inner").join(known, on="key")
        known = known.drop(keys[matched])


def _columns_of(bundle: Bundle) -> list[str]:
    """Return the column names that `_read_outcomes` gives to a bundle's outcomes."""
    return ["y", *(f"y:{key(name)}" for name in bundle.outcomes[1:])]


def _goal(spec: ScoringSpec, record: dict[str, Any]) -> Goal:
    """Return the goal that a cohort was scored under, with costs only if a budget or a cutoff made them count."""
    stored = spec.bundle.policy
    followed = stored if stored.budget is not None or stored.cutoff else replace(stored, cost=None, cutoff=None)
    known = Vocabulary.of_model(spec.bundle) if "language" in record else Vocabulary(spec.bundle.arms)
    return followed.goal(known)


def _review(study: Study, store: Store, record: dict[str, Any], rows: pd.DataFrame) -> dict[str, Any]:
    spec = ScoringSpec.of(store, record)
    goal = _goal(spec, record)
    bundle = spec.bundle.under(goal.arms).after(spec.request.after)
    arms = bundle.arms
    arm = rows["decision"].to_numpy()
    recommended = rows["recommended"].to_numpy()
    y = rows["y"].to_numpy()
    propensity = rows["probability"].to_numpy()
    sample = Sample(
        covariates=_prefixed(rows, "x:"),
        arm=arm,
        y=y,
        weight=np.ones(len(y)),
        key=rows["unit"].to_numpy(),
        propensity=np.where(arm[:, None] == np.arange(len(arms)), propensity[:, None], np.nan),
        personal=_prefixed(rows, "u:"),
        arms=arms,
        roles=replace(
            study.roles,
            time=None,
            outcome=bundle.study["roles"]["outcome"],
            received=bundle.study["roles"].get("received"),
        ),
        notes={name: bundle.study[name] for name in ("meaning", "scores") if name in bundle.study},
        dose=np.array(arms.values, float)[arm] if arms.doses else None,
        further=rows.reindex(columns=further).to_numpy() if (further := _columns_of(bundle)[1:]) else None,
        **{name: rows[name].to_numpy() for name in ("event", "cause", "ended") if name in rows},
    )
    sample = response_of(sample).within_reach(sample, bundle)

    # Calibration is about the arm that was really given. Values are about the arm that was decided.
    treatment = treatment_of(arms)
    read = treatment.read(rows["given"].rename(study.treatment), arms, values.Spelling.of(rows[["given"]]))
    as_given = replace(sample, **treatment.filled(read, arms, arm)._asdict())
    held = None
    refusal = None
    try:
        held = held_out.values(bundle, sample, goal)
    except InputError as error:
        if sample.horizon == bundle.support.horizon:
            raise
        refusal = f"These people have not been followed long enough to value the policy. {error.public}"
    as_given_scores = held_out.forecasts(bundle, as_given)
    entry = {
        "bundle": record["bundle"],
        "utility": goal.describe()["utility"],
        "rows": len(y),
        "not_as_decided": int((as_given.arm != arm).sum()),
        "calibration": calibration.by_arm(as_given, as_given_scores.pit, {"crps": as_given_scores.crps}),
        "horizon": sample.horizon,
    } | dict.fromkeys(("predicted_value", "realised_value", "comparison"))
    if held is None:
        return entry | {"refused": refusal}
    average = Averager.of(sample.weight, sample.key)
    realised = held.realised
    entry["predicted_value"] = average.mean(policy.along(held.utilities, arm))
    entry["realised_value"] = average.interval(realised)
    if (arm != recommended).sum() < MIN_ROWS / 2:
        refusal = "The policy cannot be compared with others: there is no overlap. Raise operations.explore."
        return entry | {"refused": refusal}
    # Only cohorts with randomised decisions can show what the other arms would have given.
    explore = rows["explore"].to_numpy()
    used = explore > 0
    cap = _allowance(goal, record, policy.along(held.costs, recommended)[used])
    goal = replace(goal, budget=cap, cutoff=None)
    chances = explore / len(arms) + (1 - explore) * (recommended == np.arange(len(arms))[:, None])
    explored = as_recorded(sample[used])
    pooled = Pooled(explored, goal, in_halves(bundle, explored, goal, chances[:, used]), decided=recommended[used])
    return entry | {"comparison": pooled.policy_values, "report": _write_report(study, store, record, pooled)}


def _write_report(study: Study, store: Store, record: dict[str, Any], pooled: Pooled) -> str | None:
    """Write an evaluation report of the logged decisions. Return its path, or None if they cannot be evaluated."""
    try:
        check(pooled.seen, pooled.goal)
    except InputError:
        return None
    folder = store.path("reviews", f"{record['bundle']}-{record['utility_hash'][:8]}")
    evaluation = reported(pooled, interval_covers=COVERS).with_study({"title": study.title})
    evaluation.save(folder, source=store.path("scored"))
    return str(storage.join(folder, "report.html"))


def _allowance(goal: Goal, record: dict[str, Any], spent: np.ndarray) -> float | None:
    """Return the budget for rival policies on these rows: the greater of `spent` and their share of a file's budget."""
    if goal.costs is None:
        return None
    return max(float(spent.sum()), (goal.budget or 0.0) * len(spent) / sum(record["decisions"].values()))


def _prefixed(rows: pd.DataFrame, prefix: str) -> pd.DataFrame:
    table = rows.filter(regex=f"^{prefix}").rename(columns=lambda name: name.removeprefix(prefix))
    return table.astype(dict.fromkeys(table.select_dtypes(["object", "str"]), "category"))


def summary(reviews: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each review as one row of a table, formatted for display."""
    return [_summary(entry) | _unmatched(entry) for entry in reviews]


def _summary(entry: dict[str, Any]) -> dict[str, Any]:
    if entry["bundle"] is None:
        return {"rows": entry["rows"], "refused": entry["refused"]}
    return {
        "bundle": entry["bundle"],
        "rows": entry["rows"],
        **({} if entry.get("horizon") is None else {"horizon": entry["horizon"]}),
        "calibrated": entry["calibration"]["calibrated"],
        "coverage_90": round(entry["calibration"]["coverage_90"]["estimate"], 3),
        "predicted_value": policy.show(entry["predicted_value"]),
        "realised_value": spell(entry["realised_value"]) if entry["realised_value"] else "unknown",
        "advantage": spell(entry["comparison"]["advantage"]) if entry["comparison"] else entry["refused"],
    }


def _unmatched(entry: dict[str, Any]) -> dict[str, str]:
    counts = f"{entry['unmatched']:,} of {entry['outcomes']:,} outcomes match no decision."
    return {"note": f"{counts} Ids must be spelt alike, with any leading zeros."} if entry["unmatched"] else {}
