"""What is known of a scored cohort apart from its rows. The summaries of its parts merge into that of the whole."""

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
    """It is small, and holds no model, so that a worker can send it back."""

    checks: StreamingChecks
    totals: Totals
    unmatched: set[Label]  # the categories that the goal names and that no row has held
    rows: int = 0
    unsupported: int = 0  # rows
    causes: Counter[str] = field(default_factory=Counter)  # the unsupported rows, by why they are
    date_orders: set[tuple[str, bool]] = field(default_factory=set)  # columns, and whether the day comes first

    @classmethod
    def empty(cls, model: Predictor, goal: Goal, checks: StreamingChecks) -> "Summary":
        """The summary of no rows."""
        return cls(checks, Totals(len(goal.arms), model.outcomes), set(goal.labels))

    def merge(self, later: "Summary") -> None:
        """Add the summary of the rows that follow."""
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
        """Add the next batch."""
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
        """The summary, with its totals complete."""
        self._accumulator.flush()
        return self.summary
