"""Checking a stored cohort against a bundle's suite, and measuring its drift. The parts' counts are merged."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.cohorts import uniqueness
from ccn_tasks.cohorts.drift import BinCounts
from ccn_tasks.cohorts.parts import Cohort, Opened, in_parts, open_file, open_folder
from ccn_tasks.cohorts.staging import open_staging
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.validation import checkpoint, gates
from ccn_tasks.data.validation.findings import Finding, refuse_blocking, write_offending_rows
from ccn_tasks.data.validation.rules import Cells, SuiteRule, rules
from ccn_tasks.data.validation.streaming import StreamingChecks, can_stream
from ccn_tasks.decision.executor import Executor
from ccn_tasks.storage import Location

MOST_SHOWN = 12  # covariates shown in the Data Docs, where each takes longer to render than scoring does
NAME = "cohort"


class _Checked(NamedTuple):
    """The rule checks and the drift bin counts accumulated over one or more parts of a cohort."""

    checks: StreamingChecks
    bins: BinCounts

    @property
    def findings(self) -> list[Finding]:
        return self.checks.findings(final=not self.checks.blocked)


class _Kept:
    """The columns and the sample batch that Great Expectations needs, saved while streaming so a file is read once."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.batches: list[pd.DataFrame] = []  # of the columns that the user's rules name
        self.shown: Cells | None = None  # for the Data Docs: the batch that blocked, or else the first with a flag
        self._flagged = False

    def add(self, cells: Cells, checks: StreamingChecks) -> None:
        if self.shown is None or checks.blocked or (checks.failures and not self._flagged):
            self.shown = cells
        self._flagged = bool(checks.failures)
        self.batches.append(cells.table[self.names])


def check_cohort(
    bundle: Bundle,
    cohort: Location,
    reading: Reading,
    report: Path | None = None,
    *,
    docs: bool = False,
    output: Location | None = None,
    executor: Executor | None = None,
) -> dict[str, Any]:
    """Return a cohort's `flags` (failed non-blocking rules) and `drift`. Raise InputError if a blocking rule fails.

    The result holds no row's values.

    `report` is a local folder for the offending rows and, with `docs`, the Data Docs. A file's derived rules are
    streamed, and the user's go to Great Expectations. A folder of parts that is to be scored into the folder `output`
    is checked part by part on the `executor`, with every rule streamed that can be, and gets no Data Docs.
    """
    if output and in_parts(cohort, output):
        findings, bins = _check_folder(bundle, cohort, reading, output, executor)
    else:
        findings, bins = _check_file(bundle, cohort, reading, report if docs else None)
    if report:
        write_offending_rows(findings, report, NAME, cohort)
    refuse_blocking(findings, report)
    return {
        "flags": [{"column": flag.column, "rule": flag.rule, "count": flag.failures} for flag in findings],
        "drift": bins.drift(bundle),
    }


def _check_parts(
    bundle: Bundle, opened: Opened, streamed: list[SuiteRule], names: list[str] | None, kept: _Kept | None = None
) -> tuple[_Checked, Spelling]:
    """Check each part against the `streamed` rules and count its drift bins, stopping if a blocking rule fails.

    Return the merged counts, and how the cohort spells numbers and dates.
    """
    cohort, executor, spill = opened
    encoder = bundle.encoder

    def settle_spelling() -> Spelling:
        first, spelling = cohort.first_batch(names)
        if len(cohort) > 1:  # later parts must spell dates as these rows do
            StreamingChecks(streamed).add(Cells(first, spelling))
        return spelling

    settled = executor.run(settle_spelling)

    def check_part(at: int) -> _Checked:
        part = _Checked(StreamingChecks(streamed), BinCounts(encoder))
        spelling = deepcopy(settled) if len(cohort) > 1 else settled
        for batch in cohort.batches(at, names):
            cells = Cells(batch, spelling)
            part.checks.add(cells)
            if kept:
                kept.add(cells, part.checks)
            if part.checks.blocked:
                break
            part.bins.add(encoder, batch, spelling)
        uniqueness.spill_hashes(part.checks, cohort, spill, at)
        return part

    whole = _Checked(StreamingChecks(streamed), BinCounts(encoder))
    with closing(executor.map(check_part, range(len(cohort)))) as parts:
        for part in parts:
            whole.checks.merge(part.checks)
            whole.bins.merge(part.bins)
            if whole.checks.blocked:
                return whole, settled
    uniqueness.count_spilled(whole.checks, opened)
    return whole, settled


def _check_file(
    bundle: Bundle, location: Location, reading: Reading, docs: Path | None
) -> tuple[list[Finding], BinCounts]:
    given = rules(bundle.suite)
    derived = [rule for rule in given if rule.covariate]
    own = [rule for rule in given if not rule.covariate]
    with open_file(location, reading, bundle.encoder.names) as opened:
        header = opened.cohort.whole().header
        kept = _Kept(_named(own, header))
        checked, spelling = _check_parts(bundle, opened, derived, None, kept)
    findings = checked.findings
    shown = []
    if docs and kept.shown:
        shown.append(gates.as_the_product_reads(NAME, _worth_showing(derived, findings), kept.shown))
    if checked.checks.blocked or not own:
        checkpoint.run(shown, docs, location)
    else:
        findings += _on_whole_columns(own, Cells(pd.concat(kept.batches), spelling), header, shown, docs, location)
    return findings, checked.bins


def _check_folder(
    bundle: Bundle, location: Location, reading: Reading, output: Location, executor: Executor | None
) -> tuple[list[Finding], BinCounts]:
    given = rules(bundle.suite)
    streamed = [rule for rule in given if can_stream(rule)]
    rest = [rule for rule in given if not can_stream(rule)]
    with open_staging(output, location) as staging, open_folder(location, reading, staging, executor) as opened:
        cohort = opened.cohort
        header = cohort.whole().header
        names = _present([*bundle.encoder.names, *_named(streamed, header)], header) or header.names[:1]
        checked, spelling = _check_parts(bundle, opened, streamed, names)
        findings = checked.findings
        if rest and not checked.checks.blocked:
            findings += opened.executor.run(
                lambda: _on_whole_columns(rest, Cells(_read(cohort, _named(rest, header)), spelling), header)
            )
    return findings, checked.bins


def _on_whole_columns(
    given: list[SuiteRule],
    whole: Cells,
    header: Header,
    shown: Sequence[checkpoint.RuleGroup] = (),
    docs: Path | None = None,
    source: Location | None = None,
) -> list[Finding]:
    """Check the `given` rules with Great Expectations and return the failures. `shown` only adds to the Data Docs."""
    checks, lacking = gates.as_written(NAME, given, whole, header.names)
    results = checkpoint.run([*shown, *checks], docs, source)[len(shown) :]
    return lacking + [finding for each in results for finding in gates.failures(each, whole)]


def _read(cohort: Cohort, names: list[str]) -> pd.DataFrame:
    return pd.concat(cohort.whole().batches(names)) if names else pd.DataFrame(index=range(cohort.known_rows))


def _named(given: list[SuiteRule], header: Header) -> list[str]:
    return sorted(set(_present((name for rule in given for name in rule.columns), header)))


def _present(names: Iterable[str], header: Header) -> list[str]:
    """Return those of `names` that are columns of the cohort, spelt as in its header."""
    return [spelt for name in names if (spelt := header.get(name))]


def _worth_showing(derived: list[SuiteRule], findings: Sequence[Finding]) -> list[SuiteRule]:
    """Return the derived rules to show in the Data Docs: those of `MOST_SHOWN` covariates, preferring failed ones."""
    failed = [finding.column for finding in sorted(findings, key=lambda finding: not finding.blocks)]
    columns = list(dict.fromkeys([*failed, *(rule.subjects[0] for rule in derived)]))[:MOST_SHOWN]
    return [rule for rule in derived if rule.subjects[0] in columns and not rule.condition]
