"""What the commands share: reading options, and printing."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from math import isclose
from typing import Any

from ccn_tasks.data.study.dropped import what_was_dropped
from ccn_tasks.decision.policy import Policy

MOST_CAUSES = 5


def picked(options: Namespace, kind: type) -> dict[str, Any]:
    """Return the command-line options that are fields of the dataclass `kind`, leaving out any that is None or []."""
    values = {field.name: getattr(options, field.name, None) for field in fields(kind)}
    return {name: value for name, value in values.items() if value not in (None, [])}


def describe(notes: dict[str, Any], covariates: list[str]) -> None:
    """Print a sample's notes (what was dropped, warnings, follow-up, what the outcome means) and its covariates."""
    for line in what_was_dropped(notes):
        print(line)
    for doubt in notes.get("doubts", ()):
        print(f"Warning: {doubt}.")
    if follow_up := notes.get("follow_up"):
        print("Events: {events:,} seen, {censored:,} censored. The horizon is {horizon:.15g}.".format(**follow_up))
    for sentence in notes.get("meaning", ()):
        print(sentence)
    print("Covariates:", ", ".join(covariates) or "none", flush=True)


def print_outcomes(kinds: dict[str, str]) -> None:
    """Print the type that was inferred for each outcome."""
    for name, kind in kinds.items():
        print(f"Outcome{f' {name}' * (len(kinds) > 1)}: {kind}")


def print_policy(stored: Policy, given: Policy) -> None:
    """Print the policy in effect, and the options that override the `stored` one. Print nothing if none is stored."""
    if stored:
        followed = stored.overridden_by(given)
        replaced = [f"--{name}" for name, value in vars(given).items() if value is not None]
        source = f"the stored policy, and {', '.join(replaced)}" if replaced else "the stored policy"
        print(f"Following {source}: {followed or 'utility y'}")


def print_totals(totals: dict[str, Any], outcome: str) -> None:
    """Print a scoring run's totals: people and cost by arm, unsupported rows, the budget, and the expected sums."""
    headings = [heading for heading in ("people", "ineligible", "spend") if heading in totals]
    rows = [{"arm": arm} | {each: _amount(totals[each][arm]) for each in headings} for arm in totals["people"]]
    rows.append({"arm": "(total)"} | {each: _total(totals, each) for each in headings})
    # Show "spend" as "cost", which is its name in the scores. An outcome is often named spend.
    print_table([{name.replace("spend", "cost"): shown for name, shown in row.items()} for row in rows])
    for line in unsupported_lines(totals):
        print(line)
    if "budget" in totals:
        ran_out = f"ran out at a priority of {_amount(totals['cutoff'])} (--cutoff {totals['cutoff']:.10g})"
        print(f"The budget of {_amount(totals['budget'])} {ran_out if totals['cutoff'] else 'covers every gain'}.")
    sums = {f"outcome ({name})": total for name, total in totals.get("outcomes", {outcome: totals["outcome"]}).items()}
    if not isclose(totals["utility"]["estimate"], totals["outcome"]["estimate"], rel_tol=1e-6):
        sums["utility"] = totals["utility"]
    if "uplift" in totals:
        sums[f"uplift over the reference arm ({totals['reference']})"] = totals["uplift"]
    for name, total in sums.items():
        estimate, low, high = (_amount(total[end]) for end in ("estimate", "low", "high"))
        print(f"Expected total {name}: {estimate} (95% range {low} to {high})")


def unsupported_lines(totals: dict[str, Any]) -> list[str]:
    """Return a line of text, with a row count, for each of the commonest reasons why rows are unsupported."""
    causes = list(totals.get("unsupported", {}).items())
    return [f"{count:,} unsupported because {cause}." for cause, count in causes[:MOST_CAUSES]]


def _total(totals: dict[str, Any], heading: str) -> str:
    return "" if heading == "ineligible" else _amount(sum(totals[heading].values()))


def _amount(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"


@contextmanager
def progress_bar(what: str, unit: str) -> Iterator[Any]:
    """Provide a function that advances a progress bar on stderr. The bar, and tqdm, load only after a second."""
    start = time.monotonic()
    done = 0
    bar = None

    def advance(count: int) -> None:
        nonlocal done, bar
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() > start + 1:
            from tqdm import tqdm

            pause = 0.2 if sys.stderr.isatty() else 5
            bar = stack.enter_context(
                tqdm(desc=what, unit=f" {unit}", unit_scale=True, initial=done, mininterval=pause)
            )

    with ExitStack() as stack:
        yield advance


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print rows that have the same keys, in aligned columns."""
    import pandas as pd

    print(pd.DataFrame(rows).to_string(index=False) if rows else "Nothing yet.")
