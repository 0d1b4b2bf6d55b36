"""Checking a folder of Parquet parts against a bundle, with each worker reading its own."""

from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.cohorts import part_output, part_rules
from ccn_tasks.cohorts.checking import NAME, conclude, count_bins, is_blocked, no_counts
from ccn_tasks.cohorts.part_rules import PartTally
from ccn_tasks.cohorts.parts import Cohort
from ccn_tasks.cohorts.spreading import Workers
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.validation import checkpoint, gates
from ccn_tasks.data.validation.findings import Finding
from ccn_tasks.data.validation.rules import Cells, Rule, rules
from ccn_tasks.data.validation.tallies import can_tally
from ccn_tasks.storage import Location


def check_parts(
    bundle: Bundle, location: Location, output: Location, reading: Reading, report: Path | None, workers: Workers
) -> dict[str, Any]:
    """As `check_cohort`, with no Data Docs. The workers exchange what they must beside `output`."""
    given = rules(bundle.suite)
    tallied = [rule for rule in given if can_tally(rule)]
    tallies = [PartTally(rule) for rule in tallied]
    counts = no_counts(bundle)
    with part_output.staging(output, location) as staging:
        cohort = Cohort.survey(location, reading, workers)
        header = cohort.whole().header
        wanted = [*bundle.encoder.names, *(name for rule in tallied for name in rule.columns)]
        names = [spelt for name in wanted if (spelt := header.get(name))] or header.names[:1]
        settled = workers.one(lambda: _spelling(cohort, names, tallied))

        def check_part(at: int) -> tuple[list[PartTally], dict[str, np.ndarray]]:
            own = [PartTally(rule) for rule in tallied]
            bins = no_counts(bundle)
            spelling = deepcopy(settled)
            for batch in cohort.batches(at, names):
                cells = Cells(batch, spelling)
                for tally in own:
                    tally.add(cells)
                if is_blocked(own):
                    break
                count_bins(bins, bundle, batch, spelling)
            part_rules.put_aside(own, staging, at, cohort.rows)
            return own, bins

        with closing(workers.each(check_part, len(cohort.parts))) as checked:
            for own, bins in checked:
                for tally, later in zip(tallies, own, strict=True):
                    tally.absorb(later)
                counts = {name: counts[name] + bins[name] for name in counts}
                if is_blocked(tallies):
                    break
        if not (blocked := is_blocked(tallies)):
            for tally in tallies:
                tally.count_repeats(staging, cohort.rows, workers)
    findings = [found for tally in tallies if (found := tally.finding(final=not blocked))]
    if not blocked and (rest := [rule for rule in given if not can_tally(rule)]):
        findings += workers.one(lambda: _on_whole_columns(cohort, rest, deepcopy(settled)))
    return conclude(bundle, findings, counts, report, location)


def _spelling(cohort: Cohort, names: list[str], tallied: Sequence[Rule]) -> Spelling:
    """As the cohort's first batch settles it."""
    table = cohort.whole()
    cells = Cells(next(table.batches(names)), table.spelling)
    for rule in tallied:
        PartTally(rule).add(cells)
    return table.spelling


def _on_whole_columns(cohort: Cohort, given: Sequence[Rule], spelling: Spelling) -> list[Finding]:
    """Great Expectations checks the rules that cannot be tallied, such as one on a median."""
    table = cohort.whole()
    named = sorted({spelt for rule in given for name in rule.columns if (spelt := table.header.get(name))})
    whole = Cells(pd.concat(table.batches(named)) if named else pd.DataFrame(index=range(cohort.rows)), spelling)
    checks, lacking = gates.as_written(NAME, given, whole, table.header.names)
    return lacking + [found for results in checkpoint.run(checks) for found in gates.failures(results, whole)]
