"""What is known of a scored cohort apart from its rows. The summaries of its parts merge into that of the whole."""

from collections import Counter
from dataclasses import dataclass, field

from ccn_tasks.data.validation.streaming import StreamingChecks
from ccn_tasks.decision.expressions.language import Label
from ccn_tasks.decision.totals import Totals


@dataclass
class Summary:
    """It is small, and holds no model, so that a worker can send it back."""

    checks: StreamingChecks
    totals: Totals
    unmatched: set[Label]  # the categories that the goal names and that no row has held
    unsupported: int = 0  # rows
    causes: Counter[str] = field(default_factory=Counter)  # the unsupported rows, by why they are
    date_orders: set[tuple[str, bool]] = field(default_factory=set)  # columns, and whether the day comes first

    def merge(self, later: "Summary") -> None:
        """Add the summary of the rows that follow."""
        self.checks.merge(later.checks)
        self.totals.merge(later.totals)
        self.unmatched &= later.unmatched
        self.unsupported += later.unsupported
        self.causes += later.causes
        self.date_orders |= later.date_orders
