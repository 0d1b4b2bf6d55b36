"""The utility language. Text is parsed into a tree of known operations, and never executed."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

from ccn_tasks.arrays import NUMPY, Array, Ops
from ccn_tasks.errors import InputError, quote, suggestion

MAX_LENGTH, MAX_NODES = 4000, 500
FUNCTIONS = {
    "min": (2, 99),
    "max": (2, 99),
    "abs": (1, 1),
    "exp": (1, 1),
    "log": (1, 1),
    "sqrt": (1, 1),
    "where": (3, 3),
}
ARITHMETIC: dict[str, Callable] = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
COMPARISONS: dict[str, Callable] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_SYMBOLS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.And: "and",
    ast.Or: "or",
}


class Node(NamedTuple):
    """An operation on `args`, or a leaf: "y", "number" or "column", the last two with a `value`."""

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None

    def walk(self) -> Iterator["Node"]:
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += node.args

    @property
    def has_y(self) -> bool:
        return any(node.op == "y" for node in self.walk())


class Expression:
    def __init__(self, text: str) -> None:
        self.text = text = text.strip()
        if len(text) > MAX_LENGTH:
            raise InputError(f"An expression may have {MAX_LENGTH:,} characters, but this one has {len(text):,}.")
        self._quoted: dict[str, str] = {}
        source = re.sub("`([^`]+)`", self._stand_in, text)
        try:
            if "#" in source:
                raise SyntaxError("# has no meaning")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(" ".join(source.split()), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            why = getattr(error, "msg", "it is nested too deeply")
            raise self._refusal(f"cannot be read: {why}. Put backticks round a column name with spaces") from None
        if sum(isinstance(node, ast.expr) for node in ast.walk(tree)) > MAX_NODES:
            raise self._refusal(f"is too long: the limit is {MAX_NODES} numbers, names and operations")
        try:
            self.tree = self._convert(tree, 0)
        except OverflowError:
            raise self._refusal("holds a number that is too large") from None
        self.columns = sorted({node.value for node in self.tree.walk() if node.op == "column"})

    def __str__(self) -> str:
        return self.text

    def _stand_in(self, match: re.Match) -> str:
        name = f"__column{len(self._quoted)}"
        self._quoted[name] = match[1]
        return f" {name} "

    def _refusal(self, why: str) -> InputError:
        return InputError(f"The expression {quote(self.text)} {why}.")

    def _convert(self, node: ast.expr, depth: int) -> Node:
        if depth > 150:
            raise self._refusal("is nested too deeply: the limit is 150 levels")

        def build(op: str, *parts: ast.expr) -> Node:
            return Node(op, tuple(self._convert(part, depth + 1) for part in parts))

        def chain(op: str, parts: list[Node]) -> Node:
            return reduce(lambda left, right: Node(op, (left, right)), parts)

        match node:
            case ast.Constant(value=int() | float() as number):
                return Node("number", value=float(number))
            case ast.Name(id=name):
                return Node("y") if name == "y" else Node("column", value=self._quoted.get(name, name))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                return build("-" if isinstance(sign, ast.USub) else "+", ast.Constant(0), operand)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return build("==", operand, ast.Constant(0))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
                return build(_SYMBOLS[type(op)], left, right)
            case ast.BoolOp(op=logic, values=parts):
                return chain(_SYMBOLS[type(logic)], [build("!=", part, ast.Constant(0)) for part in parts])
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _SYMBOLS for op in ops):
                if len(ops) > 1 and any(isinstance(n, ast.Compare) for side in rest[:-1] for n in ast.walk(side)):
                    raise self._refusal("nests one chain of comparisons in another. Join them with and")
                sides = [left, *rest]
                return chain("and", [build(_SYMBOLS[type(op)], *sides[at : at + 2]) for at, op in enumerate(ops)])
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                if name not in FUNCTIONS:
                    known = f"The functions are {', '.join(FUNCTIONS)}.{suggestion(name, FUNCTIONS)}"
                    raise InputError(f"The expression {quote(self.text)} calls {quote(name)}. {known}")
                least, most = FUNCTIONS[name]
                if not least <= len(args) <= most:
                    takes = f"{least} to {most}" if most > least else least
                    raise self._refusal(f"gives {name} {len(args)} arguments, but it takes {takes}")
                call = build(name, *args)
                return chain(name, list(call.args)) if most > least else call
        hint = " Write a power as **." if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor) else ""
        raise self._refusal(
            f"uses something outside the utility language.{hint} The language has y, numbers, numeric columns, "
            f"+ - * / **, comparisons, and, or, not, {', '.join(FUNCTIONS)}"
        )


def evaluate(xp: Ops, node: Node, y: Array, columns: Mapping[str, Array]) -> Array:
    """The value of a tree. True is 1 and false is 0. A missing value stays missing, through comparisons too."""
    if node.op == "number":
        return NUMPY.constant(node.value)
    if not node.args:
        return y if node.op == "y" else columns[node.value]
    return apply(xp, node.op, [evaluate(xp, arg, y, columns) for arg in node.args])


def apply(xp: Ops, op: str, args: list[Array]) -> Array:
    xp = xp.for_values(args)
    if op in ARITHMETIC:
        return ARITHMETIC[op](*args)
    if op in ("and", "or"):
        return args[0] * args[1] if op == "and" else args[0] + args[1] - args[0] * args[1]
    if op in COMPARISONS:
        return xp.where(xp.isnan(args[0]) | xp.isnan(args[1]), float("nan"), xp.double(COMPARISONS[op](*args)))
    if op == "where":
        return xp.where(xp.isnan(args[0]), float("nan"), xp.where(xp.equal(args[0], 0.0), args[2], args[1]))
    return getattr(xp, {"min": "minimum", "max": "maximum", "**": "power"}.get(op, op))(*args)
