"""Checking the arguments of the rules that run without Great Expectations, as it would have checked them."""

from typing import Any

from ccn_tasks.errors import quote, suggestion

_KEYS = ("type", "kwargs", "meta", "notes", "description", "severity", "id")
_SAVED_KEYS = ("success_on_last_run", "expectation_context", "rendered_content")
_SHARED = (*_KEYS[2:], "result_format", "windows", "batch_id", "catch_exceptions", "rendered_content")
_BOUNDS = ("min_value", "max_value", "strict_min", "strict_max")
_COLUMN = ("column", "mostly")
_PAIR = ("column_A", "column_B", "mostly", "ignore_row_if")
ARGUMENTS = {
    "expect_column_to_exist": ("column", "column_index"),
    "expect_column_values_to_be_of_type": (*_COLUMN, "type_"),
    "expect_column_values_to_be_between": (*_COLUMN, *_BOUNDS),
    "expect_column_values_to_be_in_set": (*_COLUMN, "value_set"),
    "expect_column_values_to_not_be_in_set": (*_COLUMN, "value_set"),
    "expect_column_values_to_be_null": _COLUMN,
    "expect_column_values_to_not_be_null": _COLUMN,
    "expect_column_values_to_be_unique": _COLUMN,
    "expect_column_values_to_match_regex": (*_COLUMN, "regex"),
    "expect_column_values_to_not_match_regex": (*_COLUMN, "regex"),
    "expect_column_value_lengths_to_be_between": (*_COLUMN, *_BOUNDS),
    "expect_column_value_lengths_to_equal": (*_COLUMN, "value"),
    "expect_column_pair_values_a_to_be_greater_than_b": (*_PAIR, "or_equal"),
    "expect_column_pair_values_to_be_equal": _PAIR,
    "expect_table_row_count_to_be_between": _BOUNDS,
    "expect_table_row_count_to_equal": ("value",),
}
_IGNORED_ROWS = ("both_values_are_missing", "either_value_is_missing", "neither")


def check_arguments(stored: dict[str, Any], kwargs: dict[str, Any]) -> None:
    """Raise ValueError if a rule has an unknown key, or an unknown, missing or invalid argument.

    `stored` is the rule as the suite holds it, and `kwargs` are its arguments without the row condition.
    """
    kind = stored["type"]
    _check_names(kind, stored, (*_KEYS, *_SAVED_KEYS), "key")
    if (own := ARGUMENTS.get(kind)) is None:
        return
    _check_names(kind, kwargs, (*own, *_SHARED), "argument")
    for needed in (("value_set",), ("value",), ("type_",), _BOUNDS[:2], ("regex",) * ("not_match" in kind)):
        if needed and needed[0] in own and all(kwargs.get(name) is None for name in needed):
            raise ValueError(f"{kind} needs {' or '.join(needed)}")
    for name in ("strict_min", "strict_max", "or_equal"):
        if kwargs.get(name) not in (None, True, False):
            raise ValueError(f"{name} must be true or false")
    if not isinstance(kwargs.get("value", 0), int | float):
        raise ValueError("value must be a number")
    if kwargs.get("ignore_row_if", "neither") not in _IGNORED_ROWS:
        raise ValueError(f"ignore_row_if must be one of {', '.join(_IGNORED_ROWS)}")


def _check_names(kind: str, given: dict[str, Any], known: tuple[str, ...], what: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{kind} has no {what} {quote(name)}.{suggestion(name, known)}".removesuffix("."))
