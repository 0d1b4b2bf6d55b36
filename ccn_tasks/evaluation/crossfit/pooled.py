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
    """Arrays are (rows,) or (arms, rows), in the sample's order. A policy is an array of each row's arm.

    Indexing by a kind of measure gives it for all the rows.
    """

    seen: Sample  # the rows that are judged, as the table has them
    goal: Goal
    folds: list[Fold]
    subgroups: Sequence[str] = ()  # the columns that the user named
    decided: np.ndarray | None = None  # the policy's arms, if they were logged when the rows were scored
    _measures: dict[type[Measure], Measure] = field(default_factory=dict)

    @classmethod
    def of(cls, sample: Sample, goal: Goal, folds: list[Fold], subgroups: Sequence[str] = ()) -> "Pooled":
        """From the whole sample. The rows that lack the goal's outcomes go, and doses become the goal's arms."""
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
        """Each row has its outcomes under its very arm, and stands also for those like it who never entered."""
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
        """Given all that the design knows. Those that were estimated are of the people who entered, until corrected."""
        _, response, identification = self.design
        propensities = identification.propensities(self.sample, self.fitted)
        return propensities if identification.knows_propensities else response.at_start(propensities, self._entered)

    @cached_property
    def inverse(self) -> np.ndarray:
        """The inverse propensity weights."""
        return self.design.identification.inverse_weights(self.sample, self.propensities)

    @cached_property
    def floors(self) -> np.ndarray:
        """(arms, 1): the propensity below which a weight stops growing."""
        return self.design.identification.floors(self.sample)

    @cached_property
    def reachable(self) -> np.ndarray:
        """Whether each row had a chance of each arm."""
        return self.design.identification.reachable(self.sample, self.propensities)

    @cached_property
    def no_overlap(self) -> float:
        """The share of people who had next to no chance of some arm."""
        return self.share_with_dropouts(np.any(~self.reachable, axis=0))

    def share_with_dropouts(self, flags: np.ndarray) -> float:
        """The share of people who are flagged, or who dropped out and have nobody like them to stand for them."""
        sample = self.sample
        unheard = np.array([sample.notes.get("unheard", {}).get(name, 0.0) for name in sample.arms.names])
        return 1.0 if flags.all() else self.average.mean(np.where(flags, 1.0, unheard[sample.arm]))

    @cached_property
    def comparable(self) -> Sample:
        """The sample, weighted so that the rows of each arm should follow the model's distributions."""
        return replace(self.sample, weight=self.design.identification.comparable_weights(self.sample, self.fitted))

    @cached_property
    def weighting(self) -> Weighting:
        return self.design.identification.weighting(self.sample, self.propensities, self.fitted)

    def aipw_scores(self, predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
        """Doubly robust scores of anything that was `predicted` under each arm, and `realised` under one."""
        return predicted + self.weighting.corrections(realised - policy.along(predicted, self.sample.arm))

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
        return [self.held.means, *(self[Further].means if len(self.sample.outcomes) > 1 else ())]

    @cached_property
    def response_weights(self) -> list[np.ndarray]:
        """For each outcome, how many rows each stands for: zero if it lacks that outcome."""
        return [response_weights(self.sample, at) for at in self.sample.outcomes]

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
        tables = zip(self.goal.utilities, self[Risk].nodes, strict=True) if self.goal.weighs_risk else ()
        return [Nodes(utility, self._columns, dict(enumerate(table[:-1])), table[-1]) for utility, table in tables]

    @cached_property
    def model_errors(self) -> list[float]:
        """For each arm, if the utility weighs risk."""
        if not self.nodes:
            return []
        pit = self[Risk].payoff_pit if self[Risk].payoff_pit.size else self[Forecasts].pit
        arms = (self.sample.arm == at for at in range(len(self.nodes)))
        return [model_error(self.comparable[own], pit[:, own]) for own in arms]

    @cached_property
    def valuer(self) -> policy.Valuer:
        """Gives the intervals of policies' utilities."""
        remainders = [nodes.remainders(error) for nodes, error in zip(self.nodes, self.model_errors, strict=True)]
        unseen = self.unseen(self.held.utilities, self.held.realised)
        return policy.Valuer(self.scores, self.average, np.stack(remainders, 1) if remainders else None, unseen)

    @cached_property
    def outcome_valuers(self) -> list[policy.Valuer]:
        """For each outcome, what gives the intervals of its mean under policies."""
        realised = self.sample.outcomes | {0: self.held.y}
        return [
            policy.Valuer(scores, self.average, None, self.unseen(self.means[at], realised[at]))
            for at, scores in enumerate(self.scores_by_outcome)
        ]

    @cached_property
    def policy_values(self) -> policy.PolicyValues:
        """The values of our policy, the treat-all policies and current practice, and our advantage over each."""
        treat_all = dict(zip(self.sample.arms.names, self.treat_all, strict=True))
        return policy.values(self.valuer, self.chosen, treat_all, self.rivals, (self.sample.arm, self.held.realised))

    @cached_property
    def shortfalls(self) -> np.ndarray:
        """Of the squared weights, as `Identification.shortfalls` explains."""
        return self.design.identification.shortfalls(self.sample, self.propensities)

    def unseen(self, predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
        """The variance of each score that poor overlap hides: its shortfall, times that arm's mean squared residual."""
        weight = self.inverse * self.sample.weight * ~np.isnan(realised)
        squares = self.weighting.noise(np.nan_to_num(realised - policy.along(predicted, self.sample.arm))) ** 2
        return self.shortfalls * (weight @ squares / np.maximum(weight.sum(1), 1e-300))[:, None]

    @cached_property
    def outcome_unseen(self) -> np.ndarray:
        """`unseen`, for the first outcome."""
        return self.unseen(self.held.means, self.held.y)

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
    def fitted(self) -> np.ndarray:
        """The models' own propensities, which read the covariates alone."""
        return self.joined([fold.propensities for fold in self.folds])

    @cached_property
    def _entered(self) -> np.ndarray:
        return self.joined([fold.entered for fold in self.folds])

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(np.concatenate([fold.rows for fold in self.folds]))
