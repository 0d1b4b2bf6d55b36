"""The folds joined: each row's predictions, weights, doubly robust scores and decision."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.allocation import choose, left_over
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.identifications.weighting import Weighting
from ccn_tasks.designs.missing import response_weights
from ccn_tasks.evaluation.crossfit.distinct import Outcomes
from ccn_tasks.evaluation.crossfit.folds import Fold, M, judged
from ccn_tasks.evaluation.crossfit.measures import Forecasts, Further, Measure, Risk, Values
from ccn_tasks.evaluation.inference import lotteries, policy
from ccn_tasks.evaluation.inference.remainder import Nodes, model_error
from ccn_tasks.intervals import Averager


@dataclass(frozen=True)
class Pooled:
    """The held-out results of all folds together, from which every estimand is computed.

    Arrays are (rows,) or (arms, rows), in the sample's order. A policy is an array of each row's arm. Indexing by a
    kind of measure gives that measure for all the rows.
    """

    seen: Sample  # the evaluated rows, with their outcomes as the table has them
    goal: Goal
    folds: list[Fold]
    subgroups: Sequence[str] = ()  # the columns that the user named
    decided: np.ndarray | None = None  # the policy's arms, if they were logged when the rows were scored
    _measures: dict[type[Measure], Measure] = field(default_factory=dict)

    @classmethod
    def of(cls, sample: Sample, goal: Goal, folds: list[Fold], subgroups: Sequence[str] = ()) -> "Pooled":
        """Pool the folds of a whole sample, dropping rows that lack the goal's outcomes and recoding to its arms."""
        return cls(judged(sample, goal), goal, folds, subgroups)

    def __getitem__(self, kind: type[M]) -> M:
        if kind not in self._measures:
            self._measures[kind] = kind.joined([fold[kind] for fold in self.folds], self._order)
        return cast(M, self._measures[kind])

    @cached_property
    def design(self) -> Design:
        return Design.of(self.seen)

    @cached_property
    def sample(self) -> Sample:
        """Return the rows with outcomes moved to their arm's exact dose, and weights corrected for late entry."""
        weight = self.seen.weight / policy.along(self._entered, self.seen.arm)
        sample = replace(self.seen, weight=weight / weight.mean())
        return sample.with_outcomes(self.joined([fold.outcomes for fold in self.folds]))

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.sample, self.design.response.cdf_grid(self.seen))

    @cached_property
    def average(self) -> Averager:
        return Averager.of(self.sample.weight, self.sample.key)

    @property
    def held(self) -> Values:
        return self[Values]

    @cached_property
    def fold(self) -> np.ndarray:
        return self.joined([np.full(len(fold.rows), at) for at, fold in enumerate(self.folds)])

    @cached_property
    def propensities(self) -> np.ndarray:
        """Return the design's propensities, as (arms, rows). Estimated ones are corrected for late entry."""
        _, response, identification = self.design
        propensities = identification.propensities(self.sample, self.fitted)
        return propensities if identification.knows_propensities else response.at_start(propensities, self._entered)

    @cached_property
    def inverse(self) -> np.ndarray:
        """Return the capped inverse propensity weights, as (arms, rows)."""
        return self.design.identification.inverse_weights(self.sample, self.propensities)

    @cached_property
    def floors(self) -> np.ndarray:
        """Return each arm's floor, as (arms, 1), at which propensities are clipped before they are inverted."""
        return self.design.identification.floors(self.sample)

    @cached_property
    def reachable(self) -> np.ndarray:
        """Return whether each row had a real probability of each arm (overlap), as (arms, rows)."""
        return self.design.identification.reachable(self.sample, self.propensities)

    @cached_property
    def no_overlap(self) -> float:
        """Return the share of people with almost no probability of some arm, or who dropped out unrepresented."""
        return self.share_with_dropouts(np.any(~self.reachable, axis=0))

    def share_with_dropouts(self, flags: np.ndarray) -> float:
        """Return the weighted share of people who are flagged, or who dropped out and resemble nobody who stayed."""
        sample = self.sample
        unheard = np.array([sample.notes.get("unheard", {}).get(name, 0.0) for name in sample.arms.names])
        return 1.0 if flags.all() else self.average.mean(np.where(flags, 1.0, unheard[sample.arm]))

    @cached_property
    def comparable(self) -> Sample:
        """Return the sample, weighted so that each arm's outcomes should match the model's predicted distributions."""
        return replace(self.sample, weight=self.design.identification.comparable_weights(self.sample, self.fitted))

    @cached_property
    def weighting(self) -> Weighting:
        means = self.held.means
        residual = self.held.y - policy.along(means, self.sample.arm)
        return self.design.identification.weighting(self.sample, self.propensities, self.fitted, means, residual)

    def aipw_scores(self, predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
        """Return AIPW scores, as (arms, rows), of a quantity `predicted` under each arm and `realised` under one."""
        return predicted + self.weighting.corrections(realised - policy.along(predicted, self.sample.arm))

    @cached_property
    def scores(self) -> np.ndarray:
        """Return the doubly robust (AIPW) scores of the utility, as (arms, rows)."""
        return self.aipw_scores(self.held.utilities, self.held.realised)

    @cached_property
    def outcome_scores(self) -> np.ndarray:
        return self.aipw_scores(self.held.means, self.held.y)

    @cached_property
    def means(self) -> list[np.ndarray]:
        """Return each outcome's predicted means, as a list of (arms, rows) arrays."""
        return [self.held.means, *(self[Further].means if len(self.sample.outcomes) > 1 else ())]

    @cached_property
    def response_weights(self) -> list[np.ndarray]:
        """Return, for each outcome, each row's inverse probability weight for having it, or zero if it is missing."""
        return [response_weights(self.sample, at) for at in self.sample.outcomes]

    @cached_property
    def scores_by_outcome(self) -> list[np.ndarray]:
        """Return a list of each outcome's AIPW scores, as (arms, rows), starting with the first outcome."""
        further = (self.scores_given(at, self.means[at], y) for at, y in self.sample.outcomes.items() if at)
        return [self.outcome_scores, *further]

    def scores_given(self, outcome: int, predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
        """Return AIPW scores of a quantity observed only in rows with this outcome, weighted for the missing rows."""
        expected = policy.along(predicted, self.sample.arm)
        residual = self.response_weights[outcome] * np.nan_to_num(realised - expected)
        return self.aipw_scores(predicted, expected + residual)

    @cached_property
    def cost_scores(self) -> np.ndarray:
        """Return the AIPW scores of the cost, as (arms, rows). A cost that ignores the outcome needs no correction."""
        return self.aipw_scores(self.held.costs, self.held.realised_cost)

    @cached_property
    def chosen(self) -> np.ndarray:
        """Return the arm that the learned policy gives each row, or the logged decisions if there are any.

        Under a budget, each fold gets its rows' share of what is left after paying for everyone's cheapest arm.
        """
        if self.decided is not None:
            return self.decided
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
        """Return each arm's treat-all policy, as (arms, rows): that arm if the row is eligible, else the reference."""
        return np.stack([self.allowed(np.full(len(self.sample), arm)) for arm in range(len(self.sample.arms))])

    @cached_property
    def rivals(self) -> list[policy.Lottery]:
        """Return the untargeted policies that fit the budget. With a cutoff, the cap is what our policy spends."""
        costs = self.held.costs * self.sample.counts
        cap = policy.along(costs, self.chosen).sum() if self.goal.cutoff else self.goal.budget
        return lotteries.affordable(self.treat_all, costs, self.held.open, cap)

    @cached_property
    def nodes(self) -> list[Nodes]:
        """Return each arm's utility on a grid of quantiles, or an empty list unless the utility is risk-sensitive."""
        tables = zip(self.goal.utilities, self[Risk].nodes, strict=True) if self.goal.weighs_risk else ()
        return [Nodes(utility, self._columns, dict(enumerate(table[:-1])), table[-1]) for utility, table in tables]

    @cached_property
    def model_errors(self) -> list[float]:
        """Return the estimated error of each arm's quantiles, or an empty list unless the utility is risk-sensitive."""
        if not self.nodes:
            return []
        pit = self[Risk].payoff_pit if self[Risk].payoff_pit.size else self[Forecasts].pit
        arms = (self.sample.arm == at for at in range(len(self.nodes)))
        return [model_error(self.comparable[own], pit[:, own]) for own in arms]

    @cached_property
    def valuer(self) -> policy.Valuer:
        """Return the `Valuer` that estimates any policy's mean utility, with its interval."""
        remainders = [nodes.remainders(error) for nodes, error in zip(self.nodes, self.model_errors, strict=True)]
        unseen = self.unseen(self.held.utilities, self.held.realised)
        return policy.Valuer(self.scores, self.average, np.stack(remainders, 1) if remainders else None, unseen)

    @cached_property
    def outcome_valuers(self) -> list[policy.Valuer]:
        """Return a `Valuer` for each outcome, which estimates that outcome's mean under any policy."""
        realised = self.sample.outcomes | {0: self.held.y}
        return [
            policy.Valuer(scores, self.average, None, self.unseen(self.means[at], realised[at]))
            for at, scores in enumerate(self.scores_by_outcome)
        ]

    @cached_property
    def policy_values(self) -> policy.PolicyValues:
        """Return the values of our policy, the treat-all policies and current practice, and our advantage over each."""
        treat_all = dict(zip(self.sample.arms.names, self.treat_all, strict=True))
        return policy.values(self.valuer, self.chosen, treat_all, self.rivals, (self.sample.arm, self.held.realised))

    @cached_property
    def shortfalls(self) -> np.ndarray:
        """Return how far each squared inverse propensity weight falls short of its expectation, as (arms, rows)."""
        return self.design.identification.shortfalls(self.sample, self.propensities)

    def unseen(self, predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
        """Return each score's variance that poor overlap hides: its shortfall times the arm's mean squared residual."""
        weight = self.inverse * self.sample.weight * ~np.isnan(realised)
        squares = self.weighting.noise(np.nan_to_num(realised - policy.along(predicted, self.sample.arm))) ** 2
        return self.shortfalls * (weight @ squares / np.maximum(weight.sum(1), 1e-300))[:, None]

    @cached_property
    def outcome_unseen(self) -> np.ndarray:
        """Return the variance that poor overlap hides in the first outcome's scores, as (arms, rows)."""
        return self.unseen(self.held.means, self.held.y)

    @cached_property
    def offer_scores(self) -> np.ndarray:
        """Return each arm's AIPW utility scores, with the reference arm's score where a row is not eligible."""
        return np.take_along_axis(self.scores, self.treat_all, 0)

    @cached_property
    def rules(self) -> dict[str, np.ndarray]:
        """Return the arm that each of the user's treatment rules gives each row, by the rule's name."""
        return {name: self.allowed(rule.arms(self._columns)) for name, rule in self.goal.rules.items()}

    @cached_property
    def lower_is_better(self) -> bool:
        """Return whether lower outcomes are better, judged by whether utility and outcome residuals move oppositely."""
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
        """Return the position of each arm other than `base`, by the arm's name."""
        return {name: at for at, name in enumerate(self.sample.arms.names) if at != self.base}

    @property
    def base(self) -> int:
        """Return the position of the reference arm, or if there is none, of the first arm that is open to everyone."""
        return self.goal.fallback

    def allowed(self, arms: np.ndarray) -> np.ndarray:
        """Return the policy `arms`, with the reference arm for each row that is not eligible for its given arm."""
        return self.goal.allowed(arms, self.held.open)

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """Concatenate one array from each fold along the rows, and put the rows in the sample's order."""
        return np.concatenate(parts, -1)[..., self._order]

    def table(self) -> pd.DataFrame:
        """Return a table of each row's fold, decision, propensities and AIPW scores, as docs/evaluation.md lists."""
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
    def fitted(self) -> np.ndarray:
        """Return the fold models' held-out propensities, which use the covariates alone, as (arms, rows)."""
        return self.joined([fold.propensities for fold in self.folds])

    @cached_property
    def _entered(self) -> np.ndarray:
        return self.joined([fold.entered for fold in self.folds])

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(np.concatenate([fold.rows for fold in self.folds]))
