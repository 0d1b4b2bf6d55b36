"""The totals of a cohort's decisions: people, spend, and expected outcome, utility and uplift."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.decision.engines.batch import Expectations, blocks
from ccn_tasks.decision.engines.certainty import Z95, utility_variances
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.outcome.predictor import Cells, Predictor

SAMPLED = 128  # variances come from every nth row of an arm, where n is the arm's rows so far over this
MOST_WAITING = 32  # batches whose sampled rows are buffered, since computing variances has a fixed cost


class Totals:
    """People and spend by arm, and the sums of the expected outcomes, utility and uplift, with their variances."""

    def __init__(self, arms: int, outcomes: Sequence[str]) -> None:
        kinds: list[int | str] = [*range(len(outcomes)), "utility", "uplift"]  # an outcome goes by its position
        self.outcomes = outcomes
        self.people = np.zeros(arms, int)
        self.rows = np.zeros(arms, int)  # fewer than the people, in a table of counts
        self.ineligible = np.zeros(arms, int)
        self.spend = np.zeros(arms)
        self.sums = dict.fromkeys(kinds, 0.0)
        self.variances = {kind: np.zeros(arms) for kind in kinds}

    def merge(self, other: "Totals") -> None:
        """Add the totals of other rows to these, in place."""
        self.people += other.people
        self.rows += other.rows
        self.ineligible += other.ineligible
        self.spend += other.spend
        for kind in self.sums:
            self.sums[kind] += other.sums[kind]
            self.variances[kind] += other.variances[kind]

    def describe(self, goal: Goal, training_rows: list[float]) -> dict[str, Any]:
        """Return the totals as a dict for users, each sum with a 95% range. `training_rows` are counts by arm.

        If the rows given an arm have variances that sum to V, their total varies by V through chance. The model's mean
        for them rests on their share of the arm's n training rows, and its error adds V * N / n for a cohort of N.
        """

        def by_arm(values: np.ndarray) -> dict[str, Any]:
            return dict(zip(goal.arms.names, values.tolist(), strict=True))

        def with_range(kind: int | str) -> dict[str, float]:
            variance = self.variances[kind] @ (1 + self.people.sum() / np.array(training_rows))
            total = float(self.sums[kind])
            margin = Z95 * float(np.sqrt(variance))
            return {"estimate": total, "low": total - margin, "high": total + margin}

        described: dict[str, Any] = {"people": by_arm(self.people)}
        if goal.eligible:
            described["ineligible"] = by_arm(self.ineligible)
        if goal.costs:
            described["spend"] = by_arm(self.spend)
        described |= {"outcome": with_range(0), "utility": with_range("utility")}
        if goal.arms.reference is not None:
            described |= {"uplift": with_range("uplift"), "reference": goal.arms.names[goal.arms.reference]}
        if len(self.outcomes) > 1:
            described["outcomes"] = {name: with_range(at) for at, name in enumerate(self.outcomes)}
        return described


class _Sample(NamedTuple):
    cells: Cells
    columns: Columns
    weight: np.ndarray  # (arms, rows): how many people of its arm each stands for


class Accumulator:
    """Adds batches of decisions to `totals`. The variances are estimated from a systematic sample of the rows."""

    def __init__(self, model: Predictor, goal: Goal, totals: Totals) -> None:
        self.model = model
        self.goal = goal
        self.totals = totals
        self._waiting: list[_Sample] = []

    def add(
        self, cells: Cells, columns: Columns, expected: Expectations, decision: np.ndarray, people: np.ndarray | None
    ) -> None:
        """Add a batch, in which `decision` is each row's arm. By default each row is one person."""
        totals = self.totals
        reference = self.goal.arms.reference
        arms = len(self.goal.arms)
        people = np.ones(len(decision)) if people is None else people
        sampled = []
        weights = []
        for arm in range(arms):
            rows = np.flatnonzero(decision == arm)
            count = people[rows]
            utility = (expected.utilities[arm, rows] * count).sum()
            totals.rows[arm] += len(rows)
            totals.people[arm] += int(count.sum())
            totals.ineligible[arm] += int(people[~expected.open[arm]].sum())
            totals.spend[arm] += (expected.costs[arm, rows] * count).sum()
            for outcome, means in enumerate(expected.means):
                totals.sums[outcome] += (means[arm, rows] * count).sum()
            totals.sums["utility"] += utility
            if reference is not None:
                totals.sums["uplift"] += utility - (expected.utilities[reference, rows] * count).sum()
            few = rows[:: 1 + totals.rows[arm] // SAMPLED]
            sampled.append(few)
            weights.append(people[few] * (len(rows) / max(len(few), 1)))
        rows = np.concatenate(sampled)
        weight = (decision[rows] == np.arange(arms)[:, None]) * np.concatenate(weights)
        drawn = {name: column[rows] for name, column in cells.items()}
        self._waiting.append(_Sample(drawn, columns.take(rows, only_read=self.goal.compilable), weight))
        if len(self._waiting) == MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        """Add the variances of the buffered sample rows to the totals, which are complete only after this call."""
        if not self._waiting:
            return
        cells, columns, weights = zip(*self._waiting, strict=True)
        self._waiting = []
        reference = self.goal.arms.reference
        variances = self.totals.variances
        weight = np.hstack(weights)
        few = {name: np.concatenate([each[name] for each in cells]) for name in cells[0]}
        for outcomes, part, _ in blocks(self.model, few, Columns.joined(columns)):
            given = weight[:, part.positions]
            noise = utility_variances(self.goal, outcomes, part)
            for at in range(len(self.totals.outcomes)):
                variances[at] += (given * [outcome.margin(at).var() for outcome in outcomes]).sum(1)
            variances["utility"] += (given * noise).sum(1)
            if reference is not None:
                given[reference] = given.sum(0) - given[reference]  # whoever is treated forgoes the reference arm
                variances["uplift"] += (given * noise).sum(1)
