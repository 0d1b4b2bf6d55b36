from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from studies import shop

from ccn_tasks import InputError
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.columns import is_id, typed
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.arms import find_arms
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample


def levels(cells, **options):
    return sorted(typed(pd.Series(cells, name="c"), Spelling(), **options).cat.categories)


@pytest.mark.parametrize(
    "distinct",
    [["AA", "Aa", "aa"], ["A/A", "A/a", "a/a"], ["AaBb", "aaBb", "aabb"], ["A", "a"], ["AAA", "Aaa", "BBB", "Baa"]],
)
def test_labels_that_differ_stay_apart_however_rare(distinct):
    cells = distinct[:1] * 30 + distinct * 3
    assert levels(cells) == sorted(distinct)
    assert values.Positions(distinct)(pd.Series(distinct)).tolist() == list(range(len(distinct)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["North", "North", "north", "NORTH ", "South"], ["North", "South"]),
        (["E-Mail", "E-Mail", "e-mail", "E-mail.", "no", "no", "No"], ["E-Mail", "no"]),
        (["iPhone", "iPhone", "IPHONE", "Iphone", "other"], ["iPhone", "other"]),
        (["Men's 18-24", "Men's 18-24", "Men\u2019s 18\u201324", "other"], ["Men's 18-24", "other"]),
        (["M"] * 30 + ["m", "F"], ["F", "M"]),
    ],
)
def test_spellings_of_one_label_merge(cells, expected):
    assert levels(cells) == expected


def test_case_that_may_or_may_not_matter_stops_a_fit_only_in_the_treatment():
    cells = ["D", "D", "d", "E"]
    table = shop(80).assign(grade=cells * 20)
    sample = make_sample(table, Roles("arm", "spend"))
    assert set(sample.covariates["grade"]) == {"D", "d", "E"}
    assert 'labels of "grade" differ only in letter case' in sample.notes["doubts"][0]
    assert "doubts" not in make_sample(table, Roles("arm", "spend", categorical=["grade"])).notes
    with pytest.raises(InputError, match=r'whether letter case matters, but row 2 holds "d".*rename one'):
        find_arms(pd.Series(cells))


def test_a_cohorts_label_matches_loosely_only_where_one_level_is_near():
    cohort = pd.Series(["north", "aA", "7", "1.000", "1,000", "NA"])
    assert values.Positions(["North", "AA", "Aa", "007", "1", ""])(cohort).tolist() == [0, -1, 3, 4, -1, 5]
    assert values.Positions(["aa"])(pd.Series(["AA", "Aa", "aa"])).tolist() == [-1, -1, 0]
    assert values.Positions(["O'Hare", "18\u201324"])(pd.Series(["O\u2019Hare", "18-24"])).tolist() == [0, 1]


@pytest.mark.parametrize("names", [["0", "1", "1,000", "2,000"], ["1", "1.000", "500"], ["AA", "Aa", "aa"]])
def test_arms_keep_their_names(names):
    arms = find_arms(column := pd.Series(names))
    assert [arms.names[at] for at in arms.codes(column)] == [arms.names[arms.index(name)] for name in names] == names


def test_an_id_hashes_alike_however_it_is_stored():
    assert len(set(splits.label_keys(pd.Series([7, "7", "7.0", " 7,00", Decimal("7.000")])))) == 1


@pytest.mark.parametrize(
    ("name", "numbers", "expected"),
    [
        ("income", np.sort(np.random.default_rng(0).choice(200_000, 300, replace=False)), False),
        ("price_index", np.random.default_rng(0).integers(0, 2000, 300), False),
        ("n", np.arange(300) * 10, True),
        ("customer_id", np.arange(300) ** 2, True),
    ],
)
def test_amounts_are_not_ids(name, numbers, expected):
    assert is_id(pd.Series(numbers, name=name, dtype=float)) == expected


def test_a_cohorts_ids_are_told_apart_as_a_holdouts_are():
    texts = ["7", "7.0", " 7,00", "+7", "007", "1.000", "1", "-7", "é", "e\u0301 ", "a b", "A b", "NA", "", None]
    columns = [pd.Series(texts, dtype="str"), pd.Series([7, -7]), pd.Series([1, None], dtype="Int64")]
    columns += [pd.Series([7.0, 0.5, None]), pd.Series([7, "a b", Decimal("1.000")]), pd.Series([], dtype="str")]
    groups = [
        pd.factorize(np.concatenate([keys(column, lambda: np.uint64(0)) for column in columns]))[0].tolist()
        for keys in (splits.label_keys, splits.cohort_keys)
    ]
    assert groups[0] == groups[1]
