"""Finding who is due a decision among the people that an inbox query selects: those whose rows are new or changed.

The store's scored cohorts are the record of which rows were decided. The file `LEDGER` summarises them as two hashes
for each person, so that a run need not read them all. It is rebuilt if it is lost.
"""

import hashlib
import io
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, parquet

from ccn_tasks import scratch, storage
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.files.sql import snapshots
from ccn_tasks.data.study import splits
from ccn_tasks.operations.store import Store

LEDGER = "decided.npz"


class Ledger(NamedTuple):
    """A hash of each person's rows as they were when last scored, used to detect new or changed rows."""

    records: list[str]  # the store's records of scored cohorts that it has taken in
    rows: pd.Series  # a hash of the rows, by a hash of the id


def keep_due(store: Store, snapshot: Path, id: str | None) -> str | None:
    """Rewrite a query's snapshot file to keep only the people whose rows are new or changed since they were scored.

    Return a hash that identifies the remaining rows, or None if there are none. Without an `id` column, every row
    stays, and the hash is of the rows alone.
    """
    if not id or (people := _people(snapshot, id)) is None:
        return snapshots.unordered_digest(snapshot)
    ledger = _ledger(store, id, snapshot)
    now = _by_person(people)
    is_same = now.index.isin(ledger.rows.index) & (ledger.rows.reindex(now.index, fill_value=0) == now)
    _keep_rows(snapshot, people.index.isin(now.index[~is_same]))
    digest = snapshots.unordered_digest(snapshot)
    # A row may change back to what it once was, and that is a new cohort too.
    return digest and (storage.fingerprint(digest, len(ledger.records)) if ledger.records else digest)


def _ledger(store: Store, id: str, source: Path) -> Ledger:
    """Return the stored ledger, after updating it on disk with the cohorts scored since it was written."""
    ledger = _stored(store, id)
    names = sorted(set(storage.names_in(store.path("scored"))) - set(ledger.records))
    if not names:
        return ledger
    decided = [ledger.rows]
    records = filter(None, (store.read("scored", name) for name in names))
    for record in sorted(records, key=lambda record: record["time"]):
        if record["file"] == snapshots.NAME and storage.exists(cohort := store.path("cohorts", record["cohort"])):
            with storage.fetched(cohort) as path:
                if (people := _people(path, id)) is not None:
                    decided.append(_by_person(people))
    rows = pd.concat(decided)
    ledger = Ledger(ledger.records + names, rows[~rows.index.duplicated(keep="last")])
    with storage.atomic_file(store.path(LEDGER), source=source) as unfinished, unfinished.open("wb") as file:
        np.savez(file, id=id, records=np.array(ledger.records, bytes), people=ledger.rows.index, rows=ledger.rows)
    return ledger


def _stored(store: Store, id: str) -> Ledger:
    if storage.exists(store.path(LEDGER)):
        with np.load(io.BytesIO(storage.read_bytes(store.path(LEDGER)))) as kept:
            if kept["id"] == id:
                return Ledger(kept["records"].astype(str).tolist(), pd.Series(kept["rows"], kept["people"]))
    return Ledger([], pd.Series([], pd.Index([], np.uint64), np.uint64))


def _people(snapshot: Path, id: str) -> pd.Series | None:
    """Return a hash of each row, indexed by a hash of its id, or None if the snapshot has no id column or no rows.

    A row whose id is empty is indexed by its own hash.
    """
    with parquet.ParquetFile(snapshot) as file:
        if not (name := Header(file.schema_arrow.names).get(id)) or not file.metadata.num_rows:
            return None
        parts = []
        for batch in file.iter_batches():
            rows = _row_hashes(batch)
            ids = pd.Series(batch[name].to_pylist(), dtype=object)
            parts.append(pd.Series(rows, splits.label_keys(ids, rows.copy)))
    return pd.concat(parts)


def _by_person(people: pd.Series) -> pd.Series:
    """Return one hash for each person: the wrapping sum of their rows' hashes, which ignores the rows' order."""
    return people.groupby(level=0).sum()


def _row_hashes(batch: pa.RecordBatch) -> np.ndarray:
    """Return a hash of each row that stays the same if the columns are reordered, or if an empty column is added."""
    cells = list(_named_cells(batch))
    rows = compute.binary_join_element_wise(*cells, "", null_handling="replace").to_pylist()
    return np.frombuffer(b"".join(hashlib.blake2b(row.encode(), digest_size=8).digest() for row in rows), "<u8")


def _named_cells(batch: pa.RecordBatch) -> Iterator[pa.Array]:
    for name in sorted(batch.column_names):
        column = batch[name]
        if pa.types.is_integer(column.type) or pa.types.is_decimal(column.type):
            # A fraction in somebody else's row would turn the whole column into floats.
            column = column.cast(pa.string()).cast(pa.float64())
        yield compute.binary_join_element_wise(name, snapshots.as_text(column), "", "\x1f")


def _keep_rows(snapshot: Path, kept: np.ndarray) -> None:
    if kept.all():
        return
    with scratch.folder() as folder, scratch.file(folder / "due") as due:
        with parquet.ParquetFile(snapshot) as file, parquet.ParquetWriter(due, file.schema_arrow) as writer:
            start = 0
            for batch in file.iter_batches():
                writer.write_batch(batch.filter(kept[start : start + len(batch)]))
                start += len(batch)
        shutil.copyfile(due, snapshot)
