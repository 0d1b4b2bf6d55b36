"""The utility language. Text is parsed into a tree of known operations, and never executed.

An expression has the outcomes, of which `y` is the first, numbers, columns, arithmetic, comparisons, logic and the
`FUNCTIONS`. docs/scoring.md is its manual.

>>> utility = Expression("max(y - `list price`, 0) - 2 * (age < 30)")
>>> utility.columns
['age', 'list price']
>>> columns = {"list price": np.array([4.0, 4.0, 12.0]), "age": np.array([25.0, 60.0, 60.0])}
>>> evaluate(NUMPY, utility.tree, 10.0, columns)
array([4., 6., 0.])
>>> Expression("y + lg(y)")
Traceback (most recent call last):
ccn_tasks.errors.InputError: The expression "y + lg(y)" calls "lg". The functions are ... Did you mean "log"?
"""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import reduce
from typing import Any, NamedTuple, cast

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps, Operand
from ccn_tasks.data.cells.names import key
from ccn_tasks.data.cells.values import MISSING, NA
from ccn_tasks.errors import InputError, quote, suggestion

MAX_LENGTH = 4000
MAX_NODES = 500
FUNCTIONS = {
    "min": (2, 99),
    "max": (2, 99),
    "abs": (1, 1),
    "exp": (1, 1),
    "log": (1, 1),
    "sqrt": (1, 1),
    "where": (3, 3),
    "missing": (1, 1),
    "mean": (1, 1),
    "std": (1, 1),
    "quantile": (2, 2),
    "cvar": (2, 2),
    "prob": (1, 1),
}
ANY_GAP = "nan"  # unlike a test against "", it does not say that the column holds text
STATISTICS = ("mean", "std", "quantile", "cvar")  # prob(test) is parsed as a mean
QUOTED = r"""`[^`]+`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""  # a column's name, or text
_YEAR = r"(?:19|20)\d\d"
_BARE_DATE = re.compile(  # ISO's form, and then those that people also write. Each would pass for arithmetic
    rf"{QUOTED}|(?<![\w.])(?:(?P<iso>{_YEAR}-\d\d-\d\d)|(?P<other>{_YEAR}[-/]\d\d?[-/]\d\d?"
    rf"|\d\d?[-/.]\d\d?[-/.]{_YEAR}|\d\d/\d\d/\d\d|{_YEAR}-(?:0[1-9]|1[0-2])))(?![\w.])"
)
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

Inputs = Mapping[Any, Operand]  # the values of the columns that a tree reads, by name or by `Label`
Outcomes = Operand | dict[int, Any]  # the values of a tree's one outcome, or of each outcome by its position


class Label(NamedTuple):
    """A category test, `column == "text"`, as an input of an expression. It reads as 1, 0, or NaN for an empty cell.

    If the text spells a missing value, the test is whether the cell is empty. `missing(column)` has the text `ANY_GAP`.
    """

    column: str
    text: str
    beside: tuple[str, ...] = ()  # every text that the policy compares the column with. NA may be one

    @property
    def asks_if_empty(self) -> bool:
        """Whether the test is for an empty cell, and not for a category."""
        return self.text != NA and key(self.text) in MISSING


class Node(NamedTuple):
    """A node of an expression tree: an operation `op` on `args`, or a leaf with a `value`.

    A leaf's `op` is "y" (its value is the outcome's index), "number", "text", "column" (a name or a `Label`) or "given"
    (an array that has already been computed for each row).
    """

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all its descendants."""
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += node.args

    @property
    def has_y(self) -> bool:
        """Whether the tree reads any outcome."""
        return any(node.op == "y" for node in self.walk())

    @property
    def outcomes(self) -> list[int]:
        """The positions of the outcomes that the tree reads."""
        return sorted({node.value for node in self.walk() if node.op == "y"})

    @property
    def is_personal(self) -> bool:
        """Whether the tree has a value that may differ from row to row, besides the outcome."""
        return any(node.op in ("column", "given") for node in self.walk())

    @property
    def statistics(self) -> list["Node"]:
        """The tree's calls of `mean`, `std`, `quantile` and `cvar`."""
        return [node for node in self.walk() if node.op in STATISTICS]

    @property
    def inputs(self) -> list[str | Label]:
        """The distinct column names and category tests (`Label`) that the tree reads from a table, sorted."""
        return sorted({node.value for node in self.walk() if node.op == "column"}, key=str)

    def with_statistics(self, value: Callable[["Node"], "Node"]) -> "Node":
        """Return a copy of the tree in which each statistic's node is replaced by `value(node)`."""
        if self.op in STATISTICS:
            return value(self)
        return self._replace(args=tuple(arg.with_statistics(value) for arg in self.args))

    def with_outcome(self, outcome: int, value: Operand) -> "Node":
        """Return a copy of the tree in which the outcome with this index is replaced by the fixed `value`."""
        if self.op == "y" and self.value == outcome:
            return Node("given", value=value)
        return self._replace(args=tuple(arg.with_outcome(outcome, value) for arg in self.args))


Y = Node("y", value=0)


def first_outcome(y: Outcomes) -> Any:
    """Return the first outcome's values if `y` is a dict of outcomes, and otherwise `y` itself."""
    return next(iter(y.values())) if isinstance(y, dict) else y


def each_outcome(y: Outcomes, change: Callable[[Any], Any]) -> Outcomes:
    """Return `y` in the same form (one array, or a dict of them), with `change` applied to each outcome's values."""
    return {at: change(values) for at, values in y.items()} if isinstance(y, dict) else change(y)


def call(op: str, *args: Any) -> Node:
    """Return the tree node that applies `op` to the arguments, which may be trees, numbers or per-row arrays."""
    leaves = (
        arg if isinstance(arg, Node) else Node("number" if isinstance(arg, int | float) else "given", value=arg)
        for arg in args
    )
    return Node(op, tuple(leaves))


def column_names(inputs: Iterable[str | Label]) -> list[str]:
    """Return the sorted, distinct names of the columns that these inputs read."""
    return sorted({each.column if isinstance(each, Label) else each for each in inputs})


class Expression:
    """An expression's text, parsed into a `tree` that reads `columns`. Text outside the language raises InputError.

    With `gives_arm`, which is for treatment rules, the expression's value may be text (an arm's name). `scope` resolves
    the names of outcomes and of the treatment. Without it, every name but y is a column.
    """

    def __init__(
        self, text: str, scope: Callable[["Expression"], Node] | None = None, *, gives_arm: bool = False
    ) -> None:
        self.text = text = text.strip()
        if len(text) > MAX_LENGTH:
            raise InputError(f"An expression may have {MAX_LENGTH:,} characters, but this one has {len(text):,}.")
        self._quoted: dict[str, str] = {}
        source = re.sub(QUOTED, self._stand_in, _BARE_DATE.sub(self._quoted_date, text))
        try:
            if "#" in re.sub(QUOTED, "", source):
                raise SyntaxError("# has no meaning")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(" ".join(source.split()), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            why = getattr(error, "msg", "it is nested too deeply")
            raise self.refusal(f"cannot be read: {why}. Put backticks round a column name with spaces") from None
        if sum(isinstance(node, ast.expr) for node in ast.walk(tree)) > MAX_NODES:
            raise self.refusal(f"is too long: the limit is {MAX_NODES} numbers, names and operations")
        try:
            self.tree = self._convert(tree, 0)
        except OverflowError:
            raise self.refusal("holds a number that is too large") from None
        if scope:
            self.tree = scope(self)
        if scope or not gives_arm:  # until the names are bound, text may be one of an outcome's labels
            self._check_text(self.tree, gives_arm)
        self._check_statistics()
        self.columns = column_names(self.tree.inputs)

    def __str__(self) -> str:
        return self.text

    def refusal(self, why: str) -> InputError:
        """Return, without raising it, an InputError that quotes this expression and continues with `why`."""
        return InputError(f"The expression {quote(self.text)} {why}.")

    def _quoted_date(self, match: re.Match) -> str:
        if match["other"]:
            raise self.refusal(
                f'holds {match[0]}, which looks like a date. Write one as "2024-01-31", and arithmetic with spaces'
            )
        return f'"{match[0]}"' if match["iso"] else match[0]

    def _stand_in(self, match: re.Match) -> str:
        if not match[0].startswith("`"):
            return match[0]
        name = f"__column{len(self._quoted)}"
        self._quoted[name] = match[0][1:-1]
        return f" {name} "

    def _check_text(self, node: Node, allowed: bool) -> None:
        if node.op == "text" and not allowed:
            raise self.refusal(
                f'uses the text {quote(node.value)} as a number. Text is for tests such as region == "EU", and a '
                "column's name goes in backticks"
            )
        for at, arg in enumerate(node.args):
            self._check_text(arg, allowed and node.op == "where" and at > 0)

    def _check_statistics(self) -> None:
        statistics = self.tree.statistics
        if statistics and self.tree.with_statistics(lambda _: Node("number")).has_y:
            raise self.refusal("uses y both inside and outside a statistic. Write the part outside as mean(...)")
        for statistic in statistics:
            if len(statistic.statistics) > 1:
                raise self.refusal("has one statistic inside another")
            for level in statistic.args[1:]:
                if level.has_y:
                    raise self.refusal(f"uses y in the level of {statistic.op}")
                if not level.is_personal:
                    with np.errstate(all="ignore"):
                        share = evaluate(NUMPY, level, None, {})
                    if not (0 < share < 1 or (share == 1 and statistic.op == "cvar")):
                        raise self.refusal(f"gives {statistic.op} the level {share:g}, which is not between 0 and 1")

    def _compare(self, op: str, left: Node, right: Node) -> Node:
        """Return the node for a comparison. A quoted date becomes days since 1970, and other text a category test."""
        left, right = (self._as_days(side) for side in (left, right))
        text = left if left.op == "text" else right
        column = right if left.op == "text" else left
        if text.op != "text" or op not in ("==", "!=") or column.op != "column" or not isinstance(column.value, str):
            return Node(op, (left, right))
        test = Node("column", value=Label(column.value, text.value))
        return test if op == "==" else call("-", 1.0, test)

    def _as_days(self, node: Node) -> Node:
        if node.op != "text" or not re.fullmatch(r"\d{4}-\d\d-\d\d", node.value):
            return node
        try:
            return Node("number", value=float((date.fromisoformat(node.value) - date(1970, 1, 1)).days))
        except ValueError:
            raise self.refusal(f"holds {quote(node.value)}, which is not a valid date") from None

    def _convert(self, node: ast.expr, depth: int) -> Node:
        if depth > 150:
            raise self.refusal("is nested too deeply: the limit is 150 levels")

        def build(op: str, *parts: ast.expr) -> Node:
            args = tuple(self._convert(part, depth + 1) for part in parts)
            return self._compare(op, *args) if op in COMPARISONS else Node(op, args)

        def chain(op: str, parts: list[Node]) -> Node:
            return reduce(lambda left, right: Node(op, (left, right)), parts)

        match node:
            case ast.Constant(value=int() as number) if number >= 2**53:
                raise self.refusal(
                    "holds a whole number of 2^53 or more, which is too large to tell apart from its neighbours. "
                    'Put an id in quotes, as in id == "9007199254740993", and write an amount like 1e18'
                )
            case ast.Constant(value=int() | float() as number):
                return Node("number", value=float(number))
            case ast.Constant(value=str() as text):
                return Node("text", value=text)
            case ast.Name(id=name):
                return Y if name == "y" else Node("column", value=self._quoted.get(name, name))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                return build("-" if isinstance(sign, ast.USub) else "+", ast.Constant(0), operand)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return build("==", operand, ast.Constant(0))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
                return build(_SYMBOLS[type(op)], left, right)
            case ast.BoolOp(op=logic, values=parts):
                return chain(_SYMBOLS[type(logic)], [build("!=", part, ast.Constant(0)) for part in parts])
            case ast.Compare(
                left=ast.Name() as left,
                ops=[ast.In() | ast.NotIn() as op],
                comparators=[ast.Tuple(elts=choices) | ast.List(elts=choices)],
            ) if 0 < len(choices) < 100:
                among = chain("max", [build("==", left, choice) for choice in choices])
                return among if isinstance(op, ast.In) else call("-", 1.0, among)
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _SYMBOLS for op in ops):
                if len(ops) > 1 and any(isinstance(n, ast.Compare) for side in rest[:-1] for n in ast.walk(side)):
                    raise self.refusal("nests one chain of comparisons in another. Join them with `and`")
                sides = [left, *rest]
                return chain("and", [build(_SYMBOLS[type(op)], *sides[at : at + 2]) for at, op in enumerate(ops)])
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                if name not in FUNCTIONS:
                    known = f"The functions are {', '.join(FUNCTIONS)}.{suggestion(name, FUNCTIONS)}"
                    raise InputError(f"The expression {quote(self.text)} calls {quote(name)}. {known}")
                least, most = FUNCTIONS[name]
                if not least <= len(args) <= most:
                    takes = f"{least} to {most}" if most > least else least
                    raise self.refusal(f"gives {name} {len(args)} arguments, but it takes {takes}")
                called = build(name, *args)
                first = called.args[0]
                if name == "prob":
                    return call("mean", first if first.op in (*COMPARISONS, "and", "or") else call("!=", first, 0.0))
                if name == "missing":
                    if not (first.op == "column" and isinstance(first.value, str)):
                        raise self.refusal(
                            "gives missing() something that is not a column. Its argument must be a name"
                        )
                    return Node("column", value=Label(first.value, ANY_GAP))
                return chain(name, list(called.args)) if most > least else called
        hint = " Write a power as **." if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor) else ""
        raise self.refusal(
            f"uses something outside the utility language.{hint} The language has y, numbers, columns, "
            f"+ - * / **, comparisons, in, and, or, not, {', '.join(FUNCTIONS)}"
        )


def evaluate(xp: InferenceOps[A], node: Node, y: Outcomes | None, columns: Inputs) -> A:
    """Return the value of a tree that has no statistic, at the outcomes `y`. True is 1 and false is 0.

    A missing value (NaN) propagates, unless the other side of an `and` or an `or` decides the result.
    """
    if node.op == "given":
        return node.value
    if node.op == "number":
        return cast(A, NUMPY.constant(node.value))  # every backend takes NumPy's constants for its own
    if node.op == "y":
        return cast(A, y[node.value] if isinstance(y, dict) else y)
    if not node.args:
        return cast(A, columns[node.value])
    return apply(xp, node.op, [evaluate(xp, arg, y, columns) for arg in node.args])


def apply(backend: InferenceOps[A], op: str, args: Sequence[Operand]) -> A:
    """Return the result of one operation of the language, `op`, on arguments that are already evaluated."""
    xp = backend.for_values(args)
    if op in ARITHMETIC:
        return ARITHMETIC[op](*args)
    if op in ("and", "or"):
        settles = float(op == "or")
        return xp.where(xp.equal(args[0], settles) | xp.equal(args[1], settles), settles, args[0] * args[1])
    if op in COMPARISONS:
        return xp.where(xp.isnan(args[0]) | xp.isnan(args[1]), float("nan"), xp.double(COMPARISONS[op](*args)))
    if op == "where":
        return xp.where(xp.isnan(args[0]), float("nan"), xp.where(xp.equal(args[0], 0.0), args[2], args[1]))
    return getattr(xp, {"min": "minimum", "max": "maximum", "**": "power"}.get(op, op))(*args)
