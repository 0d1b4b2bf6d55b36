import gzip
import io
import json
import uuid
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import parquet

from ccn_tasks import InputError, read_table
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.files.writing import write_table

TABLE = pd.DataFrame({"code": ["007", "010", "007"], "amount": [1.25, 0, np.nan], "town": ["Ås", "Bø", "Ås"]})


def zstd(table, path):
    with pa.output_stream(path) as file:
        file.write(table.to_csv(index=False).encode())


WRITERS = {
    **dict.fromkeys(["a.csv", "a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.zip"], lambda t, p: t.to_csv(p, index=False)),
    **dict.fromkeys(["a.jsonl", "a.jsonl.gz"], lambda t, p: t.to_json(p, orient="records", lines=True)),
    "a.csv.zst": zstd,
    "a.feather": pd.DataFrame.to_feather,
    "a.parquet": pd.DataFrame.to_parquet,
    "parts": lambda t, p: t.to_parquet(p, partition_cols=["code", "town"]),
    "a.xlsx": lambda t, p: t.to_excel(p, index=False),
    "a.dta": lambda t, p: t.to_stata(p, write_index=False, version=118),
    "a.sav": pyreadstat.write_sav,
    "a.xpt": pyreadstat.write_xport,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_values(name, tmp_path):
    WRITERS[name](TABLE, tmp_path / name)
    found = read_table(tmp_path / name)[list(TABLE)].sort_values("amount").astype(TABLE.dtypes)
    pd.testing.assert_frame_equal(*(t.reset_index(drop=True) for t in (found, TABLE.sort_values("amount"))))


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet", "a.feather", "a.xlsx", "a.dta"])
def test_an_empty_cohort_gives_empty_scores_but_is_no_study(name, tmp_path, shop_bundle, ccn):
    columns = {name: pd.Series(dtype=float) for name in ("id", "age", "income", "region", "joined", "member")}
    WRITERS[name](pd.DataFrame(columns), tmp_path / name)
    ccn("score", shop_bundle, tmp_path / name, "-o", tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert (len(scores), list(scores)[:2]) == (0, ["id", "decision"])
    with pytest.raises(InputError, match="empty below its header"):
        read_table(tmp_path / name)


def test_parts_may_widen_a_type_but_not_differ_in_columns(tmp_path):
    pd.DataFrame({"a": [1], "b": [None]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"b": ["x"], "a": [1.5]}).to_parquet(tmp_path / "1.parquet")
    (tmp_path / "_SUCCESS").touch()
    table = read_table(tmp_path)
    assert (table["a"].tolist(), table["b"].isna().tolist()) == ([1, 1.5], [True, False])
    pd.DataFrame({"a": [2]}).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(InputError, match=r'"2\.parquet" differs from the first in "b"'):
        read_table(tmp_path)


def test_an_archive_must_hold_one_whole_table(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "a,b\n1,2\n")
        archive.writestr("__MACOSX/._a.csv", "")
    assert len(read_table(path)) == 1
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", "a,b\n3,4\n")
    with pytest.raises(InputError, match="must hold one file"):
        read_table(path)
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\n" * 99)[:-9])
    with pytest.raises(InputError, match=r"cannot be read as a \.gz table"):
        read_table(path)


def test_typed_numbers_are_never_parsed_again(tmp_path):
    amounts = pa.array([Decimal("1.250"), Decimal("12.100"), None], pa.decimal128(10, 3))
    parquet.write_table(pa.table({"amount": amounts, "text": ["1,5", "2,5", ""]}), tmp_path / "a.parquet")
    np.testing.assert_array_equal(read_table(tmp_path / "a.parquet").T, [[1.25, 12.1, np.nan], [1.5, 2.5, np.nan]])
    pd.DataFrame({"amount": [1.125, "2,5", "n/a"]}).to_excel(tmp_path / "a.xlsx", index=False)
    np.testing.assert_array_equal(read_table(tmp_path / "a.xlsx")["amount"], [1.125, 2.5, np.nan])


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_make_a_category_only_where_most_values_have_one(suffix, tmp_path):
    table = pd.DataFrame({"age": [20, 50, 89], "sex": [1, 2, 9]})
    labels = {"age": {89: "89 or older"}, "sex": {1: "man", 2: "woman"}}
    write = pyreadstat.write_dta if suffix == "dta" else pyreadstat.write_sav
    write(table, path := tmp_path / f"a.{suffix}", variable_value_labels=labels)
    assert read_table(path).to_dict("list") == {"age": [20, 50, 89], "sex": ["man", "woman", "9"]}


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine="openpyxl") as book:
        pd.DataFrame({"years": [1]}).to_excel(book, sheet_name="new", index=False)
        pd.DataFrame({"age": [2, 3], "more": 1}).to_excel(book, sheet_name="old", index=False)
        book.sheets["old"].sheet_state = "hidden"
    with open_table(path, Reading(), ["age"]) as table:
        assert table.header.names == ["years"]
    assert read_table(path, sheet="old")["age"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("saved", "value"),
    [("><f>A3</f><v>3</v>", 3), (' t="str"><f>""</f><v></v>', np.nan), (' t="e"><f>1/0</f><v>#DIV/0!</v>', np.nan)],
)
def test_a_formula_needs_a_saved_value(saved, value, tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, 2], [3, "=A3"]):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="cell B3 has none"):
        read_table(path)
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as before, zipfile.ZipFile(path, "w") as after:
        for name in before.namelist():
            start, found, rest = before.read(name).decode().partition('<c r="B3"')
            after.writestr(name, start + (found and found + saved + rest[rest.index("</c>") :]))
    np.testing.assert_array_equal(read_table(path)["b"], [2, value])


@pytest.mark.parametrize(
    ("ids", "as_text"),
    [
        (pa.array([b"\xff\x00", b"=a", None]), ["ff00", "'=a", ""]),
        (pa.array([b"\xff\x00", b"\xfe\x01", None], pa.binary(2)), ["ff00", "fe01", ""]),
        (pa.array([uuid.UUID(int=1).bytes] * 3, pa.uuid()), [str(uuid.UUID(int=1))] * 3),
        (pa.array([Decimal(7), Decimal(10**25 + 1), None], pa.decimal128(38, 0)), ["7", str(10**25 + 1), ""]),
    ],
)
def test_ids_come_back_as_they_went_in(ids, as_text, tmp_path, shop_bundle, ccn):
    cohort = {"age": 30, "income": 5.0, "region": "North", "joined": "2024-05-05", "member": True}
    parquet.write_table(pa.table({"id": ids} | {k: [v] * 3 for k, v in cohort.items()}), path := tmp_path / "c.parquet")
    for name in ("s.parquet", "s.csv"):
        ccn("score", shop_bundle, path, "--explore", 0.5, "-o", tmp_path / name)
    assert parquet.read_table(tmp_path / "s.parquet")["id"].combine_chunks().equals(ids)
    assert pd.read_csv(tmp_path / "s.csv", dtype=str, na_filter=False)["id"].tolist() == as_text
    assert read_table(path)["id"].nunique() == len(set(as_text) - {""})


def test_a_worksheets_mixed_ids_can_be_written_back(tmp_path):
    pd.DataFrame({"id": [7, "A8"], "x": 1}).to_excel(tmp_path / "a.xlsx", index=False)
    with open_table(tmp_path / "a.xlsx", Reading()) as table:
        write_table(table.read(), tmp_path / "b.parquet")
    assert pd.read_parquet(tmp_path / "b.parquet")["id"].tolist() == ["7", "A8"]


def test_json_lines_keep_long_ids_and_may_mix_types(tmp_path):
    lines = [{"id": 2**60 + 1, "x": 1.125}, {"x": np.nan}, {"id": None, "x": "n/a"}, {"id": 3, "x": "2,5"}]
    (path := tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, lines)))
    with open_table(path, Reading()) as table:
        assert table.read()["id"].dropna().tolist() == [2**60 + 1, 3]
    np.testing.assert_array_equal(read_table(path)["x"], [1.125, np.nan, np.nan, 2.5])
    path.write_text('{"a": 1}\n\n{"a": 2,}\n')
    with pytest.raises(InputError, match="line 3 is not"):
        read_table(path)


def test_nested_values_are_refused_by_name(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1, "tags": ["x"]}\n{"a": 2, "tags": []}\n')
    with pytest.raises(InputError, match='"tags" must hold one value in each row'):
        read_table(path)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "ids", [[2**60 + 1, 2**60 + 2], [2**60 + 1, None], [3698, 12], ["NA", "na", "Abc", "ABC"], [str(10**25 + 1), "7"]]
)
def test_read_table_keeps_ids(ids, suffix, tmp_path):
    table = pd.DataFrame({"customer": pd.array(ids), "x": 0.5})
    path = tmp_path / f"a.{suffix}"
    table.to_csv(path, index=False) if suffix == "csv" else table.to_parquet(path)
    assert list(map(str, read_table(path)["customer"].tolist())) == list(map(str, table["customer"].tolist()))


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_do_not_replace_an_id(suffix, tmp_path, shop_bundle, ccn):
    cohort = {"age": 30, "income": 5.0, "region": "North", "joined": "2024-05-05", "member": 1}
    table = pd.DataFrame({"id": [7, 8], "who": [7, 8]} | cohort)
    names = {7: "first", 8: "second"}
    write = pyreadstat.write_dta if suffix == "dta" else pyreadstat.write_sav
    write(table, path := tmp_path / f"a.{suffix}", variable_value_labels={"id": names, "who": names})
    ccn("score", shop_bundle, path, "--id", "who", "-o", tmp_path / "s.csv")
    assert pd.read_csv(tmp_path / "s.csv", dtype=str)["who"].tolist() == ["7", "8"]
    assert read_table(path)["id"].tolist() == [7, 8]


@pytest.mark.parametrize(("name", "cause"), [("a.json", "one JSON document"), ("a.tar.gz", "Unpack it")])
def test_a_format_that_is_not_read_is_named(name, cause, tmp_path):
    TABLE.to_json(tmp_path / name, orient="records", date_format="iso")
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path / name)


def test_parts_are_read_in_the_order_of_their_numbers(tmp_path):
    for at in range(12):
        pd.DataFrame({"place": [at]}).to_parquet(tmp_path / f"part-{at}.parquet")
    assert read_table(tmp_path)["place"].tolist() == list(range(12))
