import io
import json
import shutil

import great_expectations as gx
import numpy as np
import pandas as pd
import pytest
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.expectations.registry import get_expectation_impl
from studies import shop

from ccn_tasks import InputError, load
from ccn_tasks.cohorts.checking import check_cohort
from ccn_tasks.data.files import delimited
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.validation import arguments
from ccn_tasks.data.validation.rules import BadSuite
from ccn_tasks.data.validation.streaming import StreamingChecks

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated as of GX")
ROWS = np.arange(200)
TEXT = (
    shop(200, seed=1)
    .assign(
        id=[f"c{at % 199}" for at in ROWS],  # the first and the last, in different batches
        income=100.0,
        low=20,
        high=100,
        visits=ROWS,
        gaps=np.where(ROWS < 20, np.nan, ROWS),
        note=np.where(ROWS == 150, "a<b", "fine"),
        answer=np.where(ROWS == 150, "yes", "Yes"),
        stray=np.where(ROWS == 150, "many", "1"),
    )
    .to_csv(index=False)
)
LATE = {"type": "comparison", "column": {"name": "visits"}, "operator": ">=", "parameter": 20}
PANDAS = {"condition_parser": "pandas"}
LEGACY = {"condition_parser": "great_expectations"}
STREAMED = [
    ("column_pair_values_a_to_be_greater_than_b", {"column_A": "high", "column_B": "low"}),
    ("column_pair_values_a_to_be_greater_than_b", {"column_A": "low", "column_B": "high"}),
    ("column_pair_values_to_be_equal", {"column_A": "visits", "column_B": "gaps"}),
    (
        "column_pair_values_to_be_equal",
        {"column_A": "visits", "column_B": "gaps", "ignore_row_if": "either_value_is_missing"},
    ),
    ("column_values_to_be_unique", {"column": "id"}),
    ("column_values_to_be_unique", {"column": "id", "mostly": 0.99}),
    ("column_values_to_be_unique", {"column": "gaps"}),
    ("table_row_count_to_be_between", {"min_value": 200}),
    ("table_row_count_to_be_between", {"max_value": 199}),
    ("table_row_count_to_equal", {"value": 200}),
    ("column_values_to_be_between", {"column": "visits", "min_value": 20, "mostly": 0.9}),
    ("column_values_to_be_between", {"column": "visits", "min_value": 20, "strict_min": True, "mostly": 0.9}),
    ("column_values_to_be_between", {"column": "stray", "min_value": 0, "mostly": 0.5}),
    ("column_values_to_not_be_null", {"column": "gaps", "mostly": 0.9}),
    ("column_values_to_not_be_null", {"column": "gaps", "mostly": 0.91}),
    ("column_values_to_not_be_null", {"column": "gaps", "row_condition": LATE}),
    ("column_values_to_not_be_null", {"column": "gaps", "row_condition": "visits > 19 & `low` == 20"} | PANDAS),
    ("column_values_to_not_be_null", {"column": "gaps", "row_condition": 'col("visits") > 18'} | LEGACY),
    ("column_values_to_be_null", {"column": "gaps", "row_condition": 'visits < 20 or note == "a<b"'} | PANDAS),
    ("column_values_to_be_in_set", {"column": "answer", "value_set": ["Yes"]}),
    ("column_values_to_be_in_set", {"column": "low", "value_set": [20, 30]}),
    ("column_values_to_be_in_set", {"column": "member", "value_set": [True, False]}),
    ("column_values_to_not_be_in_set", {"column": "visits", "value_set": [199]}),
    ("column_values_to_match_regex", {"column": "note", "regex": "^[^<]*$"}),
    ("column_values_to_match_regex", {"column": "joined", "regex": r"^\d{4}-\d\d-\d\d$"}),
    ("column_values_to_not_match_regex", {"column": "id", "regex": "^d"}),
    ("column_value_lengths_to_be_between", {"column": "id", "max_value": 3}),
    ("column_value_lengths_to_equal", {"column": "answer", "value": 3}),
]
WHOLE = [
    ("column_mean_to_be_between", {"column": "visits", "min_value": 99, "max_value": 100}),
    ("column_max_to_be_between", {"column": "visits", "max_value": 198}),
    ("column_sum_to_be_between", {"column": "low", "min_value": 4000, "max_value": 4000}),
    ("column_distinct_values_to_be_in_set", {"column": "answer", "value_set": ["Yes"]}),
    ("column_values_to_be_increasing", {"column": "visits"}),
    ("column_values_to_be_of_type", {"column": "visits", "type_": "int64"}),
    ("column_values_to_be_of_type", {"column": "gaps", "type_": "int64"}),
    ("column_values_to_match_strftime_format", {"column": "joined", "strftime_format": "%Y-%m-%d"}),
    ("column_unique_value_count_to_be_between", {"column": "answer", "max_value": 1}),
    ("compound_columns_to_be_unique", {"column_list": ["id", "low"]}),
    ("multicolumn_sum_to_equal", {"column_list": ["low", "high"], "sum_total": 120}),
    ("table_column_count_to_equal", {"value": 15}),
    ("table_columns_to_match_set", {"column_set": ["id", "absent"], "exact_match": False}),
]


def rule(kind, kwargs, severity="critical"):
    return {"type": f"expect_{kind}", "kwargs": kwargs, "severity": severity}


@pytest.fixture(scope="module")
def plain():
    """Great Expectations' own result, on the table as pandas reads it."""
    asset = gx.get_context(mode="ephemeral").data_sources.add_pandas("p").add_dataframe_asset("a")
    batch = asset.add_batch_definition_whole_dataframe("b").get_batch({"dataframe": pd.read_csv(io.StringIO(TEXT))})
    return lambda *given: batch.validate(ExpectationConfiguration(**rule(*given)).to_domain_obj())


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 4096)
    (path := tmp_path / "cohort.csv").write_text(TEXT)
    return path


def gate(cohort, *expectations):
    """Which rows are clear, and the notes."""
    gate = StreamingChecks.of({"expectations": expectations})
    with open_table(cohort, Reading()) as table:
        clear = [gate.enforce(batch, table.spelling) for batch in table.batches(gate.columns)]
    assert len(clear) > 2
    return np.concatenate(clear), gate.finish()


def with_rules(bundle, folder, expectations):
    shutil.copytree(bundle, folder)
    suite = json.loads((folder / "expectations.json").read_text())
    (folder / "expectations.json").write_text(
        json.dumps(suite | {"expectations": suite["expectations"] + expectations})
    )
    return load(folder)


@pytest.mark.parametrize(("kind", "kwargs"), STREAMED)
def test_the_scorer_gives_great_expectations_verdict(kind, kwargs, plain, cohort):
    if plain(kind, kwargs).success:
        clear, notes = gate(cohort, rule(kind, kwargs))
        assert (clear.all(), notes) == (True, [])
    else:
        with pytest.raises(InputError, match=kind):
            gate(cohort, rule(kind, kwargs))


def test_the_flows_give_great_expectations_verdict_and_counts(plain, cohort, shop_bundle, tmp_path):
    cases = STREAMED + WHOLE
    bundle = with_rules(shop_bundle, tmp_path / "bundle", [rule(*case, "warning") for case in cases])
    flags = check_cohort(bundle, cohort, Reading(), tmp_path, docs=True)["flags"]
    results = [(f"expect_{kind}", plain(kind, kwargs)) for kind, kwargs in cases]
    expected = [(kind, result.result.get("unexpected_count", 0)) for kind, result in results if not result.success]
    assert 15 < len(expected) < len(cases) - 15
    assert sorted((flag["rule"], flag["count"]) for flag in flags) == sorted(expected)
    assert not any("a<b" in page.read_text("utf-8") for page in (tmp_path / "data_docs").rglob("*.html"))


def test_the_scorer_marks_rows_or_names_the_rule(cohort):
    clear, notes = gate(
        cohort,
        rule("column_values_to_be_between", {"column": "visits", "min_value": 22, "row_condition": LATE}, "warning"),
        rule("column_values_to_not_be_null", {"column": "gaps", "mostly": 0.95}, "warning"),
        rule("column_values_to_be_between", {"column": "joined", "min_value": "2024-01-01"}),
        *(rule(*case) for case in WHOLE),
    )
    assert np.flatnonzero(~clear).tolist() == [20, 21]
    assert notes[0].startswith('Column "gaps" fails the rule')
    assert all(kind in note for (kind, _), note in zip(WHOLE, notes[1:], strict=True))


@pytest.mark.parametrize(
    "kwargs",
    [
        {"row_condition": "age.to_csv('written') == 1"},
        {"row_condition": "age.__class__ == 1"},
        {"row_condition": "@print(1)"},
        {"row_condition": {"type": "pass_through", "pass_through_filter": "age.isna() | age.pipe(print)"}},
        {"row_condition": LATE | {"operator": ".pipe(print) =="}},
        {"row_condition": "age > 1 #\x0bage.to_csv('written')"},
        {"min_value": "soon"},
        {"mostly": 95},
        {"regex": "("},
        {"column": 7},
        {"max_val": 50},
        {"min_value": None},
        {"strict_min": "no"},
    ],
)
def test_a_malformed_rule_or_one_that_would_run_code_is_the_suites_fault(kwargs):
    with pytest.raises(BadSuite):
        StreamingChecks.of(
            {"expectations": [rule("column_values_to_be_between", {"column": "age", "min_value": 0} | kwargs)]}
        )


def test_a_report_is_as_private_as_its_cohort(cohort, shop_bundle, tmp_path):
    bundle = with_rules(shop_bundle, tmp_path / "bundle", [rule("column_values_to_be_unique", {"column": "id"})])
    cohort.chmod(0o600)
    with pytest.raises(InputError, match=r'"id" must meet the rule .*row 2 holds "c0"') as caught:
        check_cohort(bundle, cohort, Reading(), report := tmp_path / "report", docs=True)
    assert "c0" not in caught.value.public.partition("See")[0]
    assert pd.read_csv(report / "cohort_offending_rows.csv")["row"].tolist() == [2, 201]
    assert {path.stat().st_mode & 0o77 for path in report.rglob("*") if path.is_file()} == {0}


def test_an_empty_cohort_passes_even_with_an_older_bundles_suite(cohort, shop_bundle):
    cohort.write_text(TEXT.partition("\n")[0])
    (bundle := load(shop_bundle)).suite["expectations"].insert(
        0, rule("table_row_count_to_be_between", {"min_value": 1})
    )
    found = check_cohort(bundle, cohort, Reading())
    assert (found["flags"], {row["psi"] for row in found["drift"]}) == ([], {0})
    bundle.suite["expectations"].append(rule("table_row_count_to_be_between", {"min_value": 1}))
    with pytest.raises(InputError, match="row_count"):
        check_cohort(bundle, cohort, Reading())


@pytest.mark.parametrize("kind", arguments.ARGUMENTS)
def test_a_rule_takes_the_arguments_that_great_expectations_does(kind):
    theirs = set(get_expectation_impl(kind).__fields__) - {"row_condition", "condition_parser"}
    assert {*arguments.ARGUMENTS[kind], *arguments._SHARED} == theirs


@pytest.mark.parametrize(
    ("kind", "allowed", "reason"), [("be_in_set", ["Yes"], "has .*'yes'"), ("contain_set", ["No"], "lacks .*'No'")]
)
def test_a_rule_on_distinct_values_names_them(kind, allowed, reason, cohort, shop_bundle, tmp_path):
    given = rule(f"column_distinct_values_to_{kind}", {"column": "answer", "value_set": allowed})
    with pytest.raises(InputError, match=reason):
        check_cohort(with_rules(shop_bundle, tmp_path / "bundle", [given]), cohort, Reading())
