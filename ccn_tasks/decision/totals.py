"""What a cohort's decisions add up to."""

from typing import Any

import numpy as np

from ccn_tasks.decision.certainty import utility_variances
from ccn_tasks.decision.engines import Expectations, blocks
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.outcome.predictor import Cells, Predictor

SAMPLED = 128  # variances come from every nth row of an arm, where n is the arm's rows so far over this
KINDS = ("outcome", "utility", "uplift")


class Totals:
    """People and spend by arm, and the expected total outcome, utility and uplift, each with a 95% range.

    If the rows given an arm have variances that sum to V, their total varies by V through chance. The model's mean for
    them rests on their share of the arm's n training rows, and its error adds V * N / n for a cohort of N.
    """

    def __init__(self, model: Predictor, goal: Goal) -> None:
        self.model = model
        self.goal = goal
        self.people, self.closed = np.zeros((2, len(goal.arms)), int)
        self.spend = np.zeros(len(goal.arms))
        self.sums = dict.fromkeys(KINDS, 0.0)
        self.variances = {kind: np.zeros(len(goal.arms)) for kind in KINDS}

    def add(self, cells: Cells, columns: Columns, found: Expectations, decision: np.ndarray) -> None:
        reference, sampled, weights = self.goal.arms.reference, [], []
        for arm in range(len(self.people)):
            rows = np.flatnonzero(decision == arm)
            self.people[arm] += len(rows)
            self.closed[arm] += len(decision) - np.count_nonzero(found.open[arm])
            self.spend[arm] += found.costs[arm, rows].sum()
            self.sums["outcome"] += found.means[arm, rows].sum()
            self.sums["utility"] += (utility := found.utilities[arm, rows].sum())
            if reference is not None:
                self.sums["uplift"] += utility - found.utilities[reference, rows].sum()
            sampled.append(few := rows[:: 1 + self.people[arm] // SAMPLED])
            weights.append(np.full(len(few), len(rows) / max(len(few), 1)))
        self._add_variances(cells, columns, np.concatenate(sampled), np.concatenate(weights), decision)

    def describe(self) -> dict[str, Any]:
        def by_arm(values: np.ndarray) -> dict[str, Any]:
            return dict(zip(self.goal.arms.names, values.tolist(), strict=True))

        found: dict[str, Any] = {"people": by_arm(self.people)}
        if self.goal.eligible:
            found["ineligible"] = by_arm(self.closed)
        if self.goal.costs:
            found["spend"] = by_arm(self.spend)
        for kind in KINDS[:2] if self.goal.arms.reference is None else KINDS:
            variance = self.variances[kind] @ (1 + self.people.sum() / np.array(self.model.members.arm_rows))
            total, margin = float(self.sums[kind]), 1.96 * float(np.sqrt(variance))
            found[kind] = {"estimate": total, "low": total - margin, "high": total + margin}
        return found

    def _add_variances(
        self, cells: Cells, columns: Columns, rows: np.ndarray, weight: np.ndarray, decision: np.ndarray
    ) -> None:
        reference, arms = self.goal.arms.reference, np.arange(len(self.people))[:, None]
        few = {name: column[rows] for name, column in cells.items()}
        for outcomes, part, _ in blocks(self.model, few, columns.take(rows, only_read=self.goal.compilable)):
            given = (decision[rows[part.positions]] == arms) * weight[part.positions]
            noise = utility_variances(self.goal, outcomes, part)
            self.variances["outcome"] += (given * [outcome.var() for outcome in outcomes]).sum(1)
            self.variances["utility"] += (given * noise).sum(1)
            if reference is not None:
                given[reference] = given.sum(0) - given[reference]  # whoever is treated forgoes the reference arm
                self.variances["uplift"] += (given * noise).sum(1)
