import csv
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from studies import shop

from ccn_tasks import InputError, read_table
from ccn_tasks.data.cells import values
from ccn_tasks.data.files import delimited
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.files.writing import write_table
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample, read_sample

TABLE = shop(80)
ROLES = Roles("arm", "spend", id="id")
CLEAN = TABLE.to_csv(index=False)
SPELLINGS = {
    "clean": CLEAN,
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "all quoted": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Spring campaign\n\nExported by, sales\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n00003", "\n\n   \n,,,,,,,\n00003") + "\n\n",
    "spaces after separators": CLEAN.replace(",", ", "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "day first": TABLE.to_csv(index=False, date_format="%d/%m/%Y"),
    "month first": TABLE.to_csv(index=False, date_format="%m/%d/%Y"),
    "month names": TABLE.to_csv(index=False, date_format="%d %b %Y"),
    "thousands": TABLE.assign(income=TABLE["income"].map("{:,.2f}".format)).to_csv(index=False),
    "money": TABLE.assign(income=TABLE["income"].map("${:,.2f}".format, na_action="ignore")).to_csv(index=False),
    "letter case": CLEAN.replace("True", "TRUE").replace("control", " Control.", 1).replace("North", "NORTH", 1),
    "reversed columns": TABLE.iloc[:, ::-1].to_csv(index=False),
    "a saved index": TABLE.to_csv(),
}


def assert_is_the_table(sample):
    expected = make_sample(TABLE, ROLES)
    assert sample.arms == expected.arms
    for name in ("arm", "y", "key"):
        np.testing.assert_array_equal(getattr(sample, name), getattr(expected, name))
    pd.testing.assert_frame_equal(*(each.covariates.reset_index(drop=True) for each in (sample, expected)))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_text_file_reads_alike(name, tmp_path):
    (path := tmp_path / "table.CSV").write_bytes(SPELLINGS[name].encode())
    assert_is_the_table(read_sample(path, ROLES, Reading()))


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "dta"])
def test_other_formats_read_alike(suffix, tmp_path):
    path = tmp_path / f"table.{suffix}"
    if suffix == "xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"Read me": ["about"]}).to_excel(book, sheet_name="Notes", index=False)
            TABLE.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    else:
        TABLE.to_parquet(path) if suffix == "parquet" else TABLE.to_stata(path, write_index=False)
    assert_is_the_table(read_sample(path, ROLES, Reading()))


def test_a_named_encoding_is_used_and_a_wrong_one_is_explained(tmp_path):
    (path := tmp_path / "t.csv").write_bytes("town,n\nOrléans,1\n".encode("cp1252"))
    assert read_table(path, encoding="cp1252")["town"].tolist() == ["Orléans"]
    with pytest.raises(InputError, match="encoding"):
        read_table(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("a,b\n", "empty below its header"),
        ("a,b,a\n1,2,3\n", '"a" is repeated, in columns 1 and 3'),
        ("a,b\n1,2\n3\n4,5\n", "row 3 has 1"),
        ("a,b\nx,2\ny,3\nTotal,5\n", "row 4 is a row of totals"),
        ("a,b\n1,01/02/2024\n2,03/04/2024\n", "whether the day or the month comes first, but row 2"),
        ("a,b\n1,13/02/2024\n2,14/02/2024\n3,02/15/2024\n", 'row 4 holds "02/15/2024"'),
        ("a;b\n1;1,234\n2;2,500\n", "decimals or thousands, but row 2"),
        ("a,b\n1,1\n2,2\n3,forty\n4,4\n", 'Column "b" must be numeric, but row 4 holds "forty"'),
        ("a,b\n1,1\n2,inf\n", 'Column "b" must be finite, but row 3'),
        (",".join(f"c{at}" for at in range(5001)) + "\n", "may have 5,000 columns"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, message, tmp_path):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(path)


def test_options_settle_what_is_ambiguous(tmp_path):
    (path := tmp_path / "t.csv").write_text("a;b\n1,234;01/02/2024\n")
    assert read_table(path, decimal=",", dates="day-first").iloc[0].tolist() == [1.234, pd.Timestamp("2024-02-01")]
    assert read_table(path, decimal=".", dates="month-first").iloc[0].tolist() == [1234, pd.Timestamp("2024-01-02")]


def test_percentages_are_numbers_and_a_rare_third_answer_makes_a_category(tmp_path):
    (path := tmp_path / "t.csv").write_text("rate,answer\n" + "12.5%,yes\n-3%,no\n" * 60 + "0%,maybe\n")
    table = read_table(path)
    assert (table["rate"].unique().tolist(), table["answer"].nunique()) == ([0.125, -0.03, 0], 3)


def test_row_numbers_and_spellings_carry_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 256)
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 100 + "\n \n" + "1,2\n" * 100 + "1,oops\n")
    with pytest.raises(InputError, match="row 204 "):
        read_table(path)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "dta"])
def test_a_damaged_file_is_named(suffix, tmp_path):
    (path := tmp_path / f"t.{suffix}").write_bytes(b"not a table")
    with pytest.raises(InputError, match=f"cannot be read as a .{suffix} table"):
        read_table(path)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1), st.sampled_from(["{:.2f}", "{:,.2f}", "{:.10e}"]), st.booleans())
def test_numbers_survive_any_spelling(numbers, pattern, european):
    texts = [pattern.format(number) for number in numbers]
    spelt = [text.translate(str.maketrans(",.", ".,")) for text in texts] if european else texts
    (spelling := values.Spelling()).learn_decimal(table := pd.DataFrame({"a": spelt}))
    assert values.numbers(table["a"], spelling).tolist() == [float(text.replace(",", "")) for text in texts]


def test_written_text_is_never_a_formula(tmp_path):
    cells = ["=1+1", "+SUM(A1)", "-x", "@a", "\t=1", " =1", "-5", "00123", "a=b"]
    write_table(pd.DataFrame({"=id": cells}), tmp_path / "out.csv")
    written = [row[0] for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())]
    assert written == ["'=id", *(f"'{cell}" for cell in cells[:6]), *cells[6:]]


@example({(1, 2, True)}, True)
@example({(1, 2, True), (5, 2, True)}, True)
@example({(1, 0, True), (2, 0, False)}, False)
@example({(6, 2, True)}, False)
@given(st.sets(st.tuples(st.integers(0, 7), st.integers(0, 2), st.booleans()), min_size=1, max_size=3), st.booleans())
def test_stray_quotes_lose_no_rows(tmp_path_factory, strays, final_newline):
    rows = [[f"c{at}", "x", "ok"] for at in range(8)]
    for row, column, opens in strays:
        rows[row][column] = f'"{rows[row][column]}' if opens else f'{rows[row][column]}"'
    path = tmp_path_factory.getbasetemp() / "quotes.csv"
    path.write_text("\n".join(["a,b,c", *map(",".join, rows)]) + "\n" * final_newline)
    try:
        assert len(read_table(path)) == len(rows)
    except InputError as error:
        assert re.search(r"row \d", str(error))
        assert len(strays) > 1 or f"row {row + 2} " in str(error)


def test_a_quote_that_outruns_a_block_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 256)
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 100 + '1,"2\n' + "1,2\n" * 300)
    with pytest.raises(InputError, match=r"row 102 .*quote"):
        read_table(path)


def test_notes_of_several_lines_are_kept(tmp_path):
    notes = ["Dear Ann,\n\nthanks, and bye", "1 High St\nLeeds", 'said "no"\r\n', "ok"]
    pd.DataFrame({"a": 1, "note": notes, "b": 2}).to_csv(path := tmp_path / "t.csv", index=False)
    assert read_table(path)["note"].tolist() == [note.strip() for note in notes]


@pytest.mark.parametrize(
    ("dates", "options", "years"),
    [
        (["25/12/55", "13/01/77 10:30", "14-Feb-05"], {}, [1955, 1977, 2005]),
        (["12/25/24", "12/26/1924"], {}, [2024, 1924]),
        (["25/12/10", "25/12/28", "25/12/32", "25/12/67"], {"first_year": 1900}, [1910, 1928, 1932, 1967]),
    ],
)
def test_a_two_digit_year_does_not_depend_on_the_clock(dates, options, years, tmp_path):
    (path := tmp_path / "t.csv").write_text("\n".join(["born", *dates]))
    assert read_table(path, **options)["born"].dt.year.tolist() == years
    if options:
        with pytest.raises(InputError, match=r"century of its dates, but row 3 .*first_year"):
            read_table(path)


@pytest.mark.parametrize("text", ["ann@x.org,ann@x.org,7\nbob,b,8\n", "ann@x.org,5,7\nbob,6,8\n", "ann@x.org,5\nbob\n"])
def test_a_headerless_files_values_are_private(text, tmp_path):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError) as caught:
        read_sample(path, ROLES, Reading())
    assert "ann@" not in caught.value.public
    assert "bob" not in caught.value.public


def test_a_wide_file_comes_in_few_batches_with_its_row_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 1 << 11)
    monkeypatch.setattr(delimited, "COLUMNS_A_BLOCK", 50)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 150)).round(2)).add_prefix("x")
    table = table.mask(table > 2)
    lines = table.to_csv(index=False, na_rep="NA").splitlines()
    (path := tmp_path / "wide.csv").write_text("\n".join([*lines[:21], "", *lines[21:]]))
    with open_table(path, Reading()) as opened:
        assert len(list(opened.batches())) <= 2 + path.stat().st_size // (3 * delimited.BLOCK)
    pd.testing.assert_frame_equal(read_table(path), table.set_axis([*range(2, 22), *range(23, 53)]))
