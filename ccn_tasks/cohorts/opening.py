"""How the scoring of a stored cohort begins and ends, whether it is one file or many parts."""

from typing import Any

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.files.reading import Table
from ccn_tasks.decision import identity
from ccn_tasks.decision.scores import Request, Scoring
from ccn_tasks.errors import InputError, quote


def columns_and_notes(bundle: Bundle, request: Request, table: Table) -> tuple[list[str], list[str]]:
    """The columns to read, and what to tell the user about the id."""
    planned = bundle.scoring(request, 0)
    names = planned.needs(table.header)
    table.take_as_id(planned.id_column(table.header))
    if (unused := identity.strangers(planned, table.header)) is None:
        return names, []
    if unused and (slip := identity.renamed_id(str(bundle.id), next(table.batches(unused)))):
        raise InputError(slip)
    return names, [f"The cohort has no column {quote(bundle.id)}, so the scores have no id, only its order."]


def counts(scoring: Scoring, unsupported: int, notes: list[str]) -> dict[str, Any]:
    decisions = scoring.totals["people"]
    return {
        "rows": sum(decisions.values()),
        "unsupported": unsupported,
        "decisions": decisions,
        "totals": scoring.totals,
        "notes": scoring.notes + notes,
    }
