"""The counts, totals and check results of a scored cohort. The summaries of its parts merge into that of the whole."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ccn_tasks.data.validation.streaming import StreamingChecks
from ccn_tasks.decision import support
from ccn_tasks.decision.batches import Batch
from ccn_tasks.decision.choice import Choice
from ccn_tasks.decision.expressions.language import Label
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.prediction import Prediction
from ccn_tasks.decision.totals import Accumulator, Totals
from ccn_tasks.outcome.predictor import Predictor


@dataclass
class Summary:
    """The counts, totals and check results of scored rows. It holds no model, so a worker can return it cheaply."""

    checks: StreamingChecks
    totals: Totals
    unmatched: set[Label]  # the categories that the goal names and that no row has held
    rows: int = 0
    unsupported: int = 0  # rows
    causes: Counter[str] = field(default_factory=Counter)  # the unsupported rows, by why they are
    date_orders: set[tuple[str, bool]] = field(default_factory=set)  # columns, and whether the day comes first

    @classmethod
    def empty(cls, model: Predictor, goal: Goal, checks: StreamingChecks) -> "Summary":
        """Return a summary of zero rows."""
        return cls(checks, Totals(len(goal.arms), model.outcomes), set(goal.labels))

    def merge(self, later: "Summary") -> None:
        """Merge into this summary, in place, the summary of the rows that follow."""
        self.checks.merge(later.checks)
        self.totals.merge(later.totals)
        self.unmatched &= later.unmatched
        self.rows += later.rows
        self.unsupported += later.unsupported
        self.causes += later.causes
        self.date_orders |= later.date_orders


class Tally:
    """Adds scored batches to a summary. Without totals, it keeps only what `Scoring.check` needs."""

    def __init__(self, model: Predictor, goal: Goal, summary: Summary, with_totals: bool = True) -> None:
        self.model = model
        self.summary = summary
        self.with_totals = with_totals
        self._accumulator = Accumulator(model, goal, summary.totals)

    def add(self, batch: Batch, prediction: Prediction, choice: Choice) -> None:
        """Add a scored batch's counts and totals to the summary."""
        summary = self.summary
        summary.rows += len(batch.index)
        summary.unmatched -= {label for label in summary.unmatched if (batch.columns[label] == 1).any()}
        summary.date_orders |= set(batch.columns.spelling.day_first.items())
        if not self.with_totals:
            return
        expected = prediction.expected
        summary.unsupported += int(np.count_nonzero(~(prediction.supported & batch.unflagged)))
        summary.causes += support.causes(self.model, batch.cells, expected.open & ~expected.supported, batch.unflagged)
        eligible = expected._replace(open=prediction.eligible)
        self._accumulator.add(batch.cells, batch.columns, eligible, choice.decision, batch.given.people)

    def finish(self) -> Summary:
        """Add any pending variances to the totals, and return the completed summary."""
        self._accumulator.flush()
        return self.summary
