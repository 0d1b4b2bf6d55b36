"""Counting repeated values across the parts of a cohort, by partitioning their hashes into buckets."""

from functools import partial

import numpy as np

from ccn_tasks.cohorts.parts import Cohort, Opened
from ccn_tasks.cohorts.spilling import Spill
from ccn_tasks.data.validation.streaming import StreamingChecks, count_repeats

BUCKET_ROWS = 1 << 24  # rows in a bucket, all of whose hashes one worker holds in memory at once


def spill_hashes(checks: StreamingChecks, cohort: Cohort, spill: Spill, part: int) -> None:
    """Move one part's hashes for uniqueness rules to spill files, bucketed so that equal values share a bucket."""
    buckets = _buckets(cohort)
    for at, check in enumerate(checks.of_uniqueness):
        hashes = check.take_hashes()
        bucket_of = hashes % buckets
        for bucket in range(buckets):
            with spill.writer(_name(at, part, bucket)) as file:
                file.write(hashes[bucket_of == bucket].data)


def count_spilled(checks: StreamingChecks, opened: Opened) -> None:
    """Count the duplicates in the spilled hashes, and set `repeats` on each uniqueness check. Call after all parts."""
    cohort, executor, spill = opened
    for at, check in enumerate(checks.of_uniqueness):
        check.repeats = sum(executor.map(partial(_repeats, spill, at, len(cohort)), range(_buckets(cohort))))


def _repeats(spill: Spill, check: int, parts: int, bucket: int) -> int:
    hashes = []
    for part in range(parts):
        with spill.reader(_name(check, part, bucket)) as file:
            hashes.append(np.frombuffer(file.read(), np.uint64))
    return count_repeats(hashes)


def _buckets(cohort: Cohort) -> int:
    return 1 + cohort.known_rows // BUCKET_ROWS


def _name(check: int, part: int, bucket: int) -> str:
    return f"hashes-{check}-{part}-{bucket}"
