"""Values that a format stores in a way of its own: formulas, far dates, durations, value labels and parts."""

import datetime as dt
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from studies import shop

from ccn_tasks import InputError, read_table
from ccn_tasks.data.cells import values
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample


def workbook(path, write_cell, number_format="General", mode="auto"):
    with xlsxwriter.Workbook(path) as book:
        book.set_calc_mode(mode)
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["a", "b"])
        sheet.write_column("A2", [0, 3])
        write_cell(sheet, book.add_format({"num_format": number_format}))
    return path


@pytest.mark.parametrize("mode", ["auto", "manual"])
@pytest.mark.parametrize("shown_as", ["General", "yyyy-mm-dd", "[h]:mm"])
@pytest.mark.parametrize("formula", ["=A3", "{=SUM(A2:A3)}"])
def test_a_formula_that_was_never_calculated_is_not_zero(mode, shown_as, formula, tmp_path):
    path = workbook(tmp_path / "a.xlsx", lambda sheet, style: sheet.write("B3", formula, style), shown_as, mode)
    with pytest.raises(InputError, match="cell B3 has none"):
        read_table(path)


def test_a_calculated_formula_may_be_zero(tmp_path):
    def write(sheet, style):
        sheet.write_formula("B2", "=A2", style, 0)
        sheet.write_formula("B3", "=A3", style, 3)

    path = workbook(tmp_path / "a.xlsx", write)
    with zipfile.ZipFile(path) as before, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in before.namelist():  # as a spreadsheet leaves it
            saved.writestr(name, before.read(name).replace(b' fullCalcOnLoad="1"', b""))
    assert read_table(tmp_path / "saved.xlsx")["b"].tolist() == [0, 3]


FAR = [dt.datetime(9999, 12, 31), dt.datetime(2024, 2, 29), dt.datetime(1600, 1, 1)]


def spark(table, path):
    parquet.write_table(pa.table(table), path, use_deprecated_int96_timestamps=True, store_schema=False)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("int96.parquet", spark),
        ("dates.parquet", lambda table, path: table.assign(until=table["until"].dt.date).to_parquet(path)),
        ("a.feather", pd.DataFrame.to_feather),
        ("a.csv", lambda table, path: table.to_csv(path, index=False)),
        ("dmy.csv", lambda table, path: table.to_csv(path, index=False, date_format="%d/%m/%Y")),
        ("a.dta", lambda table, path: table.to_stata(path, convert_dates={"until": "td"}, write_index=False)),
        ("a.sav", lambda table, path: pyreadstat.write_sav(table.assign(until=table["until"].dt.date), path)),
    ],
)
def test_a_far_date_keeps_its_year(name, write, tmp_path):
    write(pd.DataFrame({"until": FAR}), tmp_path / name)
    assert read_table(tmp_path / name)["until"].tolist() == FAR


SECONDS = [3600, 90_000, 262_800.5, 172_800, np.nan]
STAYS = pd.DataFrame({"n": range(5), "stay": pd.to_timedelta(SECONDS, unit="s")})


def stays_workbook(path):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["n", *range(5)])
        sheet.write("B1", "stay")
        sheet.write_column("B2", np.array(SECONDS[:4]) / 86_400, book.add_format({"num_format": "[h]:mm:ss"}))


def formatted(write, kind):
    return lambda path: write(STAYS.assign(stay=SECONDS), path, variable_format={"stay": kind})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("dtime.sav", formatted(pyreadstat.write_sav, "DTIME11")),
        ("time.sav", formatted(pyreadstat.write_sav, "TIME8")),
        ("a.xpt", formatted(pyreadstat.write_xport, "TIME8.")),
        ("a.xlsx", stays_workbook),
        ("a.parquet", STAYS.to_parquet),
        ("pandas.csv", lambda path: STAYS.to_csv(path, index=False)),
        ("hours.csv", lambda path: path.write_text("n,stay\n0,1:00:00\n1,25:00:00\n2,73:00:00.5\n3,48:00:00\n4,\n")),
    ],
)
def test_a_duration_is_its_seconds_however_long(name, write, tmp_path):
    write(tmp_path / name)
    np.testing.assert_array_equal(read_table(tmp_path / name)["stay"], SECONDS)


def test_a_duration_may_be_negative():
    text = pd.Series([str(pd.Timedelta(hours=-1)), str(dt.timedelta(hours=-1)), "-1:00:00"])
    assert values.numbers(text, values.Spelling()).tolist() == [-3600] * 3


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_sav])
def test_codes_that_share_a_label_are_one_category(write, tmp_path):
    path = tmp_path / f"a.{write.__name__[-3:]}"
    labels = {"job": {1: "Farm", 2: "Other", 3: "Other", 4: "Büro"}}
    write(pd.DataFrame({"job": [1, 2, 3, 4, None]}), path, variable_value_labels=labels)
    assert read_table(path)["job"].astype(object).fillna("").tolist() == ["Farm", "Other", "Other", "Büro", ""]


NEGATIVES = ["({})", "(${})", "$ ({})", " $({}) ", "({} €)", "({}) €", "{}-", "-${}"]


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from(NEGATIVES), st.booleans())
def test_an_accountants_negatives_are_numbers(cents, negative, european):
    texts = [(negative if amount < 0 else "{} ").format(f"{abs(amount) / 100:,.2f}") for amount in cents]
    spelt = [text.translate(str.maketrans(",.", ".,")) for text in texts] if european else texts
    table = pd.DataFrame({"a": spelt})
    assert values.numbers(table["a"], values.Spelling.of(table)).tolist() == [amount / 100 for amount in cents]


def test_only_whole_cells_are_an_accountants():
    cells = pd.Series([" $ -   ", "(5%)", "(555) 1234", "(-5)", "(none)", "5-7", "-", "(1) 2)"])
    numbers, unreadable = values.try_numbers(cells, values.Spelling())
    assert (numbers[:2].tolist(), unreadable[2:].all()) == ([0, -0.05], True)


def test_amounts_that_cannot_be_read_are_not_dropped_in_silence():
    table = shop(100).assign(mass=[f"{at * 1.01:.2f} kg" for at in range(100)], who=[f"c{at}" for at in range(100)])
    assert make_sample(table, Roles("arm", "spend")).covariates["mass"].max() == pytest.approx(99.99)
    table.loc[::2, "mass"] = table["mass"].str.replace("kg", "lb")
    with pytest.raises(InputError, match='"mass" must hold numbers in one unit throughout'):
        make_sample(table, Roles("arm", "spend"))


PART = pd.DataFrame({"n": [1, 2, 3, 4], "c": list("abab"), "day": pd.date_range("2024-01-01", periods=4)})
OTHER_PARTS = {
    "filtered": PART.iloc[[0, 1, 3]],
    "filtered to nothing": PART[PART["n"] > 9],
    "categories": PART.astype({"c": "category"}),
    "empty text": PART.assign(c=np.nan),
    "empty dates": PART.assign(day=np.nan),
    "empty numbers": PART.assign(n=pd.Series(np.nan, PART.index, "str")),
    "other units": PART.astype({"n": "float32", "day": "M8[ns]"}),
}


@pytest.mark.parametrize("kind", OTHER_PARTS)
@pytest.mark.parametrize("order", [1, -1])
def test_parts_that_pandas_wrote_are_the_table_that_it_would_join(kind, order, tmp_path):
    parts = [PART, OTHER_PARTS[kind]][::order]
    (folder := tmp_path / "parts").mkdir()
    for at, part in enumerate(parts):
        part.to_parquet(folder / f"{at}.parquet")
    pd.concat(parts).to_csv(tmp_path / "joined.csv", index=False)
    read, expected = (read_table(tmp_path / name).reset_index(drop=True) for name in ("parts", "joined.csv"))
    pd.testing.assert_frame_equal(read, expected, check_dtype=False)


def test_parts_whose_types_clash_are_refused_by_column(tmp_path):
    PART.to_parquet(tmp_path / "0.parquet")
    PART.assign(day=1.5).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(InputError, match='the column "day" is stored as double and as timestamp'):
        read_table(tmp_path)


def test_a_named_index_is_a_column_even_where_pandas_stores_only_its_range(tmp_path):
    ranged = PART.set_axis(pd.RangeIndex(10, 2, -2, name="id"))
    ranged.to_feather(tmp_path / "_a.feather", chunksize=3)
    ranged.to_parquet(tmp_path / "0.parquet")
    ranged.iloc[[0, 1, 3]].to_parquet(tmp_path / "1.parquet")
    assert read_table(tmp_path / "_a.feather")["id"].tolist() == [10, 8, 6, 4]
    assert read_table(tmp_path)["id"].tolist() == [10, 8, 6, 4, 10, 8, 4]


def test_a_cohort_in_such_parts_is_scored_as_one_table(tmp_path, shop_bundle, ccn):
    cohort = shop(40).drop(columns=["arm", "spend"])
    cohort.loc[30:, "region"] = None
    cohort.loc[5, "joined"] = dt.datetime(9999, 12, 31)
    (folder := tmp_path / "parts").mkdir()
    spark(cohort[:10], folder / "0.parquet")
    cohort[10:30].astype({"region": "category"}).set_axis(np.arange(20) ** 2).to_parquet(folder / "1.parquet")
    cohort[30:].assign(region=np.nan).to_parquet(folder / "2.parquet")
    cohort.to_parquet(tmp_path / "whole.parquet")
    ccn("score", shop_bundle, tmp_path / "whole.parquet", "-o", tmp_path / "expected.parquet")
    for output in ("scores", "scores.parquet"):
        ccn("score", shop_bundle, folder, "-o", tmp_path / output)
        pd.testing.assert_frame_equal(read_table(tmp_path / output), read_table(tmp_path / "expected.parquet"))
