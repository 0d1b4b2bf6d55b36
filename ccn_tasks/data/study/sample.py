"""A study's rows after checking and typing, which are the input to every later step."""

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
}  # the fields with several values for each row, and the prefix of their columns in a saved file


@dataclass(frozen=True)
class Sample:
    """A study's rows that have an arm and an outcome, weighted to also represent rows whose outcome is missing.

    `arm` holds positions in `arms`. `key` is a hash of each row's cluster or id, which decides its side of every split.
    `personal` holds the columns that utilities and costs refer to. Where rows were left out, `stands_for` is how many
    of the table's rows each of these counts as, apart from its weight. `notes` records the design, and what was left
    out and why, and goes into the bundle's manifest.

    With several outcomes, y is the first and the rest are `further`, as (rows, outcomes - 1). Each row has at least
    one, and NaN for the others. `designs.missing` gives samples with no such gaps.

    The other fields belong to the classes in `designs`. `propensity` is (rows, arms), and NaN where it is not known.
    With an `event`, y is a time that is right-censored where that is false, and the model predicts it only up to the
    `horizon`. `entry` is when each row's follow-up began, if any began late. Where the treatment is an amount, `dose`
    holds it. The arms are then typical doses, and a row's is its nearest. With competing causes, `cause` names the one
    that a row had, and `ended` is when. In a roll-out, y is a change, and `after` counts the periods since the start.
    `steadied` is then a less noisy copy of the outcomes with the same mean, as (rows, outcomes), for the learners.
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
        """Return each row's key if rows that share one belong together (a cluster, an id or copies), and else None."""
        return self.key if self.roles.cluster or self.roles.id or self.notes.get("copies") else None

    @property
    def counts(self) -> np.ndarray:
        """Return how many of the original table's rows each row stands for, since a budget covers the whole table."""
        return np.ones(len(self)) if self.stands_for is None else self.stands_for

    @property
    def levels(self) -> dict[str, list[str]]:
        """Return each categorical covariate's categories, keyed by its normalised name (see `names.key`)."""
        return {
            key(name): list(each.cat.categories) for name, each in self.covariates.select_dtypes("category").items()
        }

    @property
    def outcomes(self) -> dict[int, np.ndarray]:
        """Return a dict from each outcome's position to its values."""
        return dict(enumerate([self.y, *([] if self.further is None else self.further.T)]))

    @property
    def taken(self) -> np.ndarray:
        """Return the `received` column, stored as the last outcome: whether, or how much, each row took the offer."""
        assert self.roles.received and self.further is not None
        return self.further[:, -1]

    @property
    def near(self) -> np.ndarray:
        """Return a mask of the rows whose dose is close enough to their arm's dose. Without doses, all are true."""
        if self.dose is None or self.arms.doses is None:
            return np.ones(len(self), bool)
        return self.arms.doses.are_near(self.dose, np.array(self.arms.values)[self.arm])

    @property
    def given(self) -> np.ndarray:
        """Return an (arms, rows) mask of the rows that got each arm, without rows whose dose is far from the arm's."""
        return (self.arm == np.arange(len(self.arms))[:, None]) & self.near

    @property
    def shares(self) -> np.ndarray:
        """Return each arm's share of the total weight. Rows whose dose is far from their arm's count for no arm."""
        return np.bincount(self.arm, self.weight * self.near, len(self.arms)) / self.weight.sum()

    @property
    def treatment_codes(self) -> np.ndarray:
        """Return an integer for each row's arm or exact dose. Unlike a dose's arm, it is stable as the table grows."""
        return self.arm if self.dose is None else self.dose.astype(np.float32).view(np.uint32)

    def has(self, outcomes: Collection[int]) -> np.ndarray:
        """Return a mask of the rows in which none of the outcomes at these positions is missing."""
        return ~np.isnan(np.sum([self.outcomes[at] for at in outcomes], 0))

    def where(self, rows: np.ndarray) -> "Sample":
        """Return the sample of the rows where this mask is true. If that is every row, return this same object."""
        return self if rows.all() else self[rows]

    def with_outcomes(self, outcomes: np.ndarray) -> "Sample":
        """Return a copy of the sample whose outcomes are replaced by these, of shape (outcomes, rows)."""
        return replace(self, y=outcomes[0], further=outcomes[1:].T if len(outcomes) > 1 else None)

    def covariates_with(self, name: str, values: Any) -> pd.DataFrame:
        """Return the covariates with this column added or replaced. pandas' `assign` would warn for a wide table."""
        others = self.covariates.drop(columns=name, errors="ignore")
        return pd.concat([others, pd.Series(values, others.index, name=name)], axis=1)

    def rows_hash(self) -> str:
        """Return a hash of the rows' covariates, arms and first outcomes, which does not depend on their order."""
        rows = self.covariates_with("/outcome", self.y.astype(float)).sort_index(axis=1)
        return f"{splits.content_hashes(rows, self.arm).sum():x}"

    def noting(self, **notes: Any) -> "Sample":
        """Return a copy of the sample with these entries added to its `notes`."""
        return replace(self, notes=self.notes | notes)

    def explained(self, *sentences: str) -> "Sample":
        """Return the sample with these sentences added to `notes["meaning"]`, which explains what its outcome means."""
        meaning = list(dict.fromkeys([*self.notes.get("meaning", ()), *sentences]))
        return self.noting(meaning=meaning) if meaning else self

    def training_rows(self, held: np.ndarray) -> "Sample":
        """Return the rows that are not `held` out, without the cluster as a covariate: held-out clusters are unseen."""
        rest = self[~held]
        covariates = rest.covariates.drop(columns=self.roles.cluster or [], errors="ignore")
        return replace(rest, covariates=covariates) if covariates.shape[1] else rest

    def check_sizes(self, least: int) -> None:
        """Raise InputError if an arm has fewer than `least` rows with some outcome, or if an outcome is constant."""
        for at, name in enumerate(self.roles.outcomes):
            self.check_rows([at], least)
            y = self.outcomes[at][self.has([at])]
            if np.ptp(y) == 0:
                raise InputError(f"The outcome {quote(name)} must vary, but it is the constant {cell(y[0])}.")

    def check_rows(self, outcomes: Collection[int], least: int) -> None:
        """Raise InputError if, in some arm, fewer than `least` rows have all the outcomes at these positions."""
        known = self.has(outcomes)
        having = "an outcome" if self.further is None else listing(self.roles.outcomes[at] for at in sorted(outcomes))
        check_sizes(self.arms, self.arm[known], self.covariates.index[known], self.roles.treatment, least, having)

    def save(self, path: Path) -> dict[str, Any]:
        """Write the rows as Parquet, and return the metadata (arms, roles, notes and horizon) that `load` needs."""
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
        """Rebuild a sample from the table that `save` wrote and the metadata that it returned."""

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
