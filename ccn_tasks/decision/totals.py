"""What a cohort's decisions add up to."""

from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.decision.engines.batch import Expectations, blocks
from ccn_tasks.decision.engines.certainty import utility_variances
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.outcome.predictor import Cells, Predictor

SAMPLED = 128  # variances come from every nth row of an arm, where n is the arm's rows so far over this
MOST_WAITING = 32  # batches whose samples are worked on together, since that has a fixed cost
KINDS = ("outcome", "utility", "uplift")


class _Sample(NamedTuple):
    cells: Cells
    columns: Columns
    given: np.ndarray  # (arms, rows): how many rows of its arm each stands for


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
        self._variances = {kind: np.zeros(len(goal.arms)) for kind in KINDS}
        self._waiting: list[_Sample] = []

    @property
    def variances(self) -> dict[str, np.ndarray]:
        """By kind, and then by arm."""
        if self._waiting:
            self._add_variances()
        return self._variances

    @variances.setter
    def variances(self, value: dict[str, np.ndarray]) -> None:
        self._variances = value

    def add(self, cells: Cells, columns: Columns, found: Expectations, decision: np.ndarray) -> None:
        reference = self.goal.arms.reference
        sampled = []
        weights = []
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
        rows = np.concatenate(sampled)
        given = (decision[rows] == np.arange(len(self.people))[:, None]) * np.concatenate(weights)
        drawn = {name: column[rows] for name, column in cells.items()}
        self._waiting.append(_Sample(drawn, columns.take(rows, only_read=self.goal.compilable), given))
        if len(self._waiting) == MOST_WAITING:
            self._add_variances()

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
            total = float(self.sums[kind])
            margin = 1.96 * float(np.sqrt(variance))
            found[kind] = {"estimate": total, "low": total - margin, "high": total + margin}
        return found

    def _add_variances(self) -> None:
        cells, columns, weights = zip(*self._waiting, strict=True)
        self._waiting = []
        reference = self.goal.arms.reference
        weight = np.hstack(weights)
        few = {name: np.concatenate([each[name] for each in cells]) for name in cells[0]}
        for outcomes, part, _ in blocks(self.model, few, Columns.joined(columns)):
            given = weight[:, part.positions]
            noise = utility_variances(self.goal, outcomes, part)
            self._variances["outcome"] += (given * [outcome.var() for outcome in outcomes]).sum(1)
            self._variances["utility"] += (given * noise).sum(1)
            if reference is not None:
                given[reference] = given.sum(0) - given[reference]  # whoever is treated forgoes the reference arm
                self._variances["uplift"] += (given * noise).sum(1)
