"""Recovering the decision that was made for each person in a scored cohort."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks import scratch, storage
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.cells import values
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.errors import InputError, quote
from ccn_tasks.operations.first_draws import FirstDraws
from ccn_tasks.operations.inbox import ScoringSpec
from ccn_tasks.operations.store import Store
from ccn_tasks.storage import Location

NOBODY = 0  # the key of a row with no id


def id_keys(ids: pd.Series) -> np.ndarray:
    """Return a hash of each id, by which outcomes are joined to decisions. An empty id gets `NOBODY`."""
    return splits.label_keys(ids, partial(np.full, len(ids), NOBODY, np.uint64))


def decisions(
    store: Store,
    record: dict[str, Any],
    spec: ScoringSpec,
    keys: np.ndarray,
    scores: Location,
) -> pd.DataFrame:
    """Return a scored cohort's `decision`, `recommended` arm and `probability` for each person, indexed by id hash.

    `record` is the store's record of the cohort, `keys` are the id hashes of its rows, and `scores` is the folder that
    the scores were delivered to. A person with two different decisions in the cohort is left out.
    """
    arms = spec.bundle.arms.at_doses(spec.bundle.policy.doses)
    for location, in_cohort_order in _copies(store, record, spec, scores):
        with suppress(InputError), open_table(location, Reading()) as source:
            table = source.read()
            header = source.header
            decided = pd.DataFrame(
                {name: _arm_codes(table[header.find(name, "a score")], arms) for name in ("decision", "recommended")}
            )
            decided["probability"] = values.numbers(table[header.find("probability", "a score")], source.spelling)
            ids = header.get(spec.request.id or spec.bundle.id or "")
            people = _people(table[ids], keys) if ids else None
            if people is None and in_cohort_order:
                people = keys
            counts = {name: int((decided["decision"] == at).sum()) for at, name in enumerate(arms.names)}
            if people is not None and counts == record["decisions"]:
                distinct = decided.assign(key=people).drop_duplicates()
                return distinct.drop_duplicates("key", keep=False).set_index("key")
    raise InputError(
        f"The scores {quote(record['output'])} are missing or changed, and scoring their cohort again does not give "
        "the decisions that were recorded. Put the file back."
    )


def _copies(
    store: Store, record: dict[str, Any], spec: ScoringSpec, scores: Location
) -> Iterator[tuple[Location, bool]]:
    """Yield each location of a cohort's scores, and whether it is sure to be in cohort order. The last is a rescoring.

    A store may have no copy under `decisions`, and the delivered scores may since have been sorted or lost.
    """
    kept = store.path("decisions", record["output"])
    delivered = [] if storage.is_database(scores) else [storage.join(scores, record["output"])]
    yield from ((location, location == kept) for location in (kept, *delivered) if storage.exists(location))
    with scratch.folder() as folder:
        cohort = store.path("cohorts", record["cohort"])
        bundle = spec.bundle if "terms_hash" in record else FirstDraws(spec.bundle)
        score_file(bundle, cohort, folder / "scores.parquet", spec.request, spec.reading)
        yield folder / "scores.parquet", True


def _people(ids: pd.Series, keys: np.ndarray) -> np.ndarray | None:
    """Return the hash of each id in the scores, or None unless they are exactly the cohort's `keys`, in any order."""
    scored = id_keys(ids)
    if (unmatched := ~np.isin(scored, keys)).any():
        scored = np.where(unmatched, id_keys(_unescaped(ids)), scored)
    return scored if np.array_equal(np.sort(scored), np.sort(keys)) else None


def _arm_codes(column: pd.Series, arms: Arms) -> np.ndarray:
    return arms.codes(column.where(column.isin(arms.names), _unescaped(column)) if column.dtype == "str" else column)


def _unescaped(column: pd.Series) -> pd.Series:
    """Return the column as text, without the leading apostrophe that stops a spreadsheet from running a formula."""
    return column.astype("str").str.removeprefix("'")
