import numpy as np
import pandas as pd
import pytest
from studies import SUPPORTS, made_up

from ccn_tasks import InputError
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.allocation import choose
from ccn_tasks.decision.goal import Columns, Goal, by_arm, columns_used

ARMS = Arms(("call", "control", "Men's: mail"), 1)
TABLE = pd.DataFrame(
    {
        "region": pd.Categorical(["EU", " eu", "a:b #1", "US", None]),
        "age": [20, 60, np.nan, 70, 40],
        "member": [1.0, 0, 1, 0, 1],
        "today": ["call", "Control", "call", "men's: mail", "control"],
        "joined": pd.date_range("2024-01-01", periods=5),
    }
)
COLUMNS = Columns(TABLE)
OUTCOMES = [made_up(SUPPORTS["real"], seed=seed) for seed in range(3)]


@pytest.mark.parametrize(
    ("test", "open"),
    [
        ('region == "EU"', [1, 1, 0, 0, 0]),
        ("'EU' != region", [0, 0, 1, 1, 0]),
        ('region in ("a:b #1", "US")', [0, 0, 1, 1, 0]),
        ('missing(region) or region not in ["EU"]', [0, 0, 1, 1, 1]),
        ("age > 30", [0, 1, 0, 1, 1]),
        ("missing(age) or age > 65", [0, 0, 1, 1, 0]),
        ('member == "yes" and joined > "2024-01-02"', [0, 0, 1, 0, 1]),
        ("prob(y < age / 20) < 0.4", OUTCOMES[0].cdf(TABLE["age"].fillna(999) / 20) < 0.4),
    ],
)
def test_an_arm_is_open_only_where_its_test_is_known_to_hold(test, open):
    found = Goal.of(ARMS, "call: y + 100", eligible=f"call: {test}").prospects(OUTCOMES, COLUMNS)
    np.testing.assert_array_equal(found.open, [open, [1] * 5, [1] * 5])
    for budget in (None, 99):
        np.testing.assert_array_equal(choose(found.utilities, found.costs, budget, found.open) == 0, open)


def test_a_closed_arm_needs_no_utility_or_cost():
    goal = Goal.of(ARMS, "call: y + age", "call: age", 100, eligible="age > 0")
    found = goal.prospects(OUTCOMES, COLUMNS)
    assert choose(found.utilities, found.costs, 1000, found.open).tolist() == [0, 0, 1, 0, 0]


def test_a_cost_may_depend_on_the_outcome():
    found = Goal.of(ARMS, cost="call: 0.1 * y * member").prospects(OUTCOMES, COLUMNS)
    np.testing.assert_allclose(found.costs, [0.1 * OUTCOMES[0].mean() * TABLE["member"], [0] * 5, [1] * 5])


@pytest.mark.parametrize(
    ("arms", "text", "expected"),
    [
        (ARMS, "today", [0, 1, 0, 2, 1]),
        (ARMS, '"call"', [0] * 5),
        (ARMS, 'where(missing(age) or age > 50, "CALL", today)', [0, 0, 0, 0, 1]),
        (Arms((1, 0), 1), "where(member, 1, 0)", [0, 1, 0, 1, 0]),
        (Arms((False, True), 0), "member", [1, 0, 1, 0, 1]),
        (Arms((0, 10, 20), 0), "10 + 10 * member", [2, 1, 2, 1, 2]),
    ],
)
def test_a_rule_gives_arms_by_their_names(arms, text, expected):
    assert Goal.of(arms, rule=[f"ours: {text}"]).rules["ours"].arms(COLUMNS).tolist() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eligible": "control: age > 1"}, "always open"),
        ({"eligible": "call: y > 1"}, "inside a statistic"),
        ({"eligible": "call: prob(y > 1)"}, "is a number"),
        ({"eligible": 'call: region > "EU"'}, "as a number"),
        ({"rule": 'where(member, "cal", "control")'}, 'Did you mean "call"'),
        ({"rule": "member > 0"}, "arms have names"),
        ({"rule": 'where(y > 0, "call", "control")'}, "uses the outcome"),
        ({"rule": 'where(age > 0, "call", "control")'}, 'row 2 column "age" is empty'),
        ({"rule": "region"}, "row 0 it gives another value"),
        ({"rule": ["today", "today"]}, "two rules"),
    ],
)
def test_slips_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        Goal.of(ARMS, **options).rules["rule"].arms(COLUMNS)


def test_a_colon_in_text_names_no_arm():
    assert by_arm(['region == "a:b"', "Men's: mail: region == 'a:b'"]) == {
        "*": 'region == "a:b"',
        "Men's: mail": " region == 'a:b'",
    }
    used = columns_used("y - v", ["a: w > 1", "a: t == 'x'"], rule='r: where(u, "a", k)')
    assert used == {"k": (), "t": ("x",), "u": (), "v": (), "w": ()}
