"""Checking a cohort against a bundle: its suite, and how far it has drifted from the training rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.validation import checkpoint, gates
from ccn_tasks.data.validation.findings import Finding, refuse_blocking, write_offending_rows
from ccn_tasks.data.validation.rules import Cells, Rule, rules
from ccn_tasks.data.validation.tallies import Tally
from ccn_tasks.storage import Location

DRIFTED = 0.25  # the usual line for a population stability index
MOST_SHOWN = 12  # covariates in the Data Docs, which take longer for each than scoring does
NAME = "cohort"


def check_cohort(
    bundle: Bundle, cohort: Location, reading: Reading, report: Path | None = None, *, docs: bool = False
) -> dict[str, Any]:
    """Counts of flags by column and rule, and each covariate's drift. Neither holds a value from any row.

    The derived rules are tallied as the batches go by. The user's go to Great Expectations, with their columns whole.
    """
    given = rules(bundle.suite)
    tallies = [Tally(rule) for rule in given if rule.covariate]
    own = [rule for rule in given if not rule.covariate]
    counts = no_counts(bundle)
    with open_table(cohort, reading, bundle.encoder.names) as table:
        named = sorted({spelt for rule in own for name in rule.columns if (spelt := table.header.get(name))})
        kept = []
        shown = None  # the batch for the Data Docs
        blocked = False
        for batch in table.batches():
            cells = Cells(batch, table.spelling)
            flagged_before = any(tally.failures for tally in tallies)
            for tally in tallies:
                tally.add(cells)
            blocked = is_blocked(tallies)
            if shown is None or blocked or (not flagged_before and any(tally.failures for tally in tallies)):
                shown = cells
            if blocked:
                break
            kept.append(batch[named])
            count_bins(counts, bundle, batch, table.spelling)
    findings = [found for tally in tallies if (found := tally.finding(final=not blocked))]
    checks = []
    if docs and report and shown:
        checks.append(gates.as_the_product_reads(NAME, _worth_showing(tallies, findings), shown))
    if blocked or not own:
        checkpoint.run(checks, report, cohort)
    else:
        whole = Cells(pd.concat(kept), table.spelling)
        added, lacking = gates.as_written(NAME, own, whole, table.header.names)
        results = checkpoint.run(checks + added, report if docs else None, cohort)[len(checks) :]
        findings += lacking + [found for each in results for found in gates.failures(each, whole)]
    return conclude(bundle, findings, counts, report, cohort)


def no_counts(bundle: Bundle) -> dict[str, np.ndarray]:
    return {column.name: np.zeros(len(column.shares)) for column in bundle.encoder.columns}


def count_bins(counts: dict[str, np.ndarray], bundle: Bundle, batch: pd.DataFrame, spelling: Spelling) -> None:
    encoded = bundle.encoder.cells(batch, spelling)
    for column in bundle.encoder.columns:
        counts[column.name] += np.bincount(column.bins(encoded[column.name]), minlength=len(column.shares))


def is_blocked(tallies: Sequence[Tally]) -> bool:
    return any(tally.rule.blocks and tally.finding(final=False) for tally in tallies)


def conclude(
    bundle: Bundle, findings: list[Finding], counts: dict[str, np.ndarray], report: Path | None, cohort: Location
) -> dict[str, Any]:
    """Write the offending rows, refuse a blocked cohort, and sum up any other."""
    if report:
        write_offending_rows(findings, report, NAME, cohort)
    refuse_blocking(findings, report)
    return {
        "flags": [{"column": flag.column, "rule": flag.rule, "count": flag.failures} for flag in findings],
        "drift": _drift(bundle, counts),
    }


def _worth_showing(tallies: Sequence[Tally], findings: Sequence[Finding]) -> list[Rule]:
    """The derived rules of the first few covariates, with those that failed first."""
    failed = [finding.column for finding in sorted(findings, key=lambda finding: not finding.blocks)]
    columns = list(dict.fromkeys([*failed, *(tally.rule.subjects[0] for tally in tallies)]))[:MOST_SHOWN]
    return [tally.rule for tally in tallies if tally.rule.subjects[0] in columns and not tally.rule.condition]


def _drift(bundle: Bundle, counts: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    trained = sum(bundle.study["rows"].values())
    drift = []
    for column in bundle.encoder.columns:
        index = _stability_index(np.array(column.shares) * trained, counts[column.name])
        drift.append({"column": column.name, "psi": round(index, 4), "drifted": index > DRIFTED})
    return sorted(drift, key=lambda row: -row["psi"])


def _stability_index(before: np.ndarray, now: np.ndarray) -> float:
    """The population stability index, less what sampling alone would give."""
    if not now.any():
        return 0.0
    used = before + now > 0.5
    p, q = ((counts[used] + 0.5) / (counts[used] + 0.5).sum() for counts in (before, now))
    return max(float((q - p) @ np.log(q / p) - (used.sum() - 1) * (1 / before.sum() + 1 / now.sum())), 0.0)
