import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.validation.rules import Cells
from ccn_tasks.data.validation.streaming import StreamingChecks

RULES = [
    ("column_values_to_be_unique", {"column": "code"}),
    ("column_values_to_be_between", {"column": "age", "max_value": 70}),
    ("column_values_to_be_between", {"column": "age", "max_value": 50, "mostly": 0.5}),
    ("column_values_to_not_be_null", {"column": "age"}),
    ("column_values_to_not_be_null", {"column": "absent"}),
    ("table_row_count_to_be_between", {"max_value": 25}),
]
SUITE = {"expectations": [{"type": f"expect_{kind}", "kwargs": kwargs} for kind, kwargs in RULES]}


def checked(table):
    checks = StreamingChecks.of(SUITE)
    checks.add(Cells(table, Spelling()))
    return checks


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1), st.lists(st.integers(0, 30), max_size=3))
def test_the_checks_of_parts_merge_into_those_of_the_whole(seed, cuts):
    rng = np.random.default_rng(seed)
    age = np.where(rng.random(30) < 0.1, np.nan, rng.integers(20, 80, 30))
    table = pd.DataFrame({"age": age, "code": rng.integers(0, 300, 30)})
    merged = StreamingChecks.of(SUITE)
    for rows in np.split(np.arange(30), sorted(cuts)):
        merged.merge(checked(table.iloc[rows]))
    assert merged.findings(final=True) == checked(table).findings(final=True)
    repeats = [finding.failures for finding in merged.findings(final=True) if "unique" in finding.rule]
    assert sum(repeats) == table["code"].duplicated(keep=False).sum()
