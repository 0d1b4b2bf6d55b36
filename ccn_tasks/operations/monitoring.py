"""How calibration and policy value held up, once outcomes arrive for scored cohorts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks import storage
from ccn_tasks.data import splits, values
from ccn_tasks.data.reading import Reading, open_table
from ccn_tasks.data.sample import Sample
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.errors import InputError, quote
from ccn_tasks.evaluation import calibration, policy
from ccn_tasks.evaluation.estimates import Averager
from ccn_tasks.evaluation.held_out import hold_out, window
from ccn_tasks.evaluation.verdict import spell
from ccn_tasks.operations.store import Store
from ccn_tasks.study import Study

LEAST_ROWS = 20


def review(study: Study, outcomes: str | None = None) -> list[dict[str, Any]]:
    """One review for each bundle and utility that has enough outcomes. They are also written to the store."""
    if not (outcomes := outcomes or study.operations.outcomes) or not study.id:
        raise InputError("A review needs an id in the study, and a table of outcomes (operations.outcomes).")
    store, known = Store(study.operations.store), _read_outcomes(study, outcomes)
    groups: dict[tuple[str, str], list[tuple[dict[str, Any], pd.DataFrame]]] = {}
    for record, rows in _scored_rows(study, store, known):
        groups.setdefault((record["bundle"], record["utility_hash"]), []).append((record, rows))
    joined = [(parts[0][0], pd.concat([rows for _, rows in parts], ignore_index=True)) for parts in groups.values()]
    reviews = [_review(study, store, record, rows) for record, rows in joined if len(rows) >= LEAST_ROWS]
    storage.write_json(store.path("review.json"), reviews)
    return reviews


def _read_outcomes(study: Study, location: str) -> pd.DataFrame:
    """Indexed by the hash of the id."""
    with open_table(location, study.reading, [str(study.id), study.outcome]) as source:
        table, header = source.read(), source.header
    y = values.numbers(table[header.find(study.outcome, "the outcome")], source.spelling)
    table, y = table[~np.isnan(y)], y[~np.isnan(y)]
    keys = splits.label_keys(ids := table[header.find(str(study.id), "the id")])
    if (repeated := pd.Index(keys).duplicated()).any():
        values.refuse(ids, repeated, "name each person once")
    given = header.get(study.treatment)
    return pd.DataFrame({"y": y, "given": table[given].array if given else None}, keys)


def _scored_rows(study: Study, store: Store, known: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each cohort's rows that have an outcome. Somebody who was scored twice counts under the later decision."""
    load = cache(store.load)  # many cohorts share a bundle
    for record in sorted(store.records("scored"), key=lambda record: record["time"], reverse=True):
        bundle = load(record["bundle"])
        with open_table(
            store.path("cohorts", record["cohort"]), Reading(**record["reading"]), bundle.encoder.names
        ) as source:
            cohort, header = source.read(), source.header
        if not (id_column := header.get(str(study.id))):
            continue
        keys = splits.label_keys(cohort[id_column], partial(np.zeros, len(cohort), np.uint64))
        if not (found := pd.Index(keys).isin(known.index) & ~pd.Index(keys).duplicated()).any():
            continue
        with open_table(storage.join(study.operations.scores, record["output"]), Reading()) as output:
            if len(scores := output.read()) != len(cohort):
                raise InputError(
                    f"The scores {quote(record['output'])} no longer have a row for each row of their cohort."
                )
        arms = bundle.arms
        rows = {name: arms.codes(_unescaped(scores[name], arms.names)) for name in ("decision", "recommended")}
        rows |= {"probability": values.numbers(scores["probability"], output.spelling), "key": keys}
        cluster = study.cluster and header.get(study.cluster)
        rows["unit"] = splits.label_keys(cohort[cluster], keys.copy) if cluster else keys
        rows |= {f"x:{name}": cells for name, cells in bundle.encoder.typed(cohort, source.spelling).items()}
        columns = Columns(cohort, source.spelling)
        rows |= {f"u:{name}": columns[name] for name in Goal.of(arms, record["request"]["utility"]).columns}
        yield record, pd.DataFrame(rows)[found].join(known, on="key")
        known = known.drop(keys[found])


def _unescaped(column: pd.Series, names: list[str]) -> pd.Series:
    return column.astype("str").replace({f"'{name}": name for name in names})


def _review(study: Study, store: Store, record: dict[str, Any], rows: pd.DataFrame) -> dict[str, Any]:
    bundle = store.load(record["bundle"])
    arms, goal = bundle.arms, Goal.of(bundle.arms, record["request"]["utility"])
    arm, chosen, y, chance = (rows[name].to_numpy() for name in ("decision", "recommended", "y", "probability"))
    x, own = (rows.filter(regex=f"^{prefix}").rename(columns=lambda name: name[2:]) for prefix in ("x:", "u:"))
    known = np.where(arm[:, None] == np.arange(len(arms)), chance[:, None], np.nan)
    sample = Sample(x, arm, y, np.ones(len(y)), rows["unit"].to_numpy(), known, own, arms, study.roles)

    # Calibration is about the arm that was really given. Values are about the arm that was decided.
    given = np.where((codes := arms.codes(rows["given"].rename(study.treatment))) < 0, arm, codes)
    held = hold_out(bundle, replace(sample, arm=given), goal, window(y))
    average, realised = Averager.of(sample.weight, sample.key), goal.realised(arm, y, Columns(own))
    found = {
        "bundle": record["bundle"],
        "utility": goal.describe()["utility"],
        "rows": len(y),
        "not_as_decided": int((given != arm).sum()),
        "calibration": calibration.by_arm(replace(sample, arm=given), held.pit, {"crps": held.crps}),
        "predicted_value": average.mean(policy.along(held.utilities, arm)),
        "realised_value": average.interval(realised),
        "comparison": None,
    }
    # Only cohorts with randomised decisions can show what the other arms would have given.
    open_ = chance < 1
    if (arm != chosen).sum() >= LEAST_ROWS / 2:
        inverse = (arm == np.arange(len(arms))[:, None]) / chance
        scores = policy.robust_scores(held.utilities, realised, inverse)[:, open_]
        return found | {"comparison": policy.values(scores, chosen[open_], realised[open_], arms.names, average[open_])}
    return found | {
        "refused": "The policy cannot be compared with others: there is no overlap. Raise operations.explore."
    }


def summary(reviews: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "bundle": found["bundle"],
            "rows": found["rows"],
            "calibrated": found["calibration"]["calibrated"],
            "coverage_90": round(found["calibration"]["coverage_90"]["estimate"], 3),
            "predicted_value": policy.show(found["predicted_value"]),
            "realised_value": spell(found["realised_value"]),
            "advantage": spell(found["comparison"]["advantage"]) if found["comparison"] else found["refused"],
        }
        for found in reviews
    ]
