"""What the user wants: a utility for each arm, and perhaps costs, a budget, eligibility tests and rules."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps, Ops
from ccn_tasks.data.cells.names import key
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.criteria import Criterion
from ccn_tasks.decision.expressions.horizon import Guarded, beyond, within
from ccn_tasks.decision.expressions.language import (
    QUOTED,
    Expression,
    Inputs,
    Label,
    Node,
    Outcomes,
    column_names,
    each_outcome,
    first_outcome,
)
from ccn_tasks.decision.expressions.rounding import near_best, rounding
from ccn_tasks.decision.expressions.scope import Scope, Vocabulary
from ccn_tasks.decision.rules import TreatmentRule
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.support import Support

EVERY_ARM = "*"
NEEDS_UTILITY = (
    "With competing causes, a choice needs your own utility, since an arm can delay one cause by bringing on another."
)
_NAMED = re.compile(rf"""(?:([^`]+?):)??((?:[^:`"']|{QUOTED})*)""", re.DOTALL)


class Prospects(NamedTuple):
    """Each arm's expected utility, expected cost and eligibility (`open`), each as (arms, rows).

    Pass `open` on to `allocation.choose`, `hull` and `top_two`. Only where an arm is closed may its utility or its
    cost be NaN.
    """

    utilities: np.ndarray
    costs: np.ndarray
    open: np.ndarray


class Observed(NamedTuple):
    """Each row's realised utility and cost, under the arm that it had."""

    utility: np.ndarray
    cost: np.ndarray


@dataclass(frozen=True)
class Goal:
    """The user's utilities, costs, budget, eligibility tests and rules, parsed and matched to the arms.

    `costs` is None if there is no cost, budget or cutoff. `eligible` has the tests of each arm that has any.
    """

    arms: Arms
    utilities: list[Criterion]
    costs: list[Criterion] | None = None
    budget: float | None = None
    eligible: dict[int, list[Criterion]] = field(default_factory=dict)
    rules: dict[str, TreatmentRule] = field(default_factory=dict)
    cutoff: float | None = None  # the price of a unit of cost, in utility
    has_utility: bool = False  # whether the user gave one. If not, it is the outcome itself

    @classmethod
    def of(
        cls,
        known: Vocabulary | Arms,
        utility: Any = None,
        cost: Any = None,
        budget: float | None = None,
        *,
        eligible: Any = None,
        rule: Any = None,
        cutoff: float | None = None,
    ) -> "Goal":
        """Parse the user's utilities, costs, eligibility tests and rules into a goal for the `known` arms.

        Each of `utility`, `cost`, `eligible` and `rule` is an expression, a mapping, or a list of `[NAME:]EXPR`. An
        arm's default utility is `y`. Its default cost is 1, or 0 for the reference. A cost that names no arm applies to
        every arm but the reference, or to every dose.
        """
        for name, limit in (("budget", budget), ("cutoff", cutoff)):
            if limit is not None and not 0 <= limit < math.inf:
                raise InputError(f"A {name} must be a finite number, zero or more, but it is {limit}.")
        if budget is not None and cutoff is not None:
            raise InputError("Give a budget or a cutoff, but not both. A cutoff is a budget's shadow price.")
        known = Vocabulary(known) if isinstance(known, Arms) else known
        arms = known.arms
        texts: dict[str, tuple[str, ...]] = {}
        for column, compared in columns_used(utility, cost, eligible, rule=rule).items():
            texts[key(column)] = (*texts.get(key(column), ()), *compared)
        scopes = [Scope(known, texts, at) for at in range(len(arms))]
        own, shared = _resolve(arms, utility, "y")
        utilities = [Criterion(own.get(at, shared), scope) for at, scope in enumerate(scopes)]
        is_priced = budget is not None or cutoff is not None or by_arm(cost)
        costs = _costs(arms, cost, scopes) if is_priced else None
        rules = {name: TreatmentRule(text, arms, Scope(known, texts)) for name, text in _rule_texts(rule).items()}
        return cls(arms, utilities, costs, budget, _tests(arms, eligible, scopes), rules, cutoff, bool(by_arm(utility)))

    def within(self, horizon: float | None) -> "Goal":
        """Return a goal that raises an error where it depends on event times past `horizon`, if that is not None."""
        if horizon is None:
            return self
        return replace(
            self,
            utilities=[within(each, horizon) for each in self.utilities],
            costs=self.costs and [within(each, horizon) for each in self.costs],
            eligible={at: [within(t, horizon, is_test=True) for t in tests] for at, tests in self.eligible.items()},
        )

    @property
    def criteria(self) -> list[Criterion]:
        """Every utility, cost and eligibility test."""
        return [*self.utilities, *(self.costs or []), *(test for tests in self.eligible.values() for test in tests)]

    @property
    def outcomes(self) -> list[int]:
        """The indices of the outcomes needed to value a row: the first, and any that a utility or a cost reads."""
        return sorted({0}.union(*(each.outcomes for each in (*self.utilities, *(self.costs or [])))))

    @property
    def weighs_risk(self) -> bool:
        """Whether any utility uses a statistic such as `std` or `cvar`, which a single observed outcome cannot give."""
        return any(utility.statistics for utility in self.utilities)

    @property
    def compilable(self) -> bool:
        """Whether the goal can be compiled to ONNX: every criterion is an expression, not a Python function."""
        return all(isinstance(each.payoff, Node) for each in self.criteria)

    @cached_property
    def inputs(self) -> list[str | Label]:
        """The column names and category tests that the goal's expressions read, as keys for `Columns`."""
        readers: list[Criterion | TreatmentRule] = [*self.criteria, *self.rules.values()]
        return sorted({name for each in readers for name in each.inputs}, key=str)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the goal reads."""
        return column_names(self.inputs)

    @property
    def labels(self) -> list[Label]:
        """The category tests, such as `region == "EU"`, in the goal's expressions, except tests for empty cells."""
        trees = [each.payoff for each in self.criteria] + [rule.expression.tree for rule in self.rules.values()]
        inputs = (each for tree in trees if isinstance(tree, Node) for each in tree.inputs)
        return [each for each in inputs if isinstance(each, Label) and not each.asks_if_empty]

    @property
    def fallback(self) -> int:
        """The index of the default arm: the reference, or else the first arm that has no eligibility test."""
        always = (at for at in range(len(self.arms)) if at not in self.eligible)
        return next(always) if self.arms.reference is None else self.arms.reference

    def opened(self, xp: Ops[A], passed: A) -> A:
        """Return the (arms, rows) mask `passed`, with the `fallback` arm opened for rows that are eligible for none."""
        if self.fallback not in self.eligible:
            return passed
        none = xp.sum(xp.double(passed), 0)[None] <= 0.0
        return passed | (xp.double(none) * np.eye(len(self.arms))[:, [self.fallback]] > 0.0)

    def refuse_budget(self, scorer: str) -> None:
        """Raise InputError if there is a budget to share out, which `scorer` (a name) cannot do across its calls."""
        if self.budget is not None and not self.rules:
            raise InputError(
                f"The policy has a budget, which {scorer} cannot share out, since it sees each person alone. Score a "
                "cohort with the budget, and give the cutoff that the run reports. For no limit, give a cutoff of 0."
            )

    def describe(self) -> dict[str, Any]:
        """Return the goal as a dict of text by arm name, for metrics and for an ONNX graph's metadata."""
        names = self.arms.names
        costs = self.costs and dict(zip(names, map(str, self.costs), strict=True))
        described: dict[str, Any] = {
            "utility": dict(zip(names, map(str, self.utilities), strict=True)),
            "cost": costs,
            "budget": self.budget,
        }
        if self.cutoff is not None:
            described["cutoff"] = self.cutoff
        if self.eligible:
            described["eligible"] = {names[at]: list(map(str, tests)) for at, tests in self.eligible.items()}
        if self.rules:
            described["rule"] = {name: str(rule) for name, rule in self.rules.items()}
        return described

    def prospects(self, outcomes: list[Distribution], columns: Columns) -> Prospects:
        """Return the result of `as_computed`, with utilities within rounding of a row's best made equal to it."""
        prospects = self.as_computed(outcomes, columns)
        supports = [margin.support for margin in outcomes[0].margins]
        errors = self.roundings(NUMPY, prospects.utilities, means_of(outcomes), supports, columns)
        return prospects._replace(utilities=tied(prospects, errors))

    def roundings(
        self, xp: InferenceOps[A], utilities: Any, means: Any, supports: Sequence[Support], columns: Inputs
    ) -> list[A]:
        """Return the estimated rounding error of each arm's utility. `means` is indexed by outcome, then by arm."""
        with np.errstate(all="ignore"):
            return [
                rounding(xp, each.payoff, utilities[at], [mean[at] for mean in means], supports, columns)
                for at, each in enumerate(self.utilities)
            ]

    def as_computed(self, outcomes: list[Distribution], columns: Columns) -> Prospects:
        """Return each arm's expected utility, expected cost and eligibility, from the arms' distributions.

        With no costs, the reference arm costs 0 and the others 1. An eligibility test that is unknown because of an
        empty cell fails. The result goes through `check`, and near ties are left as they are.
        """
        open = np.ones((len(outcomes), len(columns.positions)), bool)
        for at, tests in self.eligible.items():
            for test in tests:
                open[at] &= np.abs(_value(test, outcomes[at], columns)) > 0
        utilities = self.unchecked(outcomes, columns)
        if self.costs:
            costs = np.stack([_value(*pair, columns) for pair in zip(self.costs, outcomes, strict=True)])
        else:
            costs = self.unit_costs(len(columns.positions))
        self.check(prospects := Prospects(utilities, costs, self.opened(NUMPY, open)), columns)
        return prospects

    def unchecked(self, outcomes: list[Distribution], columns: Columns) -> np.ndarray:
        """Return the expected utilities as (arms, rows), without checking that they are finite."""
        return np.stack([_value(*pair, columns) for pair in zip(self.utilities, outcomes, strict=True)])

    def observed(self, outcomes: list[Distribution], arm: np.ndarray, y: Outcomes, columns: Columns) -> Observed:
        """Return each row's realised utility and cost under the arm that it had. `y` may hold several values a row.

        For a criterion that is not a mean, this is the predicted criterion plus its influence function at the
        outcome. So `predicted + inverse_weight * (observed - predicted)` is a valid score of any criterion, though
        for those the model's error counts to second order even where the propensity is right.
        """

        def under_own_arm(criteria: list[Criterion], kind: str) -> np.ndarray:
            every = np.zeros((len(outcomes), *first_outcome(y).shape))
            for at, (criterion, outcome) in enumerate(zip(criteria, outcomes, strict=True)):
                for rows in outcome.blocks(criterion.work if criterion.statistics else 1):
                    own = each_outcome(y, itemgetter((..., rows)))
                    with np.errstate(all="ignore"):
                        values = criterion.observed(outcome[rows].law, own, columns.part(rows))
                    every[at, ..., rows] = np.where(arm[rows] == at, values, 0)
            faults = np.any(~np.isfinite(every), axis=tuple(range(1, every.ndim - 1)))
            self._need_finite(criteria, kind, faults, columns)
            return every.sum(0)

        cost = under_own_arm(self.costs, "cost") if self.costs else (arm != self.arms.reference).astype(np.float64)
        return Observed(under_own_arm(self.utilities, "utility"), cost)

    def allowed(self, chosen: np.ndarray, open: np.ndarray) -> np.ndarray:
        """Return each row's `chosen` arm, or the `fallback` arm where the chosen one is not open to the row."""
        return np.where(open[chosen, np.arange(len(chosen))], chosen, self.fallback)

    def expectations(self, outcomes: list[Distribution], columns: Columns, *, members: bool = False) -> np.ndarray:
        """Return the expected utilities as (arms, rows), or for each ensemble member as (arms, members, rows)."""
        if not members:
            return self.as_computed(outcomes, columns).utilities
        return np.array(
            [
                [_value(utility, outcome.member(at), columns) for at in range(len(outcome.share))]
                for utility, outcome in zip(self.utilities, outcomes, strict=True)
            ]
        )

    def realised(self, arm: np.ndarray, y: Outcomes, columns: Columns) -> np.ndarray:
        """Return the utility of each row's outcome, taken as certain. Unlike `observed`, it ignores risk terms."""
        with np.errstate(all="ignore"):
            every = np.stack([np.where(arm == at, u.sure(y, columns), 0) for at, u in enumerate(self.utilities)])
        self._need_finite(self.utilities, "utility", ~np.isfinite(every), columns)
        return every.sum(0)

    def prices(self, columns: Columns) -> np.ndarray:
        """Return the costs that need no model, as (arms, rows), with 0 for a cost that depends on the outcome."""
        prices = self.unit_costs(len(columns.positions)).copy()
        for at, cost in enumerate(self.costs or []):
            with np.errstate(all="ignore"):
                prices[at] = 0.0 if cost.has_y else cost.sure(None, columns)
        open = np.array([[at not in self.eligible] for at in range(len(prices))])
        self.check(Prospects(np.zeros_like(prices), prices, open), columns)
        return np.nan_to_num(prices)

    def unit_costs(self, rows: int) -> np.ndarray:
        """Return the default costs, as (arms, rows): 0 for the reference arm, and 1 for any other."""
        paid = [[float(at != self.arms.reference)] for at in range(len(self.arms))]
        return np.broadcast_to(paid, (len(self.arms), rows))

    def check(self, prospects: Prospects, columns: Columns) -> None:
        """Raise InputError if an open arm's utility or cost is not finite, or if its cost is negative."""
        self._need_finite(self.utilities, "utility", ~np.isfinite(prospects.utilities) & prospects.open, columns)
        if self.costs:
            self._need_finite(self.costs, "cost", ~np.isfinite(prospects.costs) & prospects.open, columns)
            negative = (prospects.costs < 0) & prospects.open
            for name, cost, bad in zip(self.arms.names, self.costs, negative, strict=True):
                if bad.any():
                    raise InputError(
                        f"The cost {quote(cost)} must be finite and not negative, but is not so in "
                        f"{columns.row(int(bad.argmax()))} for arm {quote(name)}."
                    )

    def _need_finite(self, criteria: list[Criterion], kind: str, faults: np.ndarray, columns: Columns) -> None:
        for name, criterion, bad in zip(self.arms.names, criteria, faults, strict=True):
            if bad.any():
                at = int(bad.argmax())
                why = "it is undefined at outcomes that may occur" if criterion.has_y else "it is undefined there"
                if gap := columns.gap(criterion.inputs, at):
                    why = f"column {quote(gap)} is empty there"
                elif isinstance(criterion, Guarded):
                    why = beyond(criterion.horizon)
                elif any(level.is_personal for each in criterion.statistics for level in each.args[1:]):
                    why += ", or a level is not between 0 and 1"
                raise InputError(
                    f"The {kind} {quote(criterion)} must be finite, but for arm {quote(name)} in "
                    f"{columns.row(at)} it is not: {why}."
                )


def tied(prospects: Prospects, errors: Sequence[np.ndarray]) -> np.ndarray:
    """Return the utilities, with those within rounding `errors` of a row's best open arm set equal to that best."""
    offered = np.where(prospects.open, prospects.utilities, -np.inf)
    return np.where(near_best(NUMPY, list(offered), errors), offered.max(0), prospects.utilities)


def means_of(outcomes: list[Distribution]) -> np.ndarray:
    """Return the mean of each outcome under each arm, as (outcomes, arms, rows), from the arms' distributions."""
    return np.stack([[margin.mean() for margin in outcome.margins] for outcome in outcomes], 1)


def by_arm(given: Any) -> dict[Any, Any]:
    """Return a dict of expressions by arm ("*" for all), from one expression, a mapping, or a list of `[ARM:]EXPR`."""
    expressions: dict[Any, Any] = {}
    for arm, expression in entries(given):
        if arm in expressions:
            raise InputError(
                f"There are two expressions for {'all arms' if arm == EVERY_ARM else quote(arm)}. Give one."
            )
        expressions[arm] = expression
    return expressions


def columns_used(*given: Any, rule: Any = None) -> dict[str, tuple[str, ...]]:
    """Return the columns that these expressions name, each with the categories that it is compared with.

    The arguments are utilities, costs, eligibility tests or rules. Raise InputError if one cannot be parsed.
    """
    texts = [entry for one in (*given, rule) for _, entry in entries(one) if isinstance(entry, str)]
    inputs = {each for text in texts for each in Expression(text, gives_arm=True).tree.inputs}
    labels = sorted(each for each in inputs if isinstance(each, Label) and not each.asks_if_empty)
    return {name: tuple(each.text for each in labels if each.column == name) for name in column_names(inputs)}


def _value(criterion: Criterion, outcome: Distribution, columns: Columns) -> np.ndarray:
    blocks = list(outcome.blocks(criterion.work))
    with np.errstate(all="ignore"):
        if len(blocks) == 1:
            return criterion.value(outcome.law, columns)[0]
        return np.concatenate([criterion.value(outcome[rows].law, columns.part(rows))[0] for rows in blocks])


def entries(given: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (arm or name, expression) pairs from any form that `Goal.of` takes. "*" means that none was named.

    Empty text yields nothing.
    """
    if given is None or isinstance(given, Mapping):
        for name, each in (given or {}).items():
            yield from ((name, entry) for entry in (each if isinstance(each, list) else [each]))
        return
    for entry in given if isinstance(given, list | tuple) else [given]:
        named = _NAMED.fullmatch(entry) if isinstance(entry, str) else None
        if entry != "":
            yield (named[1].strip(), named[2]) if named and named[1] else (EVERY_ARM, entry)


def _resolve(arms: Arms, given: Any, default: str) -> tuple[dict[int, Any], Any]:
    """Return the expressions given for particular arms, by arm index, and the expression for all other arms."""
    expressions = by_arm(given)
    shared = expressions.pop(EVERY_ARM, default)
    own = {arms.index(arm): expression for arm, expression in expressions.items()}
    if len(own) < len(expressions):
        raise InputError("There are two expressions for one arm, under different spellings of its name. Give one.")
    return own, shared


def _costs(arms: Arms, given: Any, scopes: list[Scope]) -> list[Criterion]:
    own, shared = _resolve(arms, given, "1")
    if len(own) < len(arms) and (arms.is_reference_free or EVERY_ARM not in by_arm(given)):
        own.setdefault(arms.need_reference("A budget"), "0")
    return [Criterion(own.get(at, shared), scope) for at, scope in enumerate(scopes)]


def _tests(arms: Arms, given: Any, scopes: list[Scope]) -> dict[int, list[Criterion]]:
    """Return the eligibility tests by arm index. An arm must pass all of its tests.

    A test that names no arm applies to every arm but the reference, and to the reference too if it reads the dose.
    """
    tests: dict[int, list[Criterion]] = {}
    for arm, entry in entries(given):
        if arm == EVERY_ARM:
            reference = arms.need_reference("An eligibility test for all arms")
            limits_dose = any(map(scopes[reference].is_dose, columns_used(entry)))
            tested = [at for at in range(len(arms)) if at != reference or limits_dose]
        elif (tested := [arms.index(arm)]) == [arms.reference]:
            raise InputError(f"The reference arm {quote(arm)} is always open, so it can have no eligibility test.")
        for at in tested:
            tests.setdefault(at, []).append(_test(entry, scopes[at]))
    if len(tests) == len(arms) and arms.reference is None:
        raise InputError("One arm must always be open, but every arm has an eligibility test.")
    return tests


def _test(given: Any, scope: Scope) -> Criterion:
    test = Criterion(given, scope)
    if test.has_y and not test.statistics:
        raise InputError(
            f"An eligibility test must be an expression that is known before the outcome, but {quote(test)} is "
            'not. Put the outcome inside a statistic, such as "prob(y < 60) < 0.05".'
        )
    if isinstance(test.payoff, Node) and test.payoff in test.statistics:
        raise InputError(
            f'The eligibility test {quote(test)} is a number, but must be a comparison, as in "prob(y < 60) < 0.05".'
        )
    return test


def _rule_texts(given: Any) -> dict[str, str]:
    texts: dict[str, str] = {}
    for name, entry in entries(given):
        if callable(entry):
            raise InputError("A rule must be an expression or a column's name, but this one is a Python function.")
        name = "rule" if name == EVERY_ARM else str(name)
        if name in texts:
            raise InputError(f'There are two rules called {quote(name)}. Name each, as in "today: EXPR".')
        texts[name] = str(entry)
    return texts
