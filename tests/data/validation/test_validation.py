import pandas as pd
import pytest
from studies import shop

from ccn_tasks import InputError, load
from ccn_tasks.cohorts.checking import check_cohort
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.files import reading
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.data.validation import suites
from ccn_tasks.data.validation.gates import validate
from ccn_tasks.datasets import ihdp

RAW = pd.read_csv(ihdp.TABLE, dtype=str)


def test_a_failure_names_column_and_rule_and_keeps_values_local(tmp_path):
    table = RAW.copy()
    table.loc[7, "x6"] = "<script>forty"
    with pytest.raises(
        InputError, match=r'"x6" must meet the rule expect_column_values_to_be_of_type.*row 7'
    ) as caught:
        validate(table, suites.shipped("ihdp_raw"), Spelling(), tmp_path)
    assert "forty" in str(caught.value)
    assert "forty" not in caught.value.public
    assert pd.read_csv(tmp_path / "ihdp_raw_offending_rows.csv").iloc[0].tolist()[:2] == [7, "x6"]
    pages = [page.read_text("utf-8") for page in (tmp_path / "data_docs").rglob("*.html")]
    assert len(pages) >= 3
    assert all("Content-Security-Policy" in page and "<script>forty" not in page for page in pages)


@pytest.mark.parametrize(("table", "message"), [(RAW.drop(columns="x3"), "x3"), (RAW.assign(x7="2"), "x7.*in_set")])
def test_other_blocking_rules(table, message):
    with pytest.raises(InputError, match=message):
        validate(table, suites.shipped("ihdp_raw"), Spelling())


def test_the_suite_flags_the_rows_that_the_graph_does_and_drift_is_seen(shop_bundle, tmp_path):
    cohort = shop(300, seed=1).assign(income=lambda table: table["income"].clip(upper=1e4), member=True)
    cohort.loc[0, "region"] = "Mars"
    cohort.loc[1, "age"] = 500
    cohort.loc[2, "age"] = None
    cohort.loc[3, "region"] = "NORTH"
    cohort.rename(columns=str.upper).to_csv(tmp_path / "cohort.csv", index=False)
    found = check_cohort(load(shop_bundle), tmp_path / "cohort.csv", Reading(), tmp_path)
    assert sorted((flag["column"], flag["count"]) for flag in found["flags"]) == [("age", 1), ("age", 1), ("region", 1)]
    assert cohort.index[~load(shop_bundle).decide(cohort)["supported"]].tolist() == [0, 1, 2]
    drifted = {row["column"] for row in found["drift"] if row["drifted"]}
    assert "member" in drifted
    assert not drifted & {"age", "region", "joined"}


def test_offending_rows_come_from_every_batch(shop_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BATCH_CELLS", 1)
    cohort = shop(2500, seed=1).assign(income=1e3, age=40.0)
    cohort.loc[[4, 1499], "age"] = 500, 600
    cohort.to_parquet(path := tmp_path / "cohort.parquet")
    found = check_cohort(load(shop_bundle), path, Reading(), tmp_path)
    assert [(flag["column"], flag["count"]) for flag in found["flags"]] == [("age", 2)]
    (listed,) = tmp_path.glob("*_offending_rows.csv")
    assert pd.read_csv(listed)[["row", "value"]].to_numpy().tolist() == [[5, 500], [1500, 600]]

    cohort.astype({"age": "str"}).replace({"age": {"600.0": "forty"}}).to_parquet(path)
    with pytest.raises(InputError, match="row 1500"):
        check_cohort(load(shop_bundle), path, Reading(), tmp_path, docs=True)
    assert {5, 1500} <= set(pd.read_csv(listed)["row"])
    assert any("forty" in page.read_text("utf-8") for page in (tmp_path / "data_docs").rglob("*.html"))


@pytest.mark.parametrize("value", [float("inf"), "-Infinity"])
def test_an_infinite_value_in_a_cohort_must_be_finite(value, shop_bundle, tmp_path):
    shop(5).assign(income=[1, 2, value, 4, 5]).to_csv(tmp_path / "cohort.csv", index=False)
    with pytest.raises(InputError, match='"income" must be finite, but row 4 holds'):
        check_cohort(load(shop_bundle), tmp_path / "cohort.csv", Reading(), tmp_path / "report")
