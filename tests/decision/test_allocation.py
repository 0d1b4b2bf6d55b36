import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from ccn_tasks import InputError
from ccn_tasks.decision.allocation import Histogram, choose, find_price, hull, left_over, top_two


@given(st.integers(0, 10**6), st.integers(2, 5), st.floats(0, 60), st.booleans())
def test_a_budget_is_kept_and_spent_within_one_row_of_the_optimum(seed, arms, budget, ties):
    rng = np.random.default_rng(seed)
    rows = np.arange(30)
    utilities = rng.normal(size=(arms, 30))
    costs = rng.uniform(0, 3, (arms, 30)) * (np.arange(arms) > 0)[:, None]
    if ties:
        utilities = utilities.round()
        costs = costs.round()
    chosen = choose(utilities, costs, budget)
    assert costs[chosen, rows].sum() <= budget + 1e-9
    best = -linprog(-utilities.ravel(), costs.reshape(1, -1), [budget], np.tile(np.eye(30), arms), np.ones(30)).fun
    assert utilities[chosen, rows].sum() >= best - np.ptp(utilities, axis=0).max() - 1e-6

    batches = [hull(utilities[:, part], costs[:, part]) for part in np.array_split(rows, 4)]
    blocks = [batch.payable() for batch in batches]
    left = left_over(budget, sum(batch.least.sum() for batch in batches))
    (allocator,) = find_price([Histogram.of(blocks)], lambda *digit: [Histogram.of(blocks, *digit)], left)
    for steps, part in zip(batches, np.array_split(chosen, 4), strict=True):
        np.testing.assert_array_equal(allocator.assign(steps), part)
        allocator = allocator.after(steps)


def test_equal_rows_share_out_the_whole_budget():
    table = np.array([[0.0] * 10, [1.0] * 10])
    assert [choose(table, table, budget).sum() for budget in (0, 4, 99)] == [0, 4, 10]


def test_a_budget_below_the_cheapest_arms_is_refused():
    with pytest.raises(InputError, match="cover the cheapest arms, 3 in all"):
        choose(np.zeros((2, 3)), np.ones((2, 3)), 2)


@given(st.integers(0, 10**6), st.sampled_from([3, 21, 300]))
def test_the_top_two_are_the_first_of_the_highest_arms(seed, arms):
    utilities = np.random.default_rng(seed).integers(0, 4, (arms, 50)).astype(float)
    best, second, gain = top_two(utilities)
    order = np.argsort(-utilities, 0, kind="stable")
    np.testing.assert_array_equal([best, second], order[:2])
    np.testing.assert_array_equal(gain, np.ptp(np.take_along_axis(utilities, order[:2], 0), 0))
