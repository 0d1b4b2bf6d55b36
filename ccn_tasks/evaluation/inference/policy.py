"""Policy values by doubly robust augmented inverse propensity weighting, AIPW (Robins, Rotnitzky and Zhao, 1994)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd

from ccn_tasks.intervals import Averager, Interval


def along(scores: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return each row's entry for its `chosen` arm, from an array of (arms, rows)."""
    return scores[chosen, np.arange(len(chosen))]


class Lottery(NamedTuple):
    """An untargeted policy. Each row gets its arm in `won` with probability `share`, and otherwise that in `lost`.

    `arm` is the one that `won` offers. With a share of 1, this is that arm's treat-all policy.
    """

    won: np.ndarray
    lost: np.ndarray
    share: float
    arm: int

    @property
    def is_treat_all(self) -> bool:
        """Return whether this is a treat-all policy, which gives `won` to every row with certainty."""
        return self.share == 1


@dataclass(frozen=True)
class Valuer:
    """Estimates of policies' values, and of their differences, with intervals. Indexing selects rows.

    Here a policy is each row's probability of each arm, as (arms, rows) like the AIPW `scores`. `remainders` is how
    far below and above its score's mean each utility may lie, as (2, arms, rows). It is None for a mean.
    `unseen` is the variance of each score that poor overlap hides.
    """

    scores: np.ndarray
    average: Averager
    remainders: np.ndarray | None = None
    unseen: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> "Valuer":
        remainders = None if self.remainders is None else self.remainders[..., rows]
        unseen = None if self.unseen is None else self.unseen[:, rows]
        return Valuer(self.scores[:, rows], self.average[rows], remainders, unseen)

    def everyone(self, arm: int) -> np.ndarray:
        """Return the one-hot (arms, rows) policy that gives every row this arm, whether or not it is eligible."""
        return self.giving(np.full(self.scores.shape[1], arm))

    def giving(self, arms: np.ndarray) -> np.ndarray:
        """Return the one-hot (arms, rows) policy that gives each row its entry of `arms`."""
        return (arms == np.arange(len(self.scores))[:, None]).astype(float)

    def drawing(self, lottery: Lottery) -> np.ndarray:
        """Return each row's probability of each arm under a lottery, as (arms, rows)."""
        lost = self.giving(lottery.lost)
        return lost + lottery.share * (self.giving(lottery.won) - lost)

    def interval(self, policy: np.ndarray) -> Interval:
        """Return the estimated value, with its interval, of a policy or of the difference between two policies."""
        return self.widened(self.average.interval((policy * self.scores).sum(0)), policy)

    def over_practice(self, policy: np.ndarray, arm: np.ndarray, realised: np.ndarray) -> Interval:
        """Return a policy's value less that of current practice, in which rows had `arm` and the utility `realised`."""
        interval = self._with_unseen(self.average.interval((policy * self.scores).sum(0) - realised), policy)
        return self._with_remainders(interval, policy - self.giving(arm))

    def practice(self, arm: np.ndarray, realised: np.ndarray) -> Interval:
        """Return the value of current practice: the mean `realised` utility, which needs no propensity weights."""
        return self._with_remainders(self.average.interval(realised), self.giving(arm))

    def widened(self, interval: Interval, policy: np.ndarray) -> Interval:
        """Return a policy's `interval`, widened for the variance that poor overlap hides and for the `remainders`."""
        return self._with_remainders(self._with_unseen(interval, policy), policy)

    def _with_unseen(self, interval: Interval, policy: np.ndarray) -> Interval:
        return interval if self.unseen is None else self.average.widened(interval, (policy**2 * self.unseen).sum(0))

    def _with_remainders(self, interval: Interval, policy: np.ndarray) -> Interval:
        if self.remainders is None:
            return interval
        reach = np.maximum(policy, 0) * self.remainders + np.maximum(-policy, 0) * self.remainders[::-1]
        below, above = map(self.average.mean, reach.sum(1))
        return interval | {"low": interval["low"] - below, "high": interval["high"] + above}

    def shares(self, policy: np.ndarray, names: list[str]) -> dict[str, float]:
        """Return the share of people to whom a policy gives each arm, by the arm's name."""
        return {
            name: 1.0 if row.min() == 1 else self.average.mean(row) for name, row in zip(names, policy, strict=True)
        }


def best_rival(valuer: Valuer, rivals: Sequence[Lottery]) -> Lottery:
    """Return the rival lottery that has the highest estimated value."""
    return max(rivals, key=lambda rival: valuer.average.mean((valuer.drawing(rival) * valuer.scores).sum(0)))


class Advantage(Interval):
    over: str  # the arm that the rival gives, or pays for


class AtRandom(TypedDict):
    value: Interval
    advantage: Interval
    assigned: dict[str, float]


class PolicyValues(TypedDict):
    policy_value: Interval
    advantage: Advantage
    at_random: AtRandom | None
    treat_all: dict[str, Interval]
    over_budget: list[str]
    advantage_over: dict[str, Interval]
    current_practice: Interval
    advantage_over_current_practice: Interval
    assigned: dict[str, float]


def values(
    valuer: Valuer,
    chosen: np.ndarray,
    treat_all: Mapping[str, np.ndarray],
    rivals: Sequence[Lottery],
    practice: tuple[np.ndarray, np.ndarray],
) -> PolicyValues:
    """Return the values of the `chosen` arms, each treat-all policy and current practice, and their differences.

    The advantage is over the best of the `rivals`. `practice` is the arm and the utility that each row had.
    """
    names = list(treat_all)
    arm, realised = practice
    ours = valuer.giving(chosen)
    best = best_rival(valuer, rivals)
    drawn = valuer.drawing(best)
    lead = valuer.interval(ours - drawn)
    # Which rival is best is itself uncertain, so the advantage's limits are the least over all of them.
    leads = [valuer.interval(ours - valuer.drawing(rival)) for rival in rivals]
    low, high = (min(each[end] for each in leads) for end in ("low", "high"))
    at_random = AtRandom(value=valuer.interval(drawn), advantage=lead, assigned=valuer.shares(drawn, names))
    affordable = {rival.arm for rival in rivals if rival.is_treat_all}
    return {
        "policy_value": valuer.interval(ours),
        "advantage": {**lead, "low": low, "high": high, "over": names[best.arm]},
        "at_random": None if best.is_treat_all else at_random,
        "treat_all": {name: valuer.interval(valuer.giving(arms)) for name, arms in treat_all.items()},
        "over_budget": [name for at, name in enumerate(names) if at not in affordable],
        "advantage_over": {name: valuer.interval(ours - valuer.giving(arms)) for name, arms in treat_all.items()},
        "current_practice": valuer.practice(arm, realised),
        "advantage_over_current_practice": valuer.over_practice(ours, arm, realised),
        "assigned": valuer.shares(ours, names),
    }


def show(value: Any) -> str:
    """Format a value for the report: a number to about four digits, a date without its time, or "unknown"."""
    if value is None or value != value:
        return "unknown"
    if isinstance(value, pd.Timestamp):
        return str(value.date())
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    return str(value)
