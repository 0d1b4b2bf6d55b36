import numpy as np
import pandas as pd
import pytest

from ccn_tasks import InputError, read_table
from ccn_tasks.data.files import delimited

RNG = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "id": [f"c{at}" for at in range(30)],
        "name": [f"{a}{b}son" for a in "BCDFG" for b in "aeiouy"],
        "region": np.resize(["North", "South"], 30),
        "age": RNG.integers(20, 70, 30),
        "spend": RNG.gamma(2, 10, 30).round(2),
    }
)
WORDS = ["Total", "Total (n=30)", "TOTAL:", "Subtotal", "Average", "All", "Sum"]


def read(tmp_path, *parts):
    pd.concat(parts).to_csv(tmp_path / "t.csv", index=False)
    return read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("first", ["id", "name", "region"])
@pytest.mark.parametrize("word", WORDS)
@pytest.mark.parametrize("at", [0, 15, 30])
def test_a_row_of_totals_is_refused_wherever_it_is(first, word, at, tmp_path):
    people = PEOPLE.loc[:, first:]
    summary = people[: at or 30][["age", "spend"]].agg(["mean" if word == "Average" else "sum"]).round(2)
    summary = summary.assign(**{first: word}).reindex(columns=people.columns)
    with pytest.raises(InputError, match=f"row {at + 2} is a row of totals"):
        read(tmp_path, people[:at], summary, people[at:], pd.DataFrame({first: ["Source: sales"]}))


def test_a_note_below_the_table_is_refused_even_in_a_batch_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", len(PEOPLE.astype({"age": float}).to_csv(index=False)) + 1)
    with pytest.raises(InputError, match="row 32 is a note"):
        read(tmp_path, PEOPLE, pd.DataFrame({"id": ["Source: sales"]}))


@pytest.mark.parametrize("column", ["name", "region"])
@pytest.mark.parametrize("word", ["Total", "Subtotal", "Average", "All", "Sum"])
@pytest.mark.parametrize("rows", [[0], [29], [3, 17, 29]])
def test_people_and_categories_may_have_those_names(column, word, rows, tmp_path):
    people = PEOPLE.loc[:, column:].copy()
    people.loc[rows, column] = word
    assert len(read(tmp_path, people)) == 30
