"""A treatment rule that the user wrote: an expression or a column that gives each row an arm."""

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.language import Expression, Label, Node, call, evaluate
from ccn_tasks.decision.expressions.scope import Scope
from ccn_tasks.errors import InputError, listing, quote


class TreatmentRule:
    """A user's treatment rule, parsed. `tree` gives the index of each row's arm, or NaN where the rule gives none.

    >>> rule = TreatmentRule('where(age > 60, "E-Mail", "control")', load(folder).arms)
    >>> rule.arms(Columns(people))
    array([0, 0, 0, 1])
    """

    def __init__(self, text: str, arms: Arms, scope: Scope | None = None) -> None:
        self.expression = Expression(text, scope, gives_arm=True)
        self._arms = arms
        if self.expression.tree.has_y or self.expression.tree.statistics:
            raise self.expression.refusal("uses the outcome, which a rule cannot know")
        self.tree = self._positions(self.expression.tree)
        self.inputs = self.tree.inputs

    def __str__(self) -> str:
        return str(self.expression)

    def arms(self, columns: Columns) -> np.ndarray:
        """Return the index of the arm that the rule gives each row, eligible or not (see `Goal.allowed`)."""
        with np.errstate(all="ignore"):
            positions = evaluate(NUMPY, self.tree, None, columns) + np.zeros(len(columns.positions))
        if np.isnan(positions).any():
            at = int(np.isnan(positions).argmax())
            gap = columns.gap(self.inputs, at)
            why = (
                f"column {quote(gap)} is empty there. Test for that with missing()" if gap else "it gives another value"
            )
            raise InputError(
                f"The rule {quote(self)} must give one of the arms {listing(self._arms.names)}, but in "
                f"{columns.row(at)} {why}."
            )
        return positions.astype(int)

    def _positions(self, node: Node) -> Node:
        if node.op == "where":
            return call("where", node.args[0], *map(self._positions, node.args[1:]))
        if node.op in ("text", "number"):
            named = int(node.value) if node.op == "number" and node.value.is_integer() else node.value
            return Node("number", value=float(self._arms.index(named)))
        position = Node("number", value=np.nan)
        for at, arm in enumerate(self._arms.values):
            if node.op == "column" and isinstance(node.value, str):
                position = call("where", Node("column", value=Label(node.value, str(arm))), at, position)
            elif not isinstance(arm, str):
                position = call("where", call("==", node, float(arm)), at, position)
        if position.op == "number":
            example = f"where(TEST, {quote(self._arms.names[-1])}, {quote(self._arms.names[0])})"
            raise self.expression.refusal(f"gives a number, but the arms have names. Write {example}")
        return position
