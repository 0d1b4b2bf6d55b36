"""Options that are declared once, as the fields of a dataclass.

`Roles`, `Settings` and `Reading` are such classes. The command line's flags, the study file's keys and the estimators'
arguments are all derived from their fields, so a new option is one new field.
"""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args, get_origin

from ccn_tasks.errors import InputError, listing


@dataclass(frozen=True)
class Option:
    """The declaration of one option: its name, type, default, help text and allowed values."""

    name: str
    kind: type  # of one value: str, int, float or bool
    repeated: bool  # whether it takes several values
    default: Any
    about: str
    metavar: str | None = None  # what stands for the value in `--help`
    flag: str | None = None  # where the flag is not the field's name
    choices: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None

    @property
    def required(self) -> bool:
        """Whether the option must be given, since it has no default."""
        return self.default is MISSING

    def checked(self, value: Any, error: type[InputError]) -> Any:
        """Return the value, with a NumPy number made a Python one. Raise `error` if it breaks the choices or bounds."""
        if value is None and self.default is None:
            return None
        if self.choices and value not in self.choices:
            raise error(f"{self.name} must be one of {listing(self.choices)}, but it is {value!r}.")
        if self.bounds is None:
            return value
        low, high = self.bounds
        if not isinstance(value, Integral if self.kind is int else Real) or not low <= float(value) <= high:
            what = "a whole number" if self.kind is int else "a number"
            raise error(f"{self.name} must be {what} from {low} to {high}, but it is {value!r}.")
        return int(value) if isinstance(value, Integral) else float(value)


def option(about: str, default: Any = MISSING, **details: Any) -> Any:
    """Return a dataclass field that declares an option, with the help text `about` and other `Option` `details`."""
    return field(default=default, metadata={"option": {"about": about} | details})


def options_of(declaring: type) -> list[Option]:
    """The options that a dataclass declares, in its order."""
    options = []
    for each in fields(declaring):
        parts = get_args(each.type) or (each.type,)
        kind = next((kind for kind in (bool, int, float) if kind in parts), str)
        repeated = Sequence in map(get_origin, (each.type, *parts))
        options.append(Option(each.name, kind, repeated, each.default, **each.metadata["option"]))
    return options


def check_options(given: Any, error: type[InputError] = InputError) -> None:
    """Check a frozen dataclass's values against its declarations. For use in `__post_init__`."""
    for each in options_of(type(given)):
        object.__setattr__(given, each.name, each.checked(getattr(given, each.name), error))
