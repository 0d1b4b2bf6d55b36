"""Rules that are tallied part by part, and judged on the whole cohort."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ccn_tasks.cohorts.part_output import Staging
from ccn_tasks.cohorts.spreading import Workers
from ccn_tasks.data.validation.findings import MOST_REPORTED, Finding
from ccn_tasks.data.validation.rules import Rule, Suite
from ccn_tasks.data.validation.suites import Gate
from ccn_tasks.data.validation.tallies import Tally

BUCKET_ROWS = 1 << 24  # whose hashes one worker holds, to look for repeats


class PartTally(Tally):
    """A rule's count of one part, or the sum of several. A rule on uniqueness leaves its hashes in files."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._files: list[str] = []

    def put_aside(self, staging: Staging, name: str, cohort_rows: int) -> None:
        """Equal values have equal hashes, and so meet in one bucket, whichever parts they are in."""
        if not self._hashes:
            return
        hashes = np.concatenate(self._hashes)
        buckets = _buckets(cohort_rows)
        which = hashes % buckets
        for bucket in range(buckets):
            staging.save(f"{name}-{bucket}", hashes[which == bucket])
        self._hashes = []
        self._files = [name]

    def absorb(self, later: "PartTally") -> None:
        self.judged += later.judged
        self.failures += later.failures
        self._rows = (self._rows + later._rows)[:MOST_REPORTED]
        self._cells = (self._cells + later._cells)[:MOST_REPORTED]
        self._lacking = later._lacking
        self._unreadable |= later._unreadable
        self._files += later._files

    def count_repeats(self, staging: Staging, cohort_rows: int, workers: Workers) -> None:
        if self._files:
            self.failures = sum(workers.each(partial(_repeats, staging, self._files), _buckets(cohort_rows)))

    def finding(self, *, final: bool) -> Finding | None:
        found = super().finding(final=final)
        if found and self._files:
            return found._replace(reason=f"{self.failures:,} rows share their value with another")
        return found


class PartGate(Gate):
    """Each part has one, which is never finished. The cohort's own adds them up, and is."""

    def __init__(self, suite: Suite | None) -> None:
        super().__init__(suite)
        self.tallies = [PartTally(tally.rule) for tally in self._tallies]
        self._tallies = list(self.tallies)


def put_aside(tallies: Sequence[PartTally], staging: Staging, part: int, cohort_rows: int) -> None:
    for at, tally in enumerate(tallies):
        tally.put_aside(staging, f"hashes-{at}-{part}", cohort_rows)


def _buckets(rows: int) -> int:
    return 1 + rows // BUCKET_ROWS


def _repeats(staging: Staging, files: list[str], bucket: int) -> int:
    counts = np.unique(np.concatenate([staging.load(f"{name}-{bucket}") for name in files]), return_counts=True)[1]
    return int(counts[counts > 1].sum())
