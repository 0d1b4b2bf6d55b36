"""A study's rows, checked and typed: what every later step starts from."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells.names import key
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.arms import Arms, check_sizes
from ccn_tasks.data.study.dropout import weigh_dropout
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.errors import InputError, cell, listing, quote

_VECTORS = ("arm", "y", "weight", "key", "event", "entry", "stands_for", "dose")  # with one value for each row
_TABLES = {"propensity": "p:", "further": "y:"}  # those that hold several, and how their columns start in a file


@dataclass(frozen=True)
class Sample:
    """The rows that have an arm and an outcome, weighted to stand also for those whose outcome is missing.

    `arm` holds positions in `arms`. `key` is a hash of each row's cluster or id, which decides its side of every split.
    `propensity` is (rows, arms), and NaN where it is not known. `personal` holds the columns that utilities and costs
    refer to. With an `event`, y is a time that is right-censored where that is false, and the model speaks of it only
    up to the `horizon`. `entry` is when each row's follow-up began, if any began late. Where rows were left out,
    `stands_for` is how many of the table's rows each of these counts as, apart from its weight. `notes` records what
    was left out and why, and goes into the bundle's manifest.

    With several outcomes, y is the first and the rest are `further`, as (rows, outcomes - 1). Each row has at least
    one, and NaN for the others. `margin` and `having` give samples with no such gaps.

    Where the treatment is an amount, `dose` holds it. The arms are then typical doses, and a row's is its nearest.
    """

    covariates: pd.DataFrame
    arm: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    key: np.ndarray
    propensity: np.ndarray | None
    personal: pd.DataFrame
    arms: Arms
    roles: Roles
    notes: dict[str, Any] = field(default_factory=dict)
    event: np.ndarray | None = None
    horizon: float | None = None
    stands_for: np.ndarray | None = None
    further: np.ndarray | None = None
    dose: np.ndarray | None = None
    entry: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        arrays = {name: part[rows] for name in (*_VECTORS, *_TABLES) if (part := getattr(self, name)) is not None}
        return replace(self, covariates=self.covariates.iloc[rows], personal=self.personal.iloc[rows], **arrays)

    @property
    def units(self) -> np.ndarray | None:
        """The keys, where rows that share one belong together."""
        return self.key if self.roles.cluster or self.roles.id or self.notes.get("copies") else None

    @property
    def counts(self) -> np.ndarray:
        """How many of the table's rows each row counts as in a budget, which is for the whole table."""
        return np.ones(len(self)) if self.stands_for is None else self.stands_for

    @property
    def levels(self) -> dict[str, list[str]]:
        """Each covariate's categories, by the key of its name."""
        return {
            key(name): list(each.cat.categories) for name, each in self.covariates.select_dtypes("category").items()
        }

    @property
    def outcomes(self) -> dict[int, np.ndarray]:
        """Each outcome's values, by its position."""
        return dict(enumerate([self.y, *([] if self.further is None else self.further.T)]))

    @property
    def taken(self) -> np.ndarray:
        """Where the arm is an offer, whether each row took the treatment. That is the last outcome."""
        assert self.roles.received and self.further is not None
        return self.further[:, -1]

    @property
    def near(self) -> np.ndarray:
        """Whether each row speaks for its arm. One whose dose is far from that arm's does not."""
        if self.dose is None or self.arms.doses is None:
            return np.ones(len(self), bool)
        return self.arms.doses.are_near(self.dose, np.array(self.arms.values)[self.arm])

    def under(self, arms: Arms) -> "Sample":
        """With other doses for its arms. What the notes count by arm is shared out as that arm's rows are."""
        if self.dose is None or arms == self.arms:
            return self
        arm = arms.nearest(self.dose)
        counts = np.zeros((len(arms), len(self.arms)))
        np.add.at(counts, (arm, self.arm), 1)
        left_out = self.notes["left_out"]
        lost = (counts / counts.sum(0)) @ list(left_out["no_outcome"].values())
        lost = np.diff(lost.cumsum().round(), prepend=0).astype(int)
        notes = {"left_out": left_out | {"no_outcome": dict(zip(arms.names, lost.tolist(), strict=True))}}
        if unheard := self.notes.get("unheard"):
            shares = counts @ list(unheard.values()) / counts.sum(1).clip(1)
            notes["unheard"] = dict(zip(arms.names, shares.tolist(), strict=True))
        return replace(self, arm=arm, arms=arms, notes=self.notes | notes)

    def has(self, outcomes: Collection[int]) -> np.ndarray:
        """Whether each row has all the outcomes at these positions."""
        return ~np.isnan(np.sum([self.outcomes[at] for at in outcomes], 0))

    def having(self, outcomes: Collection[int]) -> "Sample":
        """The rows that have all these outcomes, weighted to stand for the rest too."""
        known = self.has(outcomes)
        if known.all():
            return self
        kept = standing_for_all(self, known, self.counts.sum())
        left_out = self.notes["left_out"]
        lost = np.bincount(self.arm[~known], minlength=len(self.arms)).tolist()
        by_arm = {name: left_out["no_outcome"][name] + count for name, count in zip(self.arms.names, lost, strict=True)}
        notes = kept.notes | {"left_out": left_out | {"no_outcome": by_arm}}
        return replace(kept, weight=kept.weight / kept.weight.mean(), notes=notes)

    def margin(self, outcome: int) -> "Sample":
        """The study of one of the outcomes alone, on the rows that have it."""
        return self if self.further is None else alone(self, outcome).having([0])

    def training_rows(self, held: np.ndarray) -> "Sample":
        """The other rows, for a model of the `held` ones. Those are in new clusters, so it is not told the cluster."""
        rest = self[~held]
        covariates = rest.covariates.drop(columns=self.roles.cluster or [], errors="ignore")
        return replace(rest, covariates=covariates) if covariates.shape[1] else rest

    def check_sizes(self, least: int) -> None:
        """Refuse an arm with fewer rows than `least`, and an outcome that is constant."""
        for at, name in enumerate(self.roles.outcomes):
            self.check_rows([at], least)
            y = self.outcomes[at][self.has([at])]
            if np.ptp(y) == 0:
                raise InputError(f"The outcome {quote(name)} must vary, but it is the constant {cell(y[0])}.")

    def check_rows(self, outcomes: Collection[int], least: int) -> None:
        """Refuse an arm in which fewer rows than `least` have all these outcomes."""
        known = self.has(outcomes)
        having = "an outcome" if self.further is None else listing(self.roles.outcomes[at] for at in sorted(outcomes))
        check_sizes(self.arms, self.arm[known], self.covariates.index[known], self.roles.treatment, least, having)

    def save(self, path: Path) -> dict[str, Any]:
        """Write the rows as Parquet, and return the facts that `load` needs with them."""
        own = {name: vector for name in _VECTORS if (vector := getattr(self, name)) is not None}
        for name, prefix in _TABLES.items():
            if (table := getattr(self, name)) is not None:
                own |= {f"{prefix}{at}": column for at, column in enumerate(table.T)}
        parts = [
            pd.DataFrame(own, index=self.covariates.index),
            self.covariates.add_prefix("x:"),
            self.personal.add_prefix("u:"),
        ]
        pd.concat(parts, axis=1).to_parquet(path, index=True)
        return {"arms": asdict(self.arms), "roles": asdict(self.roles), "notes": self.notes, "horizon": self.horizon}

    @classmethod
    def load(cls, table: pd.DataFrame, facts: dict[str, Any]) -> "Sample":
        """The sample again, from the table that `save` wrote and the facts that it returned."""

        def part(prefix: str) -> pd.DataFrame:
            return table.loc[:, table.columns.str.startswith(prefix)].rename(columns=lambda name: name[2:])

        tables = {name: part(prefix) for name, prefix in _TABLES.items()}
        arrays: dict[str, Any] = {name: each.to_numpy() if each.shape[1] else None for name, each in tables.items()}
        return cls(
            covariates=part("x:"),
            personal=part("u:"),
            arms=Arms.from_json(facts["arms"]),
            roles=Roles(**facts["roles"]),
            notes=facts["notes"],
            horizon=facts.get("horizon"),
            **{name: table[name].to_numpy() for name in _VECTORS if name in table},
            **arrays,
        )


def as_hashed(arm: np.ndarray, dose: np.ndarray | None) -> np.ndarray:
    """The treatment as whole numbers, for a key. A dose's arm would change as the table grows."""
    return arm if dose is None else dose.astype(np.float32).view(np.uint32)


def alone(sample: Sample, outcome: int) -> Sample:
    """With one of its outcomes, gaps and all. Only the first may be a censored time."""
    roles = replace(sample.roles, outcome=sample.roles.outcomes[outcome], received=None)
    if outcome:
        sample = replace(sample, event=None, horizon=None)
        roles = replace(roles, event=None, horizon=None)
    return replace(sample, y=sample.outcomes[outcome], further=None, roles=roles)


def standing_for_all(assigned: Sample, has_outcome: np.ndarray, table_rows: float) -> Sample:
    """The rows that have an outcome, with inverse-probability weights for the others."""
    sample = assigned
    people = assigned.counts[has_outcome]
    if not has_outcome.all():
        weight, unheard = weigh_dropout(assigned.covariates, assigned.arm, has_outcome, assigned.weight, assigned.units)
        sample = assigned[has_outcome]
        people = people * weight / sample.weight
        sample = replace(sample, weight=weight)
        if sample.units is None:
            sample = replace(sample, key=splits.content_keys(sample.covariates, as_hashed(sample.arm, sample.dose)))
        if any(unheard):
            by_arm = dict(zip(sample.arms.names, unheard, strict=True))
            sample = replace(sample, notes=sample.notes | {"unheard": by_arm})
    if len(sample) < table_rows:
        total = np.sort(people).sum()  # sorted, so that it does not depend on the order of the rows
        sample = replace(sample, stands_for=people * table_rows / total)
    return sample
