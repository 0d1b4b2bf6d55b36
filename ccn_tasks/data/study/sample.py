"""A study's rows, checked and typed: what every later step starts from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.columns import is_id, typed
from ccn_tasks.data.cells.names import Header, key, natural
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.study import event_flags, follow_up, leaks, splits
from ccn_tasks.data.study.arms import MIN_ROWS, Arms, check_sizes, find_arms
from ccn_tasks.data.study.categories import without_personal_levels
from ccn_tasks.data.study.dropout import weigh_dropout
from ccn_tasks.data.study.propensities import known_propensities
from ccn_tasks.errors import InputError, cell, quote
from ccn_tasks.storage import Location, digest

MAX_COVARIATES, MAX_CATEGORIES = 2000, 10_000
_SINGLE = ("treatment", "outcome", "id", "cluster", "weight", "event")


@dataclass(frozen=True)
class Roles:
    """What each column is for. With no `covariates`, every column that has no other role is one."""

    treatment: str
    outcome: str
    id: str | None = None
    cluster: str | None = None
    weight: str | None = None
    propensity: Sequence[str] = ()
    reference: Any = None
    covariates: Sequence[str] = ()
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    allow: Sequence[str] = ()
    event: str | None = None
    horizon: float | None = None

    @property
    def named(self) -> list[str]:
        return [name for role in _SINGLE if (name := getattr(self, role))]


@dataclass(frozen=True)
class Sample:
    """Rows that have an arm and an outcome, weighted to stand for those that have only an arm too.

    `key` is a hash of each row's cluster or id, which decides its side of every split. `propensity` is
    (rows, arms), and NaN where it is not known. `personal` holds the columns that utilities and costs refer to.
    With an `event`, y is a time that is censored where that is false, and nothing is told of it past the `horizon`.
    Where rows were left out, `stands_for` is how many of the table's rows each of these counts as, weights apart.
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

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        arrays = {name: part[rows] for name in _ARRAYS if (part := getattr(self, name)) is not None}
        return replace(self, covariates=self.covariates.iloc[rows], personal=self.personal.iloc[rows], **arrays)

    @property
    def units(self) -> np.ndarray | None:
        """The keys, where rows that share one belong together."""
        return self.key if self.roles.cluster or self.roles.id else None

    @property
    def counts(self) -> np.ndarray:
        """A budget is for the whole table, and counts each of its rows once."""
        return np.ones(len(self)) if self.stands_for is None else self.stands_for

    @property
    def levels(self) -> dict[str, list[str]]:
        """Each covariate's categories, by the key of its name."""
        return {
            key(name): list(each.cat.categories) for name, each in self.covariates.select_dtypes("category").items()
        }

    def check_sizes(self, least: int) -> None:
        check_sizes(self.arms, self.arm, self.covariates.index, self.roles.treatment, least)
        if np.ptp(self.y) == 0:
            raise InputError(
                f"The outcome {quote(self.roles.outcome)} must vary, but it is the constant {cell(self.y[0])}."
            )

    def save(self, path: Path) -> dict[str, Any]:
        """Write the rows as Parquet, and return the facts that `load` needs with them."""
        known = {} if self.propensity is None else {f"p:{at}": column for at, column in enumerate(self.propensity.T)}
        own = pd.DataFrame({name: getattr(self, name) for name in _ARRAYS[:4]} | known, index=self.covariates.index)
        own = own if self.event is None else own.assign(event=self.event)
        own = own if self.stands_for is None else own.assign(stands_for=self.stands_for)
        parts = [own, self.covariates.add_prefix("x:"), self.personal.add_prefix("u:")]
        pd.concat(parts, axis=1).to_parquet(path, index=True)
        return {"arms": asdict(self.arms), "roles": asdict(self.roles), "notes": self.notes, "horizon": self.horizon}

    @classmethod
    def load(cls, table: pd.DataFrame, facts: dict[str, Any]) -> "Sample":
        def part(prefix: str) -> pd.DataFrame:
            return table.loc[:, table.columns.str.startswith(prefix)].rename(columns=lambda name: name[2:])

        arm, y, weight, keys = (table[name].to_numpy() for name in _ARRAYS[:4])
        known = part("p:").to_numpy() if part("p:").shape[1] else None
        arms = Arms.from_json(facts["arms"])
        found = cls(part("x:"), arm, y, weight, keys, known, part("u:"), arms, Roles(**facts["roles"]), facts["notes"])
        found = replace(found, stands_for=table["stands_for"].to_numpy()) if "stands_for" in table else found
        return replace(found, event=table["event"].to_numpy(), horizon=facts["horizon"]) if "event" in table else found


_ARRAYS = ("arm", "y", "weight", "key", "propensity", "event", "stands_for")


def read_sample(location: Location, roles: Roles, reading: Reading, personal: Sequence[str] = ()) -> Sample:
    with open_table(location, reading, [*roles.named, *roles.covariates]) as table:
        table.take_as_id(roles.id)
        sample = make_sample(table.read(), roles, table.spelling, personal)
        return replace(sample, notes=sample.notes | {"hash": digest(table.path)})


def make_sample(
    table: pd.DataFrame,
    roles: Roles,
    spelling: Spelling | None = None,
    personal: Sequence[str] = (),
    *,
    every_number: bool = False,
) -> Sample:
    """Check a table against its roles, and type its columns.

    `personal` names the columns that expressions use. A utility that is a function may ask for `every_number`.
    """
    spelling = spelling or Spelling.of(table)
    header = Header(table.columns)
    roles = _as_spelt(roles, header)
    arms = find_arms(table[roles.treatment], roles.reference)
    arm, y = arms.codes(table[roles.treatment]), _outcomes(table, roles, spelling)
    if (huge := np.abs(y) > 1e100).any():
        values.refuse(table[roles.outcome], huge, "be below 1e100 in size")
    weight = _weights(table, roles, spelling, (arm >= 0) & ~np.isnan(y))
    left_out = {
        "no_treatment": int((arm < 0).sum()),
        "no_outcome": {name: int(((arm == at) & np.isnan(y)).sum()) for at, name in enumerate(arms.names)},
        "zero_weight": int(((arm >= 0) & ~np.isnan(y) & (weight == 0)).sum()),
    }
    rows = len(table)
    if not (assigned := (arm >= 0) & (weight > 0)).all():
        table, arm, y, weight = table[assigned], arm[assigned], y[assigned], weight[assigned]
    kept = ~np.isnan(y)
    check_sizes(arms, arm[kept], table.index[kept], roles.treatment)

    known, sources = known_propensities(
        table if kept.all() else table[kept], roles.propensity, arms, arm[kept], spelling
    )
    covariates, unused = _covariates(table, roles, spelling, sources)
    unit, by_content = roles.cluster or roles.id, partial(splits.content_keys, covariates, arm)
    keys = splits.label_keys(table[unit], by_content) if unit else by_content()
    if roles.id and table[roles.id].duplicated().any():
        ids = splits.label_keys(table[roles.id], by_content)
        for name in covariates.select_dtypes("category"):
            covariates[name] = without_personal_levels(covariates[name], ids)
    notes: dict[str, Any] = {"left_out": left_out, "unused": unused}
    counts = np.ones(kept.sum())
    if not kept.all():
        everyone = covariates, arm, kept, weight, keys if unit else None
        raised, unheard = weigh_dropout(*everyone)
        if any(unheard):
            notes["unheard"] = dict(zip(arms.names, unheard, strict=True))
        counts = raised / weight[kept]
        weight = raised
        table, covariates, arm, y = table[kept], covariates[kept], arm[kept], y[kept]
        keys = keys[kept] if unit else splits.content_keys(covariates, arm)
    own = pd.DataFrame(index=table.index)
    unknown = [name for name in (roles.treatment, roles.outcome, roles.event) if name]
    for name in personal:
        found = header.find(name, "used by a utility or a cost")
        if found in unknown:
            raise InputError(
                f"A utility or a cost cannot use {quote(found)}, which is not known when the choice is made."
            )
        own[found] = _personal(table[found], spelling, found in roles.categorical)
    if every_number:
        own = table.drop(columns=unknown).select_dtypes(["number", "bool"]).assign(**own)
    sample = Sample(covariates, arm, y, weight / weight.mean(), keys, known, own, arms, roles, notes)
    if len(sample) < rows:
        sample = replace(sample, stands_for=counts * rows / np.sort(counts).sum())
    sample.check_sizes(MIN_ROWS)
    if roles.event:
        sample = _censored(sample, follow_up.read_times(table[roles.outcome], table[roles.event], spelling)[1])
    elif doubts := event_flags.check(table.drop(columns=[*roles.named, *roles.allow]), y, roles.outcome, roles.ignore):
        sample = replace(sample, notes=notes | {"doubts": doubts})
    # A logged policy may follow one covariate closely. Its recorded propensities show what overlap is left.
    suspects = covariates.drop(columns=list(roles.allow), errors="ignore")
    leaks.check_outcome(suspects, y, roles.outcome)
    if roles.event and sample.event is not None:
        leaks.check_event(suspects, sample.event, roles.event)
    if known is None:
        leaks.check_treatment(suspects, arm, sample.units, roles.treatment)
    leaks.check_follows(suspects, arm, sample.units, arms)
    return sample


def _outcomes(table: pd.DataFrame, roles: Roles, spelling: Spelling) -> np.ndarray:
    if roles.event:
        return follow_up.read_times(table[roles.outcome], table[roles.event], spelling)[0]
    if roles.horizon is not None:
        raise InputError("A horizon is for a time to an event, but no event column is named.")
    return values.numbers(table[roles.outcome], spelling)


def _censored(sample: Sample, event: np.ndarray) -> Sample:
    horizon = follow_up.choose_horizon(sample.y, event, sample.arm, sample.roles.horizon, sample.roles.outcome)
    facts = {"horizon": horizon, "events": int(event.sum()), "censored": int((~event).sum())}
    return replace(sample, event=event, horizon=horizon, notes=sample.notes | {"follow_up": facts})


def _personal(column: pd.Series, spelling: Spelling, categorical: bool) -> pd.Series | np.ndarray:
    """A column that an expression uses: as numbers if it holds numbers or dates, and else as categories."""
    kept = typed(column, spelling, categorical=categorical)
    if isinstance(kept.dtype, pd.CategoricalDtype):
        has_codes = kept.cat.categories.str.fullmatch(r"0\d+").any()  # as numbers, 01 and 1 would be one
        if has_codes or values.try_numbers(column, spelling)[1].any():
            return kept
    return values.quantities(column, spelling)


def _as_spelt(roles: Roles, header: Header) -> Roles:
    """The roles, with each column named as the table names it."""
    found: dict[str, Any] = {}
    for role in _SINGLE:
        if (name := getattr(roles, role)) is not None:
            found[role] = header.find(name, f"the {role}")
    for role in ("covariates", "ignore", "categorical", "allow"):
        found[role] = [header.find(name, f"named under {role}") for name in getattr(roles, role)]
    taken: dict[str, str] = {}
    for role in ("treatment", "outcome", "event", "weight", "id", "covariates", "ignore"):
        for name in [found[role]] if isinstance(found.get(role), str) else found.get(role, ()):
            if taken.setdefault(name, role) != role and (role != "ignore" or taken[name] == "covariates"):
                raise InputError(f"Column {quote(name)} can have one role, but is named as {taken[name]} and {role}.")
    return replace(roles, **found)


def _weights(table: pd.DataFrame, roles: Roles, spelling: Spelling, used: np.ndarray) -> np.ndarray:
    if roles.weight is None:
        return np.ones(len(table))
    weight = values.numbers(table[roles.weight], spelling)
    if (bad := used & ~(weight >= 0)).any():
        values.refuse(table[roles.weight], bad, "hold a weight of zero or more")
    return weight


def _covariates(
    table: pd.DataFrame, roles: Roles, spelling: Spelling, sources: list[str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The typed covariates, and why each other candidate is not one. Sorted, so that column order cannot matter."""
    spoken_for = {*roles.named, *roles.ignore, *sources}
    names = sorted(set(roles.covariates) or set(table.columns) - spoken_for, key=natural)
    if len(names) > MAX_COVARIATES:
        raise InputError(f"A study may have {MAX_COVARIATES:,} covariates, but this one has {len(names):,}.")
    kept, unused = {}, {}
    for name in names:
        column = typed(table[name], spelling, categorical=name in roles.categorical)
        is_category = isinstance(column.dtype, pd.CategoricalDtype)
        if column.isna().all() or (column.notna().all() and (column == column.iloc[0]).all()):
            unused[name] = "empty" if column.isna().all() else "constant"
        elif name not in (*roles.allow, *roles.covariates) and is_id(column):
            unused[name] = "an id"
        elif is_category and len(column.cat.categories) > MAX_CATEGORIES:
            raise InputError(
                f"A covariate may have {MAX_CATEGORIES:,} categories, but {quote(name)} has "
                f"{len(column.cat.categories):,}. Group them, or ignore the column."
            )
        else:
            kept[name] = (
                column.cat.reorder_categories(sorted(column.cat.categories, key=key)) if is_category else column
            )
    if not kept:
        why = "".join(f" {quote(name)} is {reason}." for name, reason in list(unused.items())[:5])
        raise InputError(f"A study needs at least one covariate that varies, but this one has none.{why}")
    return pd.DataFrame(kept, copy=False), unused
