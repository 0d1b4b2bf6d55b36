"""What a fitted model and a loaded bundle have in common: from a table to distributions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from ccn_tasks.arrays import A, InferenceOps, Ops
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.files.reading import as_frame, like
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.doses import as_dose
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.roles import outcome_names
from ccn_tasks.errors import InputError, listing, quote, suggestion
from ccn_tasks.outcome.distributions import Distribution, TimeToEvent
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import Support

Cells = dict[str, np.ndarray]


@dataclass(frozen=True)
class Members:
    """The ensemble's weights, as a manifest stores them. Member `r * folds + k` is learner r, fitted without fold k."""

    recipes: list[str]  # the learners' names
    weights: list[float]
    folds: int
    arm_rows: list[float]  # the effective number of training rows in each arm

    @property
    def share(self) -> np.ndarray:
        """Each member's weight in the mixture. They sum to one."""
        return np.repeat(self.weights, self.folds) / self.folds


class Predictor(ABC):
    """A trained model. A subclass gives `laws`, and the distributions and effects follow from that.

    The arms of a model of a dose are its groups. `at_doses` gives the same model, with any doses for its arms.
    """

    encoder: Encoder
    support: Support
    arms: Arms
    members: Members
    study: dict[str, Any]  # the roles of the columns, and what was left out
    teacher: "Predictor | None" = None  # the ensemble that this model was distilled from
    copula: np.ndarray | None = None  # with several outcomes, its correlations as (arms, outcomes, outcomes)
    tells_support_by_arm = True  # bundles of formats 1 to 3 tell only whether a row is supported under all arms
    trained: "Predictor | None" = None  # the model that `under` made this one from

    @abstractmethod
    def laws(self, cells: Cells) -> tuple[list[Law[np.ndarray]], np.ndarray]:
        """Return each arm's predicted law, and an (arms, rows) mask of where the training data support it."""

    def laws_at(self, cells: Cells, dose: np.ndarray) -> list[Law[np.ndarray]]:
        """For a model of a dose, return each outcome's law with each row at its own dose."""
        raise NotImplementedError

    def at_doses(self, doses: Any = None) -> Self:
        """Return the model with these doses as its arms. None keeps doses chosen earlier, or else uses the grid."""
        return self if doses is None and self.trained else self.under(self.arms.at_doses(doses))

    def under(self, arms: Arms) -> Self:
        """Return a copy of a dose model with these doses as its arms. A model of discrete arms is returned as it is.

        Each dose takes the copula and the count of training rows from the nearest group of doses.
        """
        trained = self.trained or self
        if arms.doses is None:
            return self
        groups = trained.arms.nearest(np.array(arms.values))
        other = copy(self)
        other.trained = trained
        other.arms = replace(arms, doses=trained.arms.doses)  # the arms may be those of another table
        other.members = replace(trained.members, arm_rows=[trained.members.arm_rows[at] for at in groups])
        other.copula = None if trained.copula is None else trained.copula[groups]
        other.teacher = trained.teacher and trained.teacher.under(arms)
        return other

    def after(self, periods: int | None) -> Self:
        """For a roll-out, return the model of the change this many periods after the start. None returns this model."""
        if periods is None:
            return self
        check_after(self.study, periods)
        other = copy(self)
        other.encoder = replace(self.encoder, after=int(periods))
        return other

    def _offering(self, doses: Any) -> "Predictor":
        return self.at_doses(doses)

    @property
    def ensemble(self) -> "Predictor":
        """The ensemble that this model was distilled from, or else this model. Its members' spread gives intervals."""
        return self.teacher or self

    @property
    def outcomes(self) -> list[str]:
        """The names of the outcomes."""
        return outcome_names(self.study["roles"])

    @property
    def supports(self) -> list[Support]:
        """The `Support` (the possible values) of each outcome. `support` is the first outcome's."""
        return [self.support]

    def position(self, outcome: str | None) -> int:
        """Return the index of the named outcome, or raise `InputError`. None and `y` stand for the first outcome."""
        if outcome in (None, "y"):
            return 0
        if (name := Header(self.outcomes).get(str(outcome))) is None:
            hint = suggestion(str(outcome), self.outcomes)
            raise InputError(f"There is no outcome {quote(outcome)}. The outcomes are {listing(self.outcomes)}.{hint}")
        return self.outcomes.index(name)

    def margin(self, outcome: str | None) -> "Predictor":
        """Return the model of the outcome with this name. For the first outcome, that is this model itself."""
        return _Margin(self, at) if (at := self.position(outcome)) else self

    def complier_effects(self, cells: Cells, outcome: int) -> np.ndarray | None:
        """Return the complier effects on the outcome at this position as (arms, rows), or None if none were learned.

        An arm with no compliers has NaN.
        """
        return None

    def joined(self, by_outcome: Sequence[Sequence[Law[A]]]) -> list[Law[A]]:
        """Return each arm's joint law of all the outcomes, by joining `by_outcome[outcome][arm]` with the copula."""
        if self.copula is None:
            return list(by_outcome[0])
        return [
            replace(first, further=tuple(further), correlation=correlation)
            for correlation, first, *further in zip(self.copula, *by_outcome, strict=True)
        ]

    def frame(self, data: Any) -> pd.DataFrame:
        """Return the data as a DataFrame. An array's columns are given the training columns' names, in order."""
        table = as_frame(data)
        if not hasattr(type(data), "columns") and (order := self.study.get("input_order", self.encoder.names)):
            if table.shape[1] != len(order):
                raise InputError(f"X must have {len(order)} columns, as in training, but it has {table.shape[1]}.")
            table.columns = order
        return table

    @property
    def id(self) -> str | None:
        """The name of the id column in training, if there was one."""
        return self.study["roles"]["id"]

    def predict(
        self, data: Any, *, outcome: str | None = None, doses: Any = None, after: int | None = None
    ) -> dict[Any, Distribution]:
        """Return a dict from each arm to every row's outcome distribution. `outcome` picks one of several outcomes.

        Where the treatment is an amount, there is one for each of the `doses`. In a roll-out, the outcome is the change
        this many periods `after` the start.

        >>> list(model.predict(people))
        ['control', 'E-Mail']
        """
        model = self._offering(doses).after(after).margin(outcome)
        laws, _ = model.laws(model.encoder.cells(self.frame(data)))
        kind = Distribution if model.support.horizon is None else TimeToEvent
        by_arm = {arm: kind(law, self.members.share) for arm, law in zip(model.arms.values, laws, strict=True)}
        # The keys are the caller's own numbers, to their last digits.
        return {dose: by_arm[as_dose(dose)] for dose in doses} if np.ndim(doses) else by_arm

    def effect(
        self, data: Any, arm: Any = None, *, outcome: str | None = None, doses: Any = None, after: int | None = None
    ) -> np.ndarray | pd.DataFrame:
        """Each row's conditional average treatment effect (CATE), against the reference arm.

        It is an array if there is one other arm or `arm` names one, and else a table with a column for each.

        >>> np.sign(model.effect(people))
        array([-1., -1.,  1.,  1.])
        """
        model = comparing(self._offering, arm, doses).after(after).margin(outcome)
        reference = model.arms.need_reference("An effect")
        table = self.frame(data)
        cells = model.encoder.cells(table)
        size = 1 + 2_000_000 // (100 * len(model.arms) + len(self.support.atoms))
        parts = (
            {name: column[at : at + size] for name, column in cells.items()}
            for at in range(0, max(len(table), 1), size)
        )
        means = np.hstack([[self.members.share @ law.mean() for law in model.laws(part)[0]] for part in parts])
        return like(data, model.against_reference(means - means[reference], arm, table.index))

    def against_reference(self, effects: np.ndarray, arm: Any, index: pd.Index) -> np.ndarray | pd.DataFrame:
        """Select from `effects`, (arms, rows), those of `arm`, or else of every arm but the reference.

        The result is an array for one arm, and else a DataFrame with this index and a column for each arm.
        """
        others = [at for at in range(len(effects)) if at != self.arms.reference]
        by_arm = {self.arms.values[at]: effects[at] for at in (others if arm is None else [self.arms.index(arm)])}
        return by_arm.popitem()[1] if len(by_arm) == 1 else pd.DataFrame(by_arm, index=index)


def check_after(study: dict[str, Any], periods: int | None) -> None:
    """Raise `InputError` unless `periods` is None, or the study is a roll-out that saw that period after the start."""
    if periods is None:
        return
    if "roll_out" not in study:
        raise InputError("The periods after the start are for a roll-out, but this model was trained without --time.")
    last = study["roll_out"]["last_period"]
    if periods not in range(last + 1):
        raise InputError(
            f"The periods after the start must be a whole number from 0 to {last}, the most that training saw, but "
            f"they are {periods!r}."
        )


def comparing(offering: Callable[[Any], Predictor], arm: Any, doses: Any) -> Predictor:
    """Return the model whose arms are those that an effect compares. `offering` gives the model at any doses.

    Those are `arm` and the reference if `arm` is given. Otherwise they are the `doses`, and the reference too if only
    one is named. A model with plain arms keeps them all.
    """
    model = offering(doses)
    if len(model.arms) == 1:
        model = model.under(offering(None).arms.beside(doses))
    return model if arm is None else model.under(model.arms.beside(arm))


class _Margin(Predictor):
    """A view of one outcome of a model of several, which behaves as a model of that outcome alone."""

    def __init__(self, whole: Predictor, outcome: int) -> None:
        self._whole = whole
        self._outcome = outcome
        self.encoder = whole.encoder
        self.support = whole.supports[outcome]
        self.arms = whole.arms
        self.members = whole.members
        self.study = whole.study | {
            "roles": whole.study["roles"] | {"outcome": whole.outcomes[outcome], "received": None}
        }
        self.teacher = whole.teacher and _Margin(whole.teacher, outcome)
        self.trained = whole.trained

    def under(self, arms: Arms) -> Self:
        return type(self)(self._whole.under(arms), self._outcome)

    def laws_at(self, cells: Cells, dose: np.ndarray) -> list[Law[np.ndarray]]:
        return [self._whole.laws_at(cells, dose)[self._outcome]]

    def laws(self, cells: Cells) -> tuple[list[Law[np.ndarray]], np.ndarray]:
        laws, supported = self._whole.laws(cells)
        return [law.margin(self._outcome) for law in laws], supported


def make_law(xp: Ops[A], support: Support, mass: A, location: A | None, scale: A | None) -> Law[A]:
    """Build a `Law` from a network's output for one arm. `mass` holds the point masses, then the mixture weights."""
    xp = cast(InferenceOps[A], xp)  # training calls none of the methods that need more than `Ops`
    atoms = len(support.atoms)
    if not support.body:
        return Law(xp, support, None, None, None, mass)
    if not atoms:
        return Law(xp, support, mass, location, scale, None)
    return Law(xp, support, mass[:, atoms:], location, scale, mass[:, :atoms])
