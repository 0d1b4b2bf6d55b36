"""Great Expectations suites as plain JSON: the shipped ones, and the one derived from training.

An expectation whose severity is "critical" blocks the work. Any other marks the row unsupported.
"""

import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from ccn_tasks.data.study.encodings.encoding import Category, Encoder
from ccn_tasks.data.validation.rules import BETWEEN, EXISTS, IN_SET, NOT_NULL, OF_TYPE, Suite


def shipped(name: str, **roles: str | Sequence[str] | None) -> Suite:
    """Return the built-in suite `name`, with each column placeholder such as {outcome} filled in from `roles`.

    A rule is repeated for each column of its role, and dropped if the role has none.
    """
    suite = json.loads(files("ccn_tasks.expectations").joinpath(f"{name}.json").read_bytes())
    kept = []
    for expectation in suite["expectations"]:
        column = expectation["kwargs"].get("column", "")
        if not column.startswith("{"):
            kept.append(expectation)
        elif actual := roles.get(column.strip("{}")):
            for name in [actual] if isinstance(actual, str) else actual:
                kept.append(expectation | {"kwargs": expectation["kwargs"] | {"column": name}})
    return suite | {"expectations": kept}


def derive(encoder: Encoder) -> Suite:
    """Return the suite for cohorts, derived from the training covariates: their presence, types, ranges and levels."""
    suite: Suite = {"name": "cohort", "expectations": []}

    def add(kind: str, severity: str, **kwargs: Any) -> None:
        meta = {"kind": column.kind}
        suite["expectations"].append(
            {"type": kind, "kwargs": {"column": column.name} | kwargs, "severity": severity, "meta": meta}
        )

    for column in encoder.columns:
        add(EXISTS, "critical")
        if isinstance(column, Category):
            if not column.open_ended:
                add(IN_SET, "warning", value_set=[level for level in column.levels if level])
        else:
            add(OF_TYPE, "critical", type_="float")
            add(BETWEEN, "warning", min_value=column.low, max_value=column.high)
        if not ("" in column.levels if isinstance(column, Category) else column.missing):
            add(NOT_NULL, "warning")
    return suite
