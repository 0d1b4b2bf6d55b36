"""Delivering an inbox cohort's scores: as a file in the study's scores folder, or as rows of its database table."""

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
    """Return the extension of a cohort's scores file. For a database table it is .parquet, which keeps the types."""
    return ".parquet" if isinstance(study.operations.scores, Table) else f".{study.operations.format}"


def deliver(study: Study, claim: dict[str, Any], scores: Path, source: Location) -> None:
    """Copy a file of scores to the study's destination atomically, replacing any earlier delivery of this claim.

    `source` is the cohort that was scored. A delivered file is no more open to other accounts than it is.
    """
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
    """Return whether the scores of a claimed inbox cohort have reached the study's scores folder or table."""
    target = study.operations.scores
    if not isinstance(target, Table):
        return storage.exists(storage.join(target, claim["output"]))
    from ccn_tasks.data.files.sql.scores import has_cohort

    return has_cohort(target, claim["cohort"], study.operations.inbox)
