"""Running a query, and saving its rows as Parquet."""

from contextlib import closing
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from ccn_tasks.data.cells.names import check_header
from ccn_tasks.data.files.sql.connections import connect
from ccn_tasks.data.files.sql.locations import Query
from ccn_tasks.data.files.sql.spool import open_spool
from ccn_tasks.errors import SetupError, quote


def fetch(query: Query, path: Path) -> None:
    """Write a query's rows to a Parquet file, in flat memory. The same rows in the same order give the same bytes."""
    with open_spool() as spool:
        with connect(query) as backend, closing(backend.select(query.sql)) as batches:
            for batch in batches:
                check_header(batch.column_names)
                spool.add(batch)
        if not spool.schemas:
            raise SetupError(f"The query of {quote(query)} must select columns, but it selects none.")
        with (
            pa.OSFile(str(path), "wb") as file,
            parquet.ParquetWriter(file, spool.schema, use_dictionary=False, write_statistics=False) as writer,
        ):
            for batch in spool:
                writer.write_table(batch)
