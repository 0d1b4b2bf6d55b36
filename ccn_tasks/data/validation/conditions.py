"""A rule's `row_condition`, in any of Great Expectations' three forms.

Great Expectations hands a condition to `DataFrame.query`, which can run any code. A suite travels in a bundle, so
only plain tests are let through here, and Great Expectations gets the rows that they select.
"""

import ast
import re
from typing import Any

import numpy as np
import pandas as pd

_METHODS = {"isna", "isnull", "notna", "notnull", "isin", "between", "abs", "str", "len", "lower", "upper", "strip"}
_METHODS |= {"startswith", "endswith", "contains", "match", "fullmatch"}
_NODES = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.Attribute, ast.Call, ast.keyword),
    *(ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop),
    *(ast.BinOp, ast.BitAnd, ast.BitOr, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Mod),
)
_OPERATORS = {"IN": "in", "NOT_IN": "not in"} | {name: name for name in ("==", "!=", "<", "<=", ">", ">=")}
_TOKEN = re.compile(
    r"""col\("(?P<legacy>[^"]*)"\)|`(?P<ticked>[^`]*)`|date\((?P<date>[^()]*)\)|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
)


class Condition:
    """A rule's row condition, which selects the rows that the rule applies to. `columns` lists the columns it reads.

    The constructor raises `ValueError`, `SyntaxError`, `KeyError` or `TypeError` for a malformed condition.
    """

    def __init__(self, given: str | dict[str, Any]) -> None:
        self._aliases: dict[str, str] = {}
        self._query = self._from_text(given) if isinstance(given, str) else self._from_parts(given)
        if not self._query.isprintable():  # pandas and Python split lines differently
            raise ValueError("a row_condition must be one line")
        self._columns: dict[str, str] = {}
        for node in ast.walk(ast.parse(self._query, mode="eval")):
            allowed = isinstance(node, _NODES) and getattr(node, "attr", "isna") in _METHODS
            if not allowed or (isinstance(node, ast.Call) and not isinstance(node.func, ast.Attribute)):
                raise ValueError(f"a row_condition may only compare columns and values, but this one is {self}")
            if isinstance(node, ast.Name):
                self._columns[node.id] = self._aliases.get(node.id, node.id)
        self.columns = list(self._columns.values())

    def __str__(self) -> str:
        return re.sub(r"_column\d+", lambda alias: f"`{self._aliases.get(alias[0], alias[0])}`", self._query)

    def holds(self, columns: dict[str, pd.Series]) -> np.ndarray:
        """Return a mask of the rows that meet the condition, given the typed cells of each of its `columns`."""
        table = pd.DataFrame({alias: columns[name] for alias, name in self._columns.items()})
        return pd.Series(table.eval(self._query, engine="python")).to_numpy(bool, na_value=False)

    def _alias(self, column: str) -> str:
        self._aliases[alias := f"_column{len(self._aliases)}"] = column
        return alias

    def _from_text(self, text: str) -> str:
        def plain(token: re.Match) -> str:
            column = token["legacy"] or token["ticked"]
            return self._alias(column) if column else token["date"] or token[0]

        return _TOKEN.sub(plain, text).strip().replace(".notNull()", ".notnull()")

    def _from_parts(self, parts: dict[str, Any]) -> str:
        kind = parts["type"]
        if kind == "pass_through":
            return self._from_text(parts["pass_through_filter"])
        if kind in ("and", "or"):
            return "(" + f" {kind} ".join(map(self._from_parts, parts["conditions"])) + ")"
        column = self._alias(parts["column"]["name"])
        if kind == "nullity":
            return f"{column}.isnull()" if parts["is_null"] else f"{column}.notnull()"
        operator = _OPERATORS[parts["operator"]]
        if kind == "column_comparison":
            other = self._alias(parts["other_column"]["name"])
            return f"({column} {operator} {other} and {column}.notnull() and {other}.notnull())"
        return f"{column} {operator} {parts['parameter']!r}"
