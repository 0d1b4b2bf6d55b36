"""The options that a user gives for scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.goal import NEEDS_UTILITY, Goal
from ccn_tasks.decision.policy import Policy, check_names
from ccn_tasks.errors import InputError

MOST_REASONS = 20


@dataclass(frozen=True)
class Request:
    """The options of `decide` and `ccn score`. docs/scoring.md explains each."""

    utility: Any = None
    quantiles: Sequence[float] = ()
    cost: Any = None
    budget: float | None = None
    reference: Any = None
    interval: bool = False
    explore: float | None = None
    seed: int = 0
    id: str | None = None
    eligible: Any = None
    rule: Any = None
    reasons: int = 0
    cutoff: float | None = None
    doses: Any = None
    after: int | None = None

    @classmethod
    def of(cls, utility: Any, options: dict[str, Any]) -> "Request":
        """Return a request from keyword options. An unknown one raises InputError, which suggests the nearest."""
        check_names(options, [field.name for field in fields(cls)], "option")
        return cls(utility, **options)

    @property
    def levels(self) -> dict[str, float]:
        """The quantile levels asked for, keyed by the prefix of their score columns, as in {"q0.9": 0.9}."""
        return {f"q{level:.12g}": float(level) for level in self.quantiles}

    def goal(self, known: Vocabulary, stored: Policy) -> Goal:
        """Check the options, and return the goal parsed from the `stored` policy with these options overriding it."""
        for level in self.quantiles:
            if not 0 < level < 1:
                raise InputError(f"A quantile's level must lie strictly between 0 and 1, but it is {level}.")
        if self.explore is not None and not 0 <= self.explore <= 1:
            raise InputError(f"The share to explore must be from 0 to 1, but it is {self.explore}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"The seed must be from 0 to {2**32 - 1:,}, but it is {self.seed}.")
        if self.reasons not in range(MOST_REASONS + 1):
            raise InputError(f"The number of reasons must be from 0 to {MOST_REASONS}, but it is {self.reasons}.")
        policy = stored.overridden_by(Policy.of(self))
        known = known.at_doses(policy.doses)
        if self.reference is not None:
            known = replace(known, arms=replace(known.arms, reference=known.arms.index(self.reference)))
        goal = policy.goal(known, self.rule).within(known.horizon)
        if known.roles.get("cause") is not None and not (goal.has_utility or goal.rules):
            raise InputError(f"{NEEDS_UTILITY} Give one with --utility, or utility in a study file or in Python.")
        if len(goal.rules) > 1:
            raise InputError(
                f"Scores can follow one rule, but there are {len(goal.rules)}. To compare several, use ccn evaluate."
            )
        return goal

    def check_cost(self, goal: Goal) -> None:
        """Raise InputError if the request gives a cost, but the goal has no budget, cutoff or rule to use it."""
        if not goal.rules:
            Policy.of(self).check_cost(goal)
