"""The roles of a study's columns, each declared once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from enum import Flag, auto
from typing import Any

from ccn_tasks.errors import InputError, listing, quote
from ccn_tasks.options import option

MOST_OUTCOMES = 8
DESIGNS = ("auto", "randomised", "observational", "within")


class Trait(Flag):
    """The properties of a role that the rest of the package looks up, such as how many columns it names."""

    COLUMN = auto()  # it names one column (or one for each outcome), which is then no covariate by default
    COLUMNS = auto()  # it names any number of columns
    BY_ARM = auto()  # it names one column, or ARM:COLUMN for each arm
    EXCLUSIVE = auto()  # a column can have only one such role
    AFTER_CHOICE = auto()  # not known when the arm is chosen, so no expression reads its column in training


_VALUE = Trait(0)  # the role names no column
_OWN_COLUMN = Trait.COLUMN | Trait.EXCLUSIVE
_LATER_COLUMN = _OWN_COLUMN | Trait.AFTER_CHOICE


def _role(traits: Trait, about: str, default: Any = MISSING, metavar: str | None = "COL", **details: Any) -> Any:
    declared = option(about, default, metavar=metavar, **details)
    return field(default=default, metadata={**declared.metadata, "traits": traits})


@dataclass(frozen=True)
class Roles:
    """The role of each column of a study. Each field is a command-line flag, a study key and an option of `fit`."""

    treatment: str = _role(_LATER_COLUMN, "the column of the arm that each row got")
    outcome: str | Sequence[str] = _role(_LATER_COLUMN, "the outcome, a number or a boolean; repeat it for several")
    id: str | None = _role(_OWN_COLUMN, "each row's id, which is copied to the scores and decides the splits", None)
    cluster: str | None = _role(Trait.COLUMN, "groups rows, such as by school, for splits and standard errors", None)
    weight: str | None = _role(_OWN_COLUMN, "each row's weight, of zero or more", None)
    propensity: Sequence[str] = _role(
        Trait.BY_ARM, "known assignment probabilities: COL, ARM:COL or assigned:COL. A number may stand for COL", ()
    )
    reference: Any = _role(_VALUE, "the arm that effects are measured against", None, "ARM")  # noqa: RUF009
    covariates: Sequence[str] = _role(
        Trait.COLUMNS | Trait.EXCLUSIVE, "a covariate; default: every column with no other role", (), flag="covariate"
    )
    ignore: Sequence[str] = _role(Trait.COLUMNS, "a column to leave out of the covariates", ())
    categorical: Sequence[str] = _role(Trait.COLUMNS, "a column whose numbers are category codes", ())
    allow: Sequence[str] = _role(Trait.COLUMNS, "keep a covariate that looks like an id, a leak or an event flag", ())
    event: str | None = _role(_LATER_COLUMN, "for a time outcome: 1 if the event was seen, 0 if censored", None)
    entry: str | None = _role(_OWN_COLUMN, "with an event: the time at which follow-up began, if later than 0", None)
    cause: Any = _role(_VALUE, "the cause of interest, if the event column names causes", None, "LABEL")  # noqa: RUF009
    censored: Any = _role(_VALUE, 'with a cause: the label of a censored time; default: 0 or "censored"', None, "LABEL")  # noqa: RUF009
    horizon: float | None = _role(
        _VALUE, "with an event: the last time to model; default: as far as the follow-up reaches", None, "TIME"
    )
    received: str | None = _role(_LATER_COLUMN, "if the arm is an offer: whether it was taken (1/0), or how much", None)
    dose: bool = _role(_VALUE, "model the treatment as an amount, such as a price", False)
    count: str | None = _role(_OWN_COLUMN, "how many people each row stands for", None)
    time: str | None = _role(_OWN_COLUMN, "each row's period, if the study is a roll-out to clusters or ids", None)
    design: str = _role(_VALUE, "why the arms can be compared; default: inferred", "auto", None, choices=DESIGNS)

    def __post_init__(self) -> None:
        names = list(self._columns_of("outcome"))
        if not 1 <= len(names) <= MOST_OUTCOMES:
            raise InputError(f"A study must have from 1 to {MOST_OUTCOMES} outcomes, but this one has {len(names)}.")
        object.__setattr__(self, "outcome", names if len(names) > 1 else names[0])  # as manifests have always had one
        for role in self.having(Trait.COLUMNS | Trait.BY_ARM):
            if isinstance(one := getattr(self, role), str | float):
                object.__setattr__(self, role, [str(one)])
        if self.dose not in (True, False):
            raise InputError(
                f"dose must be True or False, but it is {quote(self.dose)}. Name the column of doses as the treatment."
            )
        object.__setattr__(self, "design", str(self.design).strip().casefold().replace("randomized", "randomised"))
        if self.design not in DESIGNS:
            raise InputError(f"design must be one of {listing(DESIGNS)}, but it is {quote(self.design)}.")

    @property
    def unit(self) -> str | None:
        """Return the column that groups rows together: the cluster if there is one, or else the id, or else None."""
        return self.cluster or self.id

    @property
    def outcomes(self) -> list[str]:
        """Return the outcomes' column names. The first is `y` in expressions, and any `received` column is last."""
        return outcome_names(vars(self))

    @classmethod
    def having(cls, traits: Trait) -> list[str]:
        """Return the names of the roles that have any of these traits."""
        return [each.name for each in fields(cls) if each.metadata["traits"] & traits]

    def columns(self, traits: Trait) -> list[str]:
        """Return the names of the columns that were given a role with any of these traits."""
        return [name for role in self.having(traits) for name in self._columns_of(role)]

    @property
    def named(self) -> list[str]:
        """Return the columns given to single-column roles, such as the treatment, each outcome and the id."""
        return self.columns(Trait.COLUMN)

    def resolved(self, find: Callable[[str, str], str]) -> "Roles":
        """Return these roles with columns spelt as in the table, by its `Header.find`. Raise InputError on a clash."""
        exact: dict[str, Any] = {}
        for role in self.having(Trait.COLUMN):
            if names := [find(name, f"the {role}") for name in self._columns_of(role)]:
                exact[role] = names if len(names) > 1 else names[0]
        for role in self.having(Trait.COLUMNS):
            exact[role] = [find(name, f"named under {role}") for name in getattr(self, role)]
        roles = replace(self, **exact)
        roles._check_exclusive()
        roles._check_outcomes()
        return roles

    def _columns_of(self, role: str) -> Sequence[str]:
        return _listed(getattr(self, role))

    def _check_outcomes(self) -> None:
        for at, name in enumerate(self.outcomes):
            if name in self.outcomes[:at]:
                raise InputError(f"Each outcome must be named once, but {quote(name)} is named twice.")
            if at and name == "y":
                raise InputError('In an expression y is the first outcome, so name "y" first, or rename that column.')

    def _check_exclusive(self) -> None:
        claims = [(name, role) for role in self.having(Trait.EXCLUSIVE) for name in self._columns_of(role)]
        claims += [(name, "ignore") for name in self.ignore if name in self.covariates]
        taken: dict[str, str] = {}
        for name, role in claims:
            if taken.setdefault(name, role) != role:
                raise InputError(f"Column {quote(name)} can have one role, but is named as {taken[name]} and {role}.")


def outcome_names(roles: Mapping[str, Any]) -> list[str]:
    """Return the outcomes' column names, then any `received` column, from a dict of roles as a manifest stores it."""
    return _listed(roles.get("outcome")) + _listed(roles.get("received"))


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())
