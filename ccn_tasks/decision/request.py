"""What a user asks of the scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.goal import Goal
from ccn_tasks.errors import InputError, quote, suggestion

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

    @classmethod
    def of(cls, utility: Any, options: dict[str, Any]) -> "Request":
        """From keyword options. One that is unknown is an error, which offers the nearest."""
        check_names(options, [field.name for field in fields(cls)], "option")
        return cls(utility, **options)

    @property
    def levels(self) -> dict[str, float]:
        """The quantiles, by the start of their columns' names."""
        return {f"q{level:.12g}": float(level) for level in self.quantiles}

    def goal(self, arms: Arms) -> Goal:
        """Check the options, and parse their expressions for these arms."""
        for level in self.quantiles:
            if not 0 < level < 1:
                raise InputError(f"A quantile's level must lie strictly between 0 and 1, but it is {level}.")
        if self.explore is not None and not 0 <= self.explore <= 1:
            raise InputError(f"The share to explore must be from 0 to 1, but it is {self.explore}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"The seed must be from 0 to {2**32 - 1:,}, but it is {self.seed}.")
        if self.reasons not in range(MOST_REASONS + 1):
            raise InputError(f"The number of reasons must be from 0 to {MOST_REASONS}, but it is {self.reasons}.")
        if self.reference is not None:
            arms = replace(arms, reference=arms.index(self.reference))
        goal = Goal.of(arms, self.utility, self.cost, self.budget, eligible=self.eligible, rule=self.rule)
        if len(goal.rules) > 1:
            raise InputError(f"Scores can follow one rule, but there are {len(goal.rules)}. Evaluate compares several.")
        if goal.costs and goal.budget is None and not goal.rules:
            raise InputError('Costs need a budget. To charge a cost without one, put it in the utility: "1: y - 4".')
        return goal


def check_names(given: Iterable[str], known: list[str], kind: str) -> None:
    """Refuse a keyword that is not known, and offer the nearest that is."""
    for name in given:
        if name not in known:
            hint = suggestion(name, known) or f" Choose from {', '.join(known)}."
            raise InputError(f"There is no {kind} {quote(name)}.{hint}")
