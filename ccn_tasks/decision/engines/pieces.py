"""Finding the outcome values at which a utility jumps or bends, and whether it is linear between them."""

from collections.abc import Collection
from itertools import product
from typing import NamedTuple, TypeGuard

import numpy as np

from ccn_tasks.arrays import NUMPY, InferenceOps, Operand
from ccn_tasks.decision.expressions.language import COMPARISONS, Inputs, Node, apply, call, evaluate

FLAT = 0
STRAIGHT = 1
CURVED = 2
MAX_LINES = 16
MAX_BREAKS = 40
_ZERO = np.float64(0)
_ONE = np.float64(1)
_UNDO = {"exp": "log", "log": "exp", "+": "-", "-": "+", "*": "/", "/": "*"}


class Shape(NamedTuple):
    """How a tree varies with y between its breaks: `degree` is FLAT (constant), STRAIGHT (linear) or CURVED.

    `lines` holds the (slope, intercept) of every line that the tree may equal, or is None if those are not known.
    """

    degree: int
    lines: list[tuple[Operand, Operand]] | None


class Pieces:
    """A utility as a piecewise function of y.

    `breaks` are the sorted values of y at which it may change form, and `degree` is its form between them (see
    `Shape`). `rough` is true if some breaks could not be solved for.
    """

    def __init__(self, xp: InferenceOps, tree: Node, columns: Inputs) -> None:
        self.xp = xp
        self.columns = columns
        self.rough = False
        self._roots: list[Operand] = []
        degree = self._shape(tree).degree
        self.degree = CURVED if self.rough else degree
        self.breaks = ordered(xp, self._roots)

    def _shape(self, node: Node) -> Shape:
        if not node.has_y:
            return Shape(FLAT, [(_ZERO, evaluate(self.xp, node, None, self.columns))])
        if node.op == "y":
            return Shape(STRAIGHT, [(_ONE, _ZERO)])
        op = node.op
        if op in COMPARISONS:
            node = self._unwrapped(node)
        parts = [self._shape(arg) for arg in node.args]
        degree = max(part.degree for part in parts)
        if op in ("+", "-"):
            return self._sum(op, *parts)
        if op in ("*", "/") and (parts[1].degree == FLAT or (op == "*" and parts[0].degree == FLAT)):
            varied, flat = parts if parts[1].degree == FLAT else parts[::-1]
            pairs = _pairs(varied, flat)
            return Shape(degree, pairs and [(self._do(op, a, c), self._do(op, b, c)) for (a, b), (_, c) in pairs])
        if op in COMPARISONS or op in ("min", "max"):
            self._break_at_zero(self._sum("-", *parts))
        elif op in ("abs", "log", "sqrt"):
            self._break_at_zero(parts[0], needed=op == "abs")
        if op in COMPARISONS or op in ("and", "or"):
            return Shape(FLAT, [(_ZERO, _ZERO), (_ZERO, _ONE)])
        if op == "abs":
            parts.append(self._sum("-", Shape(FLAT, [(_ZERO, _ZERO)]), parts[0]))
        if op in ("abs", "min", "max", "where"):
            first, second = parts[-2:]
            known = first.lines and second.lines and first.lines + second.lines
            return Shape(max(first.degree, second.degree), known if known and len(known) <= MAX_LINES else None)
        return Shape(FLAT if degree == FLAT else CURVED, None)

    def _unwrapped(self, node: Node) -> Node:
        """Return a comparison that breaks at the same y, with curves undone: log(y) > c becomes y > exp(c)."""
        inner, other = node.args if node.args[0].has_y else node.args[::-1]
        while not other.has_y and any(part.op in ("exp", "log", "sqrt", "**") for part in inner.walk()):
            op = inner.op
            (first, *rest) = inner.args
            if op in ("exp", "log", "sqrt"):
                if op != "exp":
                    self._break_at_zero(self._shape(first), needed=False)
                inner = first
                other = call("**", other, 2.0) if op == "sqrt" else call(_UNDO[op], other)
            elif op == "**" and rest[0].op == "number" and rest[0].value == 2:
                inner = call("abs", first)
                other = call("sqrt", other)
            elif op in _UNDO and not rest[0].has_y:
                inner = first
                other = call(_UNDO[op], other, rest[0])
            elif op in ("+", "-", "*") and not first.has_y:
                inner = rest[0]
                other = call("-", first, other) if op == "-" else call(_UNDO[op], other, first)
            else:
                break
        return Node(node.op, (inner, other))

    def _sum(self, op: str, left: Shape, right: Shape) -> Shape:
        pairs = _pairs(left, right)
        lines = pairs and [(self._do(op, a, c), self._do(op, b, d)) for (a, b), (c, d) in pairs]
        return Shape(max(left.degree, right.degree), lines)

    def _do(self, op: str, left: Operand, right: Operand) -> Operand:
        return _ZERO if op in "*/" and left is _ZERO else apply(self.xp, op, [left, right])

    def _break_at_zero(self, shape: Shape, needed: bool = True) -> None:
        if shape.degree == FLAT:
            return
        if shape.lines is None or len(self._roots) + len(shape.lines) > MAX_BREAKS:
            self.rough |= needed
            return
        for slope, intercept in shape.lines:
            if not (is_number(slope) and slope == 0):
                root = -intercept / slope
                xp = self.xp.for_values([root])
                self._roots.append(xp.where(xp.isfinite(root), xp.clip(root, -1e120, 1e120), 0.0))


def direction(node: Node) -> Node | None:
    """Return a tree without y that is positive if `node` rises with y and negative if it falls, or None if unknown."""
    if len(node.outcomes) > 1:
        return None
    if not node.has_y or node.op == "y":
        return Node("number", value=float(node.has_y))
    varied = [at for at, arg in enumerate(node.args) if arg.has_y]
    slopes = [direction(arg) for arg in node.args]
    if any(slope is None for slope in slopes):
        return None
    if node.op in ("+", "-") and (len(varied) == 1 or is_straight(node)):
        return call(node.op, *slopes)
    if len(varied) > 1:
        return None
    if node.op == "*" or (node.op == "/" and varied == [0]):
        return call(node.op, slopes[varied[0]], node.args[1 - varied[0]])
    if node.op == "**" and varied == [0] and not node.args[1].is_personal:
        # A fractional power has no value below zero, where a whole one may turn round.
        return call("*", slopes[0], node.args[1]) if evaluate(NUMPY, node.args[1], None, {}) % 1 else None
    if node.op in (">", ">=", "<", "<="):
        return call("-", *(slopes if ">" in node.op else slopes[::-1]))
    return slopes[varied[0]] if node.op in ("min", "max", "exp", "log", "sqrt") else None


def is_straight(node: Node) -> bool:
    """Return whether a tree is linear in the outcomes. If it is a + b * y, its `direction` is b itself."""
    varied = [arg for arg in node.args if arg.has_y]
    return not varied or (is_additive(node) and node.op != "where" and all(map(is_straight, varied)))


def is_additive(node: Node) -> bool:
    """Return whether the mean of the node's operation equals that operation on the means of its arguments."""
    varied = [at for at, arg in enumerate(node.args) if arg.has_y]
    is_scaled = (node.op == "*" and len(varied) == 1) or (node.op == "/" and varied == [0])
    return node.op in ("+", "-") or is_scaled or (node.op == "where" and 0 not in varied)


def terms(node: Node) -> list[Node]:
    """Split a tree of several outcomes into terms whose means determine its mean. A term may still read several."""
    if len(node.outcomes) > 1 and is_additive(node):
        return [term for arg in node.args if arg.has_y for term in terms(arg)]
    return [node]


def parts_in(node: Node, outcome: int, whole: Collection[str] = ()) -> list[Node]:
    """Return the largest subtrees that read this outcome and no other. An operation listed in `whole` is not split."""
    if outcome not in node.outcomes:
        return []
    if node.outcomes == [outcome] or node.op in whole:
        return [node]
    return [part for arg in node.args for part in parts_in(arg, outcome, whole)]


def ordered(xp: InferenceOps, values: list[Operand]) -> list[Operand]:
    """Return the values in ascending order, without repeated scalars. Arrays are sorted separately for each row."""
    done: list[Operand] = [
        np.float64(value) for value in sorted({float(value) for value in values if is_number(value)})
    ]
    for value in (value for value in values if not is_number(value)):
        for at, other in enumerate(done):
            done[at] = xp.minimum(other, value)
            value = xp.maximum(other, value)
        done.append(value)
    return done


def is_number(value: object) -> TypeGuard[np.float64]:
    """Return whether a value is a NumPy scalar or 0-d array, and so is the same for every row."""
    return isinstance(value, np.ndarray | np.generic) and value.ndim == 0


def _pairs(left: Shape, right: Shape) -> list | None:
    if left.lines and right.lines and len(left.lines) * len(right.lines) <= MAX_LINES:
        return list(product(left.lines, right.lines))
    return None
