"""The folds joined: each row's predictions, weights, doubly robust scores and decision."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from ccn_tasks.data.study.dropout import weigh_dropout
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.allocation import choose, left_over
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.evaluation.crossfit.folds import Fold
from ccn_tasks.evaluation.crossfit.held_out import HeldOut
from ccn_tasks.evaluation.crossfit.nearest_dose import local_linear, with_outcomes
from ccn_tasks.evaluation.estimates import policy
from ccn_tasks.evaluation.estimates.means import Averager
from ccn_tasks.evaluation.estimates.remainder import Nodes, model_error
from ccn_tasks.evaluation.estimates.within_units import Within, is_compared_within, normalised_within
from ccn_tasks.evaluation.policies import lotteries


@dataclass(frozen=True)
class Pooled:
    """Arrays are (rows,) or (arms, rows), in the sample's order. A policy is an array of each row's arm."""

    sample: Sample
    goal: Goal
    folds: list[Fold]

    @classmethod
    def of(cls, sample: Sample, goal: Goal, folds: list[Fold]) -> "Pooled":
        """From the whole sample. The rows that lack the goal's outcomes go, and doses become the goal's arms.

        With late entry, each row stands also for those like it who had the event before they could enter.
        """
        pooled = cls(sample.having(goal.outcomes).under(goal.arms), goal, folds)
        if moved := [fold.moved for fold in folds if fold.moved is not None]:
            return replace(pooled, sample=with_outcomes(pooled.sample, pooled.joined(moved)))
        if sample.entry is not None:
            weight = pooled.sample.weight / pooled.entered
            return replace(pooled, sample=replace(pooled.sample, weight=weight / weight.mean()))
        return pooled

    @cached_property
    def entered(self) -> np.ndarray:
        """Each row's chance of lasting until its follow-up began."""
        return self.joined([fold.entered for fold in self.folds])

    @cached_property
    def average(self) -> Averager:
        return Averager.of(self.sample.weight, self.sample.key)

    @cached_property
    def held(self) -> HeldOut:
        return HeldOut.joined([fold.held for fold in self.folds], self._order)

    @cached_property
    def fold(self) -> np.ndarray:
        return self.joined([np.full(len(fold.rows), at) for at, fold in enumerate(self.folds)])

    @cached_property
    def propensities(self) -> np.ndarray:
        """Known propensities, with the fitted ones sharing out whatever is left for the other arms."""
        fitted = self.joined([fold.propensities for fold in self.folds])
        if self.sample.propensity is None:
            return fitted
        known = self.sample.propensity.T
        unknown = np.where(np.isnan(known), fitted, 0)
        shared = (1 - np.nansum(known, 0)) * unknown / np.maximum(unknown.sum(0), 1e-300)
        return np.where(np.isnan(known), shared, known)

    @cached_property
    def inverse(self) -> np.ndarray:
        """The weight of each row's outcome in each arm's distribution."""
        return normalised_within(self.sample, self._inverse) if self.compares_within_units else self._inverse

    def aipw_scores(self, predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
        """Doubly robust scores of anything that was `predicted` under each arm, and `realised` under one."""
        return predicted + self._corrections(realised - policy.along(predicted, self.sample.arm))

    @cached_property
    def scores(self) -> np.ndarray:
        """Doubly robust scores of the utility."""
        return self.aipw_scores(self.held.utilities, self.held.realised)

    @cached_property
    def outcome_scores(self) -> np.ndarray:
        return self.aipw_scores(self.held.means, self.held.y)

    @cached_property
    def means(self) -> list[np.ndarray]:
        """Each outcome's predictions."""
        return [self.held.means, *self.held.further_means]

    @cached_property
    def response_weights(self) -> list[np.ndarray]:
        """For each outcome, how many rows each stands for: zero if it lacks that outcome."""
        sample = self.sample
        weights = []
        for known in (sample.has([at]) for at in sample.outcomes):
            weights.append(weight := 1.0 * known)
            if not known.all():
                raised, _ = weigh_dropout(sample.covariates, sample.arm, known, sample.weight, sample.units)
                weight[known] = raised / sample.weight[known]
        return weights

    @cached_property
    def scores_by_outcome(self) -> list[np.ndarray]:
        """`outcome_scores`, and then those of the further outcomes."""
        further = (self.scores_given(at, self.means[at], y) for at, y in self.sample.outcomes.items() if at)
        return [self.outcome_scores, *further]

    def scores_given(self, outcome: int, predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
        """As `aipw_scores`, of what is `realised` only in the rows that have this outcome."""
        expected = policy.along(predicted, self.sample.arm)
        residual = self.response_weights[outcome] * np.nan_to_num(realised - expected)
        return self.aipw_scores(predicted, expected + residual)

    @cached_property
    def cost_scores(self) -> np.ndarray:
        """A cost that is known before the outcome is its own score."""
        return self.aipw_scores(self.held.costs, self.held.realised_cost)

    @cached_property
    def chosen(self) -> np.ndarray:
        """Our policy. Each fold gets its rows' share of what the budget leaves after everyone's cheapest arm."""
        held = self.held
        budget = self.goal.budget
        if budget is None:
            return choose(held.utilities - (self.goal.cutoff or 0) * held.costs, held.costs, None, held.choosable)
        counts = self.sample.counts
        utilities = held.utilities * counts
        costs = held.costs * counts
        least = np.where(held.choosable, costs, np.inf).min(0)
        allowance = least + left_over(budget, least.sum()) * counts / counts.sum()
        parts = [
            choose(utilities[:, rows], costs[:, rows], allowance[rows].sum(), held.choosable[:, rows])
            for rows in (fold.rows for fold in self.folds)
        ]
        return self.joined(parts)

    @cached_property
    def treat_all(self) -> np.ndarray:
        """For each arm, the policy that gives it to everyone to whom it is open."""
        return np.stack([self.allowed(np.full(len(self.sample), arm)) for arm in range(len(self.sample.arms))])

    @cached_property
    def rivals(self) -> list[policy.Lottery]:
        """The policies that ignore who people are, and that the budget allows. A cutoff allows what ours spends."""
        costs = self.held.costs * self.sample.counts
        cap = policy.along(costs, self.chosen).sum() if self.goal.cutoff else self.goal.budget
        return lotteries.affordable(self.treat_all, costs, self.held.open, cap)

    @cached_property
    def nodes(self) -> list[Nodes]:
        """For each arm, if the utility weighs risk."""
        tables = zip(self.goal.utilities, self.held.nodes, strict=False)
        return [Nodes(utility, self._columns, dict(enumerate(table[:-1])), table[-1]) for utility, table in tables]

    @cached_property
    def model_errors(self) -> list[float]:
        """For each arm, if the utility weighs risk."""
        arms = (self.sample.arm == at for at in range(len(self.nodes)))
        pit = self.held.payoff_pit if self.held.payoff_pit.size else self.held.pit
        return [model_error(self.sample[own], pit[:, own]) for own in arms]

    @cached_property
    def valuer(self) -> policy.Valuer:
        """Gives the intervals of policies' utilities."""
        remainders = [nodes.remainders(error) for nodes, error in zip(self.nodes, self.model_errors, strict=True)]
        unseen = self.noise(self.held.utilities, self.held.realised) * self.shortfalls
        return policy.Valuer(self.scores, self.average, np.stack(remainders, 1) if remainders else None, unseen)

    def outcome_valuer(self, outcome: int = 0) -> policy.Valuer:
        """Gives the intervals of an outcome's mean under policies."""
        y = self.sample.outcomes[outcome] if outcome else self.held.y
        scores = self.scores_by_outcome[outcome] if outcome else self.outcome_scores
        return policy.Valuer(scores, self.average, None, self.noise(self.means[outcome], y) * self.shortfalls)

    @cached_property
    def shortfalls(self) -> np.ndarray:
        """Of the squared weights, as `policy.shortfalls` explains."""
        return policy.shortfalls(self.sample, self.propensities)

    def noise(self, predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
        """(arms, 1): the mean squared residual, were everyone to get each arm."""
        weight = self.inverse * self.sample.weight * ~np.isnan(realised)
        squares = np.nan_to_num(realised - predicted) ** 2
        return (weight * squares).sum(1, keepdims=True) / np.maximum(weight.sum(1, keepdims=True), 1e-300)

    @cached_property
    def offer_scores(self) -> np.ndarray:
        """Each arm's scores of the utility where it is open, and the reference's elsewhere."""
        return np.take_along_axis(self.scores, self.treat_all, 0)

    @cached_property
    def rules(self) -> dict[str, np.ndarray]:
        """The user's own policies."""
        return {name: self.allowed(rule.arms(self._columns)) for name, rule in self.goal.rules.items()}

    @cached_property
    def lower_is_better(self) -> bool:
        """Whether, on the whole, the utility falls when the outcome is higher than was expected."""
        held = self.held
        arm = self.sample.arm
        surprises = held.realised - policy.along(held.utilities, arm), held.y - policy.along(held.means, arm)
        return bool(np.cov(*surprises)[0, 1] < 0)

    @cached_property
    def drivers(self) -> pd.DataFrame:
        means = pd.concat([fold.drivers for fold in self.folds]).groupby(level=0).mean()
        return means.sort_values("shift", ascending=False, kind="stable")

    @property
    def contrasts(self) -> dict[str, int]:
        """The arms that are set against `base`, by name."""
        return {name: at for at, name in enumerate(self.sample.arms.names) if at != self.base}

    @property
    def base(self) -> int:
        """The reference arm, or failing that the first that is always open."""
        return self.goal.fallback

    def allowed(self, arms: np.ndarray) -> np.ndarray:
        """A policy, with the reference arm wherever its own is closed."""
        return self.goal.allowed(arms, self.held.open)

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """From one array for each fold."""
        return np.concatenate(parts, -1)[..., self._order]

    def table(self) -> pd.DataFrame:
        """Each row's scores, under the table's own index. docs/evaluation.md lists the columns."""
        arms = self.sample.arms
        labels = pd.Series(arms.values).array
        columns = {"fold": self.fold, "weight": self.sample.weight, "arm": labels.take(self.sample.arm)}
        columns |= {"decision": labels.take(self.chosen), "policy": policy.along(self.scores, self.chosen)}
        utilities = np.where(self.held.open, self.scores, np.nan)
        by_arm = {"utility": utilities, "outcome": self.outcome_scores, "propensity": self.propensities}
        if len(names := self.sample.roles.outcomes) > 1:
            by_arm |= {f"outcome_{name}": scores for name, scores in zip(names, self.scores_by_outcome, strict=True)}
        for prefix, rows in by_arm.items():
            columns |= {f"{prefix}_{name}": row for name, row in zip(arms.names, rows, strict=True)}
        if arms.reference is not None:
            effects = self.outcome_scores - self.outcome_scores[arms.reference]
            columns |= {f"effect_{name}": effects[at] for name, at in self.contrasts.items()}
        return pd.DataFrame(columns, index=self.sample.covariates.index)

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.sample.personal, levels=self.sample.levels)

    @cached_property
    def _inverse(self) -> np.ndarray:
        return policy.inverse_weights(self.sample, self.propensities)

    @cached_property
    def _corrections(self) -> Callable[[np.ndarray], np.ndarray]:
        """From each row's residual to what it adds to each arm's score."""
        if self.compares_within_units:
            return Within(self.sample, self._inverse)
        return partial(
            np.multiply, self._inverse if self.sample.dose is None else local_linear(self.sample, self._inverse)
        )

    @cached_property
    def compares_within_units(self) -> bool:
        """Whether rows are compared only with others of the same cluster or person."""
        return is_compared_within(self.sample)

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(np.concatenate([fold.rows for fold in self.folds]))
