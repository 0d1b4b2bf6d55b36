"""Delivering a claim's scores: as a file in the study's folder of scores, or as rows of its table."""

import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from pyarrow import parquet

from ccn_tasks import storage
from ccn_tasks.data.files.sql.locations import Table
from ccn_tasks.storage import Location
from ccn_tasks.study import Study


def ending(study: Study) -> str:
    """Of the file that a cohort is scored into. A table is filled from Parquet, which keeps the columns' types."""
    return ".parquet" if isinstance(study.operations.scores, Table) else f".{study.operations.format}"


def deliver(study: Study, claim: dict[str, Any], scores: Path, source: Location) -> None:
    """Deliver a file of scores, whole or not at all. To do so again replaces them. `source` is their cohort."""
    target = study.operations.scores
    if not isinstance(target, Table):
        with storage.atomic_file(storage.join(target, claim["output"]), source=source) as unfinished:
            shutil.copyfile(scores, unfinished)
        return
    from ccn_tasks.data.files.sql.scores import Delivery, scores_writer

    share = Delivery(claim["cohort"], datetime.fromisoformat(claim["time"]))
    with parquet.ParquetFile(scores) as file, scores_writer(target, source, share) as write:
        for group in range(file.num_row_groups):
            if len(rows := file.read_row_group(group)):
                write(rows)


def is_done(study: Study, claim: dict[str, Any]) -> bool:
    """Whether a claim's scores have been delivered."""
    target = study.operations.scores
    if not isinstance(target, Table):
        return storage.exists(storage.join(target, claim["output"]))
    from ccn_tasks.data.files.sql.scores import has_cohort

    return has_cohort(target, claim["cohort"], study.operations.inbox)
