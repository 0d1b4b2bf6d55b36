"""What the names in an expression mean, given what the model was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ccn_tasks.data.cells.names import Header, Labels, key
from ccn_tasks.data.cells.values import BOOLEANS
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.roles import outcome_names
from ccn_tasks.decision.expressions.columns import Levels, levels_of
from ccn_tasks.decision.expressions.language import COMPARISONS, Expression, Label, Node, call
from ccn_tasks.errors import listing, quote
from ccn_tasks.outcome.predictor import Predictor

if TYPE_CHECKING:
    from ccn_tasks.data.study.sample import Sample


@dataclass(frozen=True)
class Vocabulary:
    """The names that a policy may use: the arms, roles, covariates and categories of a model or a training sample."""

    arms: Arms
    roles: Mapping[str, Any] = field(default_factory=dict)  # the column that has each role
    covariates: Sequence[str] = ()
    levels: Levels = field(default_factory=dict)
    horizon: float | None = None
    scores: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # each ordered label's number, by outcome

    @classmethod
    def of_model(cls, model: Predictor) -> "Vocabulary":
        """Return the vocabulary of a fitted model, for scoring."""
        encoder = model.encoder
        arms = model.at_doses().arms
        scores = model.study.get("scores", {})
        return cls(arms, model.study["roles"], encoder.names, levels_of(encoder), model.support.horizon, scores)

    @classmethod
    def of_sample(cls, sample: "Sample") -> "Vocabulary":
        """Return the vocabulary of a training sample, for checking a policy before a model is fitted."""
        others = sample.personal.select_dtypes("category")
        levels = sample.levels | {key(name): list(column.cat.categories) for name, column in others.items()}
        return cls(
            sample.arms,
            asdict(sample.roles),
            list(sample.covariates),
            levels,
            sample.horizon,
            sample.notes.get("scores", {}),
        )

    def at_doses(self, doses: Any) -> "Vocabulary":
        """Return a copy whose arms are these doses, or this vocabulary itself if `doses` is None."""
        return self if doses is None else replace(self, arms=self.arms.at_doses(doses))

    def role_of(self, column: str) -> str | None:
        """Return "outcome", "treatment" or "event" if the column has that role, and otherwise None."""
        return self._later.get(self._header.get(column) or "")

    def position(self, outcome: str) -> int:
        """Return the index, among the study's outcomes, of the outcome with this name."""
        return outcome_names(self.roles).index(self._header.get(outcome) or "")

    @cached_property
    def _later(self) -> dict[str, str]:
        others = {name: role for role in ("treatment", "event") if (name := self.roles.get(role))}
        return dict.fromkeys(outcome_names(self.roles), "outcome") | others

    @cached_property
    def _header(self) -> Header:
        return Header([*self.covariates, *self._later])


@dataclass(frozen=True)
class Scope:
    """Resolves the names in an expression to outcomes, the treatment or columns, for one candidate `arm`.

    An outcome's name means that outcome under the arm, and the treatment's name means the arm. A treatment rule has no
    candidate arm, so all its names are columns. `texts` holds the categories that the policy compares each column with,
    by the column's normalised name.
    """

    known: Vocabulary
    texts: Mapping[str, tuple[str, ...]]
    arm: int | None = None

    def __call__(self, expression: Expression) -> Node:
        """Return the expression's tree, with its names resolved to outcomes, the candidate arm or columns."""
        return self._bound(expression.tree, expression)

    def is_dose(self, column: str) -> bool:
        """Return whether this name is that of a dose treatment, and so stands for the candidate dose."""
        return self.arm is not None and bool(self.known.arms.doses) and self.known.role_of(column) == "treatment"

    def _bound(self, node: Node, expression: Expression) -> Node:
        if node.op == "column":
            return self._column(node, expression)
        args = tuple(self._bound(arg, expression) for arg in node.args)
        outcome = next((arg.value for arg in args if arg.op == "y"), None)
        if node.op in COMPARISONS and outcome is not None:
            args = tuple(self._score(outcome, arg.value, expression) if arg.op == "text" else arg for arg in args)
        return node._replace(args=args)

    def _score(self, outcome: int, text: str, expression: Expression) -> Node:
        """Return a node that holds the number for one of an outcome's labels, or raise InputError if it has none."""
        name = next(iter(outcome_names(self.known.roles)[outcome:]), "y")
        scores = {} if self.known.roles.get("time") else self.known.scores.get(name, {})  # a change has no label
        if (at := Labels(list(scores)).get(text)) is not None:
            return Node("number", value=float(list(scores.values())[at]))
        if scores:
            raise expression.refusal(f"names {quote(text)}, but the labels of {quote(name)} are {listing(scores)}")
        if key(text) not in BOOLEANS:
            raise expression.refusal(f"tests the outcome {quote(name)} as a category, but it is a number")
        return Node("number", value=BOOLEANS[key(text)])

    def _column(self, node: Node, expression: Expression) -> Node:
        label = node.value if isinstance(node.value, Label) else None
        name = label.column if label else node.value
        role = None if self.arm is None else self.known.role_of(name)
        if role == "outcome":
            return self._outcome(name, label, expression)
        if role == "treatment":
            return Node("number", value=self._candidate(name, label, expression))
        if role == "event":
            raise expression.refusal(f"uses {quote(name)}, which is not known when the choice is made")
        return node._replace(value=label._replace(beside=self.texts.get(key(name), ()))) if label else node

    def _outcome(self, name: str, label: Label | None, expression: Expression) -> Node:
        outcome = Node("y", value=self.known.position(name))
        if outcome.value in expression.tree.outcomes:
            raise expression.refusal(
                f"names the outcome both as y and as {quote(name)}, and each means the outcome under the candidate "
                "arm. To use an earlier value from the cohort, give its column another name"
            )
        return outcome if label is None else call("==", outcome, self._score(outcome.value, label.text, expression))

    def _candidate(self, name: str, label: Label | None, expression: Expression) -> float:
        arms = self.known.arms
        if label:
            return float(not label.asks_if_empty and arms.index(label.text) == self.arm)
        assert self.arm is not None
        if isinstance(value := arms.values[self.arm], str):
            raise expression.refusal(
                f"uses the treatment {quote(name)} as a number, but the arms have names. Test it, as in "
                f"{name} == {quote(value)}"
            )
        return float(value)
