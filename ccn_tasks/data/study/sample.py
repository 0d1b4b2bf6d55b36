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
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.errors import InputError, cell, listing, quote

# The fields that have one value for each row.
_VECTORS = ("arm", "y", "weight", "key", "event", "entry", "stands_for", "dose", "cause", "ended", "after")
_TABLES = {
    "propensity": "p:",
    "further": "y:",
    "steadied": "s:",
}  # those that hold several, and how their columns start in a file


@dataclass(frozen=True)
class Sample:
    """The rows that have an arm and an outcome, weighted to stand also for those whose outcome is missing.

    `arm` holds positions in `arms`. `key` is a hash of each row's cluster or id, which decides its side of every split.
    `personal` holds the columns that utilities and costs refer to. Where rows were left out, `stands_for` is how many
    of the table's rows each of these counts as, apart from its weight. `notes` records the design, and what was left
    out and why, and goes into the bundle's manifest.

    With several outcomes, y is the first and the rest are `further`, as (rows, outcomes - 1). Each row has at least
    one, and NaN for the others. `designs.missing` gives samples with no such gaps.

    The other fields belong to the classes in `designs`. `propensity` is (rows, arms), and NaN where it is not known.
    With an `event`, y is a time that is right-censored where that is false, and the model speaks of it only up to the
    `horizon`. `entry` is when each row's follow-up began, if any began late. Where the treatment is an amount, `dose`
    holds it. The arms are then typical doses, and a row's is its nearest. With competing causes, `cause` names the one
    that a row had, and `ended` is when. In a roll-out, y is a change, and `after` counts the periods since the start.
    `steadied` then has each outcome with the same mean and less noise, as (rows, outcomes), for the stacks to regress.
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
    cause: np.ndarray | None = None
    ended: np.ndarray | None = None
    after: np.ndarray | None = None
    steadied: np.ndarray | None = None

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
        """Where the arm is an offer, whether each row took the treatment, or how much. That is the last outcome."""
        assert self.roles.received and self.further is not None
        return self.further[:, -1]

    @property
    def near(self) -> np.ndarray:
        """Whether each row speaks for its arm. One whose dose is far from that arm's does not."""
        if self.dose is None or self.arms.doses is None:
            return np.ones(len(self), bool)
        return self.arms.doses.are_near(self.dose, np.array(self.arms.values)[self.arm])

    @property
    def given(self) -> np.ndarray:
        """Whether each row speaks for each arm, as (arms, rows)."""
        return (self.arm == np.arange(len(self.arms))[:, None]) & self.near

    @property
    def shares(self) -> np.ndarray:
        """The share of the weight that speaks for each arm."""
        return np.bincount(self.arm, self.weight * self.near, len(self.arms)) / self.weight.sum()

    @property
    def treatment_codes(self) -> np.ndarray:
        """A whole number for each distinct treatment. It stays the same as the table grows, as a dose's arm may not."""
        return self.arm if self.dose is None else self.dose.astype(np.float32).view(np.uint32)

    def has(self, outcomes: Collection[int]) -> np.ndarray:
        """Whether each row has all the outcomes at these positions."""
        return ~np.isnan(np.sum([self.outcomes[at] for at in outcomes], 0))

    def where(self, rows: np.ndarray) -> "Sample":
        """The rows of this mask. Nothing is copied if that is all of them."""
        return self if rows.all() else self[rows]

    def with_outcomes(self, outcomes: np.ndarray) -> "Sample":
        """With these outcomes, as (outcomes, rows), in place of its own."""
        return replace(self, y=outcomes[0], further=outcomes[1:].T if len(outcomes) > 1 else None)

    def rows_hash(self) -> str:
        """Return a hash of the rows' covariates, arms and first outcomes, which does not depend on their order."""
        rows = self.covariates.assign(**{"/outcome": self.y.astype(float)}).sort_index(axis=1)
        return f"{splits.content_hashes(rows, self.arm).sum():x}"

    def noting(self, **notes: Any) -> "Sample":
        """The same sample, with these among its notes."""
        return replace(self, notes=self.notes | notes)

    def explained(self, *sentences: str) -> "Sample":
        """The same sample, with these sentences among those that say what its outcome means."""
        meaning = list(dict.fromkeys([*self.notes.get("meaning", ()), *sentences]))
        return self.noting(meaning=meaning) if meaning else self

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
