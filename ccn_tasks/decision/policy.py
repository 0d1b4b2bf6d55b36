"""A policy as its owner writes it, and the one place where it is parsed and checked."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ccn_tasks.data.cells.names import key
from ccn_tasks.data.cells.values import NA
from ccn_tasks.data.study.doses import parse_doses
from ccn_tasks.decision.expressions.columns import Levels, level_named
from ccn_tasks.decision.expressions.language import Label
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.goal import EVERY_ARM, Goal, by_arm, columns_used, entries
from ccn_tasks.errors import InputError, SetupError, private, quote, suggestion

if TYPE_CHECKING:
    from ccn_tasks.data.study.sample import Sample

EXPRESSIONS = ("utility", "cost", "eligible")
MOST_DOSES = 101


class Checked(NamedTuple):
    """A parsed policy (`goal`), and the warnings about it to show to the user (`notes`)."""

    goal: Goal
    notes: list[str]


@dataclass(frozen=True)
class Policy:
    """A decision policy as the user wrote it, unparsed. None leaves a field unset, and an empty value clears it.

    >>> stored = Policy(utility="y - 1", eligible="age >= 18", budget=100)
    >>> print(stored.overridden_by(Policy(utility="log(y)", cutoff=0.5)))
    utility log(y); eligible age >= 18; cutoff 0.5
    """

    utility: Any = None
    cost: Any = None
    eligible: Any = None
    budget: float | None = None
    cutoff: float | None = None
    doses: Any = None  # the doses to choose from, where the treatment is an amount

    def __post_init__(self) -> None:
        if self.doses is not None:
            object.__setattr__(self, "doses", list(parse_doses(self.doses)))
            if not 2 <= len(self.doses) <= MOST_DOSES:
                raise InputError(f"From 2 to {MOST_DOSES} doses must be on offer, but there are {len(self.doses):,}.")

    def __bool__(self) -> bool:
        return bool(self._as_text())

    def __str__(self) -> str:
        return "; ".join(f"{name} {text}" for name, text in self._as_text().items())

    @classmethod
    def of(cls, holder: Any) -> "Policy":
        """Return the policy made from the attributes of `holder`, a request or a study, that match its fields."""
        return cls(**{each.name: getattr(holder, each.name) for each in fields(cls)})

    @classmethod
    def from_json(cls, stored: Any) -> "Policy":
        """Return the policy in the parsed JSON of a policy file. Raise InputError if an edit has made it invalid."""
        names = [each.name for each in fields(cls)]
        if not isinstance(stored, dict):
            raise InputError(f"A policy is a JSON object, and must have the keys {', '.join(names)}.")
        check_names(stored, names, "key")
        for name, value in stored.items():
            if name in ("budget", "cutoff") and type(value) not in (int, float, type(None)):
                raise InputError(f"The {name} must be a number or null, but it is {quote(value)}.")
        policy = cls(**stored)
        policy.columns()  # which parses each expression
        return policy

    def to_json(self) -> dict[str, Any]:
        """Return the dict for a policy file. A utility, cost or test is one expression, or a mapping from arms."""
        stored = {name: _by_arm(getattr(self, name)) for name in EXPRESSIONS}
        return stored | {"budget": self.budget, "cutoff": self.cutoff, "doses": self.doses}

    def overridden_by(self, given: "Policy") -> "Policy":
        """Return a copy in which each field that `given` sets is replaced. A budget and a cutoff replace each other."""
        changes = {name: value for name in (*EXPRESSIONS, "doses") if (value := getattr(given, name)) is not None}
        if given.budget is not None or given.cutoff is not None:
            changes |= {"budget": given.budget, "cutoff": given.cutoff}
        return replace(self, **changes)

    def columns(self, rule: Any = None) -> dict[str, tuple[str, ...]]:
        """Return the columns that the expressions name, each with the categories that they compare it with."""
        return columns_used(self.utility, self.cost, self.eligible, rule=rule)

    def goal(self, known: Vocabulary, rule: Any = None) -> Goal:
        """Parse the policy into a `Goal`, and raise InputError for any fault that can be found without data."""
        limits = {"budget": self.budget, "cutoff": self.cutoff}
        goal = Goal.of(known.at_doses(self.doses), self.utility, self.cost, eligible=self.eligible, rule=rule, **limits)
        goal.within(known.horizon)
        return goal

    def for_training(self, sample: "Sample", rule: Any = None, *, evaluated: bool = True) -> Checked:
        """Parse the policy and check it against a training sample. Return the goal, and notes on unseen categories.

        If the treatment is a dose and the policy lists no doses, the arms are the sample's dose groups when `evaluated`
        is true, and the grid of doses otherwise.
        """
        known = Vocabulary.of_sample(sample if evaluated else replace(sample, arms=sample.arms.at_doses()))
        goal = self.goal(known, rule)
        for name in (name for each in goal.rules.values() for name in each.expression.columns):
            if known.role_of(name):
                raise InputError(f"A rule cannot use {quote(name)}, which is not known when the choice is made.")
        return Checked(goal, labels_unseen(goal, known))

    def check_cost(self, goal: Goal) -> None:
        """Raise InputError if this policy gives a cost that would be ignored, as the goal has no budget or cutoff."""
        if by_arm(self.cost) and goal.budget is None and goal.cutoff is None:
            raise InputError(
                'Costs need a budget or a cutoff. To charge a cost without either, put it in the utility: "1: y - 4".'
            )

    def _as_text(self) -> dict[str, str]:
        texts = {}
        for name in EXPRESSIONS:
            if pairs := list(entries(getattr(self, name))):
                texts[name] = ", ".join(_spelt(arm, entry) for arm, entry in pairs)
        if self.doses:
            texts["doses"] = ",".join(map(str, self.doses))
        limits = {"budget": self.budget, "cutoff": self.cutoff}
        return texts | {name: f"{value:.15g}" for name, value in limits.items() if value is not None}


def check_labels(labels: Iterable[Label], levels: Levels) -> list[Label]:
    """Return those `labels` (categories that the policy names and no row has) that the training data lacked too.

    Raise SetupError if one looks like a misspelling of a training category in `levels`.
    """
    unknown = []
    for label in sorted(labels):
        known = levels.get(key(label.column), [])
        if level_named(label.text, known) is None:
            if label.text != NA and (hint := suggestion(label.text, known)):
                raise SetupError(f"{no_row_has(label)} No training row had it either.{private(hint)}")
            unknown.append(label)
    return unknown


def labels_unseen(goal: Goal, known: Vocabulary) -> list[str]:
    """Return a note for each category that the goal names and training lacked. A likely misspelling raises an error."""
    unknown = check_labels(set(goal.labels), known.levels)
    return [no_row_has(label) for label in unknown if key(label.column) in known.levels]


def no_row_has(label: Label) -> str:
    """Return the message that no row has this category in its column."""
    return f"No row has {quote(label.text)} in column {quote(label.column)}."


def check_names(given: Iterable[str], known: list[str], kind: str) -> None:
    """Raise InputError for a name in `given` that is not `known`, and suggest the nearest. `kind` is its noun."""
    for name in given:
        if name not in known:
            hint = suggestion(name, known) or f" Choose from {', '.join(known)}."
            raise InputError(f"There is no {kind} {quote(name)}.{hint}")


def _spelt(arm: Any, entry: Any) -> str:
    text = getattr(entry, "__name__", str(entry).strip())
    return text if arm == EVERY_ARM else f"{arm}: {text}"


def _by_arm(given: Any) -> Any:
    if given is None:
        return None
    texts: dict[str, list[str]] = {}
    for arm, entry in entries(given):
        if callable(entry):
            raise InputError("Only an expression can be kept in a bundle, but the policy has a Python function.")
        texts.setdefault(str(arm), []).append(str(entry).strip())
    stored = {arm: each[0] if len(each) == 1 else each for arm, each in texts.items()}
    return stored[EVERY_ARM] if list(stored) == [EVERY_ARM] else stored
